// The interface of the head's vectorised kernels. It has plain structs only (see kernel_set.h).
// ppfkit/distributions/ has the PyTorch reference of each kernel.
#pragma once

#include "common/types.h"

namespace ppfkit {

// For u >= 0, the standard normal's upper tail is exp(-u^2 / 2) P(t) / (u + kMillsCenter), where P
// is a polynomial in t = (u - kMillsCenter) / (u + kMillsCenter). MillsSeries holds the
// coefficients of P for each precision.
constexpr int kMillsTermCount32 = 10, kMillsTermCount64 = 22;
constexpr double kMillsCenter = 4;
struct MillsSeries {
  double float32[kMillsTermCount32], float64[kMillsTermCount64];
};

// The comments list the inputs. The output is a logarithm unless another output is named.
enum MixtureQuantity {
  kDensity,   // z
  kSurvival,  // z
  kCdf,       // z
  kHazard,    // z
  kInterval,  // low, high, log width
  kQuantile,  // log odds -> z. The backward pass takes z, and differentiates by the log odds.
  kDraw,      // an optional lower bound for each row -> z. It uses kQuantile's backward pass.
  kMerge,     // a log weight for each row -> one row for every `branch_count` rows
};

constexpr int kMaxMixtureInputs = 3;
// With at least this many components, each lane holds a component instead of a row.
constexpr int kMinComponentsForComponentLanes = 64;
// With fewer components, one pass over the points serves this many groups of rows, which is enough
// to read whole cache lines of the points.
constexpr int kRowGroupsPerPass = 4;
constexpr int kScratchArrayCount = 12;  // per-component arrays in the scratch space

// A row of `parameters` holds the components' means, their raw log scales and, with more than one
// component, their logits. Point i uses row i % row_count.
template <class T>
struct MixtureCall {
  const MillsSeries* mills;
  MixtureQuantity quantity;
  const T* parameters;
  Index row_count, component_count, point_count;
  double max_log_scale;  // the soft upper bound of the log scales; 0 for none
  uint64_t seed;         // for kDraw
  Index branch_count;    // for kMerge
  const T* inputs[kMaxMixtureInputs];
  T* output;
  // If `grad_output` is set, the call computes the gradients below instead of `output`. Each
  // gradient may be null.
  const T* grad_output;
  T* grad_parameters;
  T* grad_inputs[kMaxMixtureInputs];
};

// The cumulative hazard H. It is linear on each piece but the last, which is a generalized Pareto
// tail. `piece_count` excludes padding.
struct LinkTable {
  const double *knots, *rates, *log_rates, *cumulative_hazards;
  int piece_count;
  double tail_shape;
};

enum TransformOp {
  kLinkForward,   // gap -> x, log dx/dgap
  kLinkInverse,   // x -> gap
  kLinkInterval,  // the gap's low, high, log width -> those of x
  // z and logdet, each at the low end, high end and midpoint, and x's log width -> z's low, high,
  // log width
  kFlowInterval,
};

struct Column {
  void* values;  // null for a zero cotangent, or a gradient that is not needed
  bool is_double;
};

constexpr int kMaxTransformInputs = 7, kMaxTransformOutputs = 3;

// An elementwise transform. It is computed in double, whatever the columns' dtypes.
struct TransformCall {
  const MillsSeries* mills;
  TransformOp op;
  LinkTable link;
  double noise_atol, noise_rtol, simpson_divisor;  // for kFlowInterval
  bool is_single_precision;                        // whether float32 accuracy suffices
  bool is_backward;  // if true, `outputs` holds cotangents and the call writes `grad_inputs`
  Column inputs[kMaxTransformInputs], outputs[kMaxTransformOutputs],
      grad_inputs[kMaxTransformInputs];
};

struct HeadKernels {
  void (*mixture32)(const MixtureCall<float>&, Index first_row, Index end_row, float* scratch);
  void (*mixture64)(const MixtureCall<double>&, Index first_row, Index end_row, double* scratch);
  void (*transform)(const TransformCall&, Index first, Index end);
};

}  // namespace ppfkit
