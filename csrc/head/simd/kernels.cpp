// Instantiates the head's kernels. Compiled once per instruction set, which PPFKIT_ISA names.
#include "head/simd/flow_interval.h"
#include "head/simd/link.h"
#include "head/simd/mixture.h"

namespace ppfkit::PPFKIT_ISA {

static void dispatch_transform(const TransformCall& call, Index first, Index end) {
  switch (call.op) {
    case kLinkForward:
      return run_transform<LinkForward>(call, first, end);
    case kLinkInverse:
      return run_transform<LinkInverse>(call, first, end);
    case kLinkInterval:
      return run_transform<LinkInterval>(call, first, end);
    case kFlowInterval:
      return run_transform<FlowInterval>(call, first, end);
  }
}

extern const HeadKernels kHeadKernels = {dispatch_mixture<float>, dispatch_mixture<double>,
                                         dispatch_transform};

}  // namespace ppfkit::PPFKIT_ISA
