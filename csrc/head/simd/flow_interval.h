// Maps an interval through the flow, as an Op for transform.h.
#pragma once

#include "head/simd/transform.h"

namespace ppfkit::PPFKIT_ISA {

// The output width is the difference of the ends or Simpson's rule on dz/dx, whichever has the
// smaller estimated error.
template <class P>
struct FlowInterval {
  static constexpr int kInputCount = 7, kOutputCount = 3;
  enum { kZLow, kZHigh, kZMiddle, kLogdetLow, kLogdetHigh, kLogdetMiddle, kLogWidth };
  const InputBatch<P>& batch;
  // dz/dx at each end, divided by dz/dx at the midpoint.
  Doubles low_ratio[kVectorBatchSize], high_ratio[kVectorBatchSize];
  Doubles fourth_power[kVectorBatchSize];  // of the input width

  PPFKIT_INLINE explicit FlowInterval(const InputBatch<P>& input_batch) : batch(input_batch) {
    const auto& in = batch.inputs;
    for (int v = 0; v < batch.count; ++v) {
      low_ratio[v] = exp<double>(in[kLogdetLow][v] - in[kLogdetMiddle][v]);
      high_ratio[v] = exp<double>(in[kLogdetHigh][v] - in[kLogdetMiddle][v]);
      fourth_power[v] = exp<double>(4 * in[kLogWidth][v]);
    }
  }

  PPFKIT_INLINE TransformOutput evaluate(int v) const {
    const auto& in = batch.inputs;
    const Doubles curvature = low_ratio[v] + high_ratio[v] - 2;
    const Doubles log_slope_change = 0.5 * (in[kLogdetHigh][v] - in[kLogdetLow][v]);
    const Doubles simpson_error =
        curvature * curvature +
        log_slope_change * log_slope_change * (log_slope_change * log_slope_change) +
        fourth_power[v];
    const Doubles noise = batch.call.noise_atol + batch.call.noise_rtol * abs(in[kZHigh][v]);
    const Doubles difference = in[kZHigh][v] - in[kZLow][v], zero = {}, one = zero + 1;
    const Mask<double> use_difference =
        simpson_error * difference > noise * batch.call.simpson_divisor;
    const Doubles width_factor = use_difference ? difference : 1 + curvature * (1.0 / 6);
    const Doubles inverse = 1 / width_factor;
    const Doubles end_derivative = use_difference ? inverse : zero;
    const Doubles simpson_weight = use_difference ? zero : inverse * (1.0 / 6);
    const Doubles log_offset = use_difference ? zero : in[kLogWidth][v] + in[kLogdetMiddle][v];
    return {{in[kZLow][v], in[kZHigh][v], log<double, P>(width_factor) + log_offset},
            {{one},
             {zero, one},
             {-end_derivative, end_derivative, zero, simpson_weight * low_ratio[v],
              simpson_weight * high_ratio[v], simpson_weight * 4, use_difference ? zero : one}}};
  }
};

}  // namespace ppfkit::PPFKIT_ISA
