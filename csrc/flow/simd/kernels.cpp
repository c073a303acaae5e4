// Instantiates the flow's kernels and the KernelSet. Compiled once per instruction set, which
// PPFKIT_ISA names.
#include "flow/simd/chebyshev.h"
#include "flow/simd/mlp.h"
#include "kernel_set.h"

#define PPFKIT_STRINGIFY(token) #token
#define PPFKIT_EXPAND_AND_STRINGIFY(token) PPFKIT_STRINGIFY(token)

namespace ppfkit::PPFKIT_ISA {

template <class T>
constexpr FlowKernels<T> kFlowKernels = {kLaneCount<T>,        transpose<T>,   are_all_finite<T>,
                                         evaluate<T>,          compute_vjp<T>, evaluate_series<T>,
                                         accumulate_moments<T>};

extern const HeadKernels kHeadKernels;
extern const KernelSet kKernelSet = {PPFKIT_EXPAND_AND_STRINGIFY(PPFKIT_ISA), kFlowKernels<float>,
                                     kFlowKernels<double>, &kHeadKernels};

}  // namespace ppfkit::PPFKIT_ISA
