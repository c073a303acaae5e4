// The Python module ppfkit.flow._native.
#include <pthread.h>

#include "bindings.h"

namespace ppfkit {
namespace {

// OpenMP's threads do not survive a fork, and a child process that waits for them hangs.
bool is_forked_child = false;

}  // namespace

int get_usable_thread_count([[maybe_unused]] int requested_count) {
#if defined(_OPENMP)
  return is_forked_child ? 1 : requested_count;
#else
  return 1;
#endif
}

const KernelSet& get_kernel_set(const std::string& instruction_set) {
  for (const KernelSet* kernels : get_supported_kernel_sets()) {
    if (instruction_set == kernels->name) return *kernels;
  }
  throw py::value_error("this processor does not support instruction_set=" + instruction_set);
}

}  // namespace ppfkit

PYBIND11_MODULE(_native, module) {
  using namespace ppfkit;
  pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });
  bind_flow(module);
  bind_head(module);
  module.def("get_usable_thread_count", &get_usable_thread_count);
  module.def("get_instruction_sets", [] {
    std::vector<std::string> names;
    for (const KernelSet* kernels : get_supported_kernel_sets()) names.push_back(kernels->name);
    return names;
  });
}
