// Selects the instruction set at run time.
#pragma once

#include <vector>

#include "kernel_set.h"

namespace ppfkit {

// The kernel sets that this processor can run, fastest first.
const std::vector<const KernelSet*>& get_supported_kernel_sets();

}  // namespace ppfkit
