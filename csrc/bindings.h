// Declarations that the flow's and the head's Python bindings share. Arrays are passed as
// addresses, because wrapping a tensor in an array object costs as much as solving one point. The
// Python side allocates them, and is responsible for their size, dtype and contiguity.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>

#include "dispatch.h"

namespace py = pybind11;

namespace ppfkit {

using Address = uintptr_t;

template <class T>
T* to_pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

int get_usable_thread_count(int requested_count);
const KernelSet& get_kernel_set(const std::string& instruction_set);
void bind_flow(py::module_& module);
void bind_head(py::module_& module);

}  // namespace ppfkit
