// The vectorised kernels of one instruction set.
//
// Code under a simd/ directory is compiled once per instruction set. The headers that it shares
// with other code (this one, flow/kernels.h, head/kernels.h and common/types.h) hold plain structs
// only, because the linker could give the AVX-512 copy of a shared inline function to baseline
// code.
#pragma once

#include "flow/kernels.h"

namespace ppfkit {

struct HeadKernels;

struct KernelSet {
  const char* name;
  FlowKernels<float> float32;
  FlowKernels<double> float64;
  const HeadKernels* head;
};

}  // namespace ppfkit
