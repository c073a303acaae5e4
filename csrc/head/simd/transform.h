// Runs an elementwise transform, or its VJP. An Op is constructed from an InputBatch, and its
// evaluate(v) then returns the outputs and the Jacobian for vector v. The compiler eliminates
// whichever of the two a pass does not use.
#pragma once

#include "head/simd/normal.h"

namespace ppfkit::PPFKIT_ISA {

using Doubles = Vec<double>;
constexpr int kDoubleLanes = kLaneCount<double>;

template <class P>
struct InputBatch {
  const TransformCall& call;
  const Normal<double, P> normal;
  int count;
  Doubles inputs[kMaxTransformInputs][kVectorBatchSize];
};

struct TransformOutput {
  Doubles values[kMaxTransformOutputs];
  Doubles jacobian[kMaxTransformOutputs][kMaxTransformInputs];
};

PPFKIT_INLINE Doubles load_column(const Column& column, Index offset, int count) {
  if (!column.values) return Doubles{};
  if (column.is_double) {
    return load_partial(static_cast<const double*>(column.values) + offset, count);
  }
  typedef float Floats __attribute__((vector_size(kVectorBytes / 2)));
  const float* from = static_cast<const float*>(column.values) + offset;
  Floats values = {};
  if (count == kDoubleLanes) __builtin_memcpy(&values, from, sizeof values);
  for (int i = 0; count < kDoubleLanes && i < count; ++i) values[i] = from[i];
  return __builtin_convertvector(values, Doubles);
}

PPFKIT_INLINE void store_column(const Column& column, Index offset, Doubles values, int count) {
  if (!column.values) return;
  if (column.is_double) {
    return store_partial(static_cast<double*>(column.values) + offset, values, count);
  }
  typedef float Floats __attribute__((vector_size(kVectorBytes / 2)));
  const Floats rounded = __builtin_convertvector(values, Floats);
  float* to = static_cast<float*>(column.values) + offset;
  if (count == kDoubleLanes) __builtin_memcpy(to, &rounded, sizeof rounded);
  for (int i = 0; count < kDoubleLanes && i < count; ++i) to[i] = rounded[i];
}

template <template <class> class Op, class P, bool IsBackward>
void transform_points(const TransformCall& call, Index first, Index end) {
  constexpr int kInputCount = Op<P>::kInputCount;
  const auto count_lanes = [&](Index offset) -> int {
    return end - offset < kDoubleLanes ? end - offset : kDoubleLanes;
  };
  InputBatch<P> batch = {call, Normal<double, P>(*call.mills), 0, {}};
  for (; first < end; first += kVectorBatchSize * kDoubleLanes) {
    batch.count = 0;
    for (Index offset = first; offset < end && batch.count < kVectorBatchSize;
         offset += kDoubleLanes, ++batch.count) {
      for (int i = 0; i < kInputCount; ++i) {
        batch.inputs[i][batch.count] = load_column(call.inputs[i], offset, count_lanes(offset));
      }
    }
    const Op<P> op(batch);
    for (int v = 0; v < batch.count; ++v) {
      const Index offset = first + v * kDoubleLanes;
      const TransformOutput output = op.evaluate(v);
      Doubles grad_inputs[kInputCount] = {};
#pragma GCC unroll 4
      for (int j = 0; j < Op<P>::kOutputCount; ++j) {
        if constexpr (IsBackward) {
          const Doubles cotangent = load_column(call.outputs[j], offset, count_lanes(offset));
#pragma GCC unroll 8
          for (int i = 0; i < kInputCount; ++i) {
            grad_inputs[i] += multiply_cotangent(cotangent, output.jacobian[j][i]);
          }
        } else {
          store_column(call.outputs[j], offset, output.values[j], count_lanes(offset));
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < (IsBackward ? kInputCount : 0); ++i) {
        store_column(call.grad_inputs[i], offset, grad_inputs[i], count_lanes(offset));
      }
    }
  }
}

template <template <class> class Op>
void run_transform(const TransformCall& call, Index first, Index end) {
  const auto single_precision =
      call.is_backward ? transform_points<Op, float, true> : transform_points<Op, float, false>;
  const auto double_precision =
      call.is_backward ? transform_points<Op, double, true> : transform_points<Op, double, false>;
  (call.is_single_precision ? single_precision : double_precision)(call, first, end);
}

}  // namespace ppfkit::PPFKIT_ISA
