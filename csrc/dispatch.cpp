#include "dispatch.h"

namespace ppfkit {

namespace avx512 {
extern const KernelSet kKernelSet;
}
namespace avx2 {
extern const KernelSet kKernelSet;
}
namespace baseline {
extern const KernelSet kKernelSet;
}

const std::vector<const KernelSet*>& get_supported_kernel_sets() {
  static const auto supported = [] {
    std::vector<const KernelSet*> sets;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) {
      sets.push_back(&avx512::kKernelSet);
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      sets.push_back(&avx2::kKernelSet);
    }
#endif
    sets.push_back(&baseline::kKernelSet);
    return sets;
  }();
  return supported;
}

}  // namespace ppfkit
