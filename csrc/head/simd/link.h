// The hazard link, x = ndtri(1 - exp(-H(gap))), as Ops for transform.h.
#pragma once

#include "head/simd/transform.h"

namespace ppfkit::PPFKIT_ISA {

// The index of the piece that contains each value. `starts` is the knots or the cumulative hazards.
class PieceIndices {
 public:
  PPFKIT_INLINE PieceIndices(const LinkTable& link, const double* starts, const Doubles* values,
                             int count) {
    const double* lanes = reinterpret_cast<const double*>(values);
    for (int first = 0; first < count * kDoubleLanes; first += kDoubleLanes) {
      Index lower[kDoubleLanes] = {};
      for (Index length = link.piece_count; length > 1; length -= length / 2) {
#pragma GCC unroll 8
        for (int i = 0; i < kDoubleLanes; ++i) {
          const Index middle = lower[i] + length / 2;
          lower[i] = starts[middle] <= lanes[first + i] ? middle : lower[i];
        }
      }
      for (int i = 0; i < kDoubleLanes; ++i) indices_[first + i] = lower[i];
    }
  }

  PPFKIT_INLINE Doubles gather(const double* table, int v) const {
    return gather_next(*this, table, v);
  }

  // Gathers from the next piece in lanes where `last` is a later piece, and otherwise from this
  // one.
  PPFKIT_INLINE Doubles gather_next(const PieceIndices& last, const double* table, int v) const {
    Doubles values = {};
#pragma GCC unroll 8
    for (int i = 0; i < kDoubleLanes; ++i) {
      const Index index = indices_[v * kDoubleLanes + i];
      values[i] = table[index + (index < last.indices_[v * kDoubleLanes + i])];
    }
    return values;
  }

 private:
  Index indices_[kVectorBatchSize * kDoubleLanes];
};

// The link and its derivatives at a batch of gaps.
template <class P>
struct LinkValues {
  static constexpr double kMinCumulativeHazard = 1e-300, kMaxCumulativeHazard = 1e30, kFarTail = 30;
  static constexpr double kMaxTailGrowth = 1e300;
  PieceIndices piece_indices;
  Doubles x[kVectorBatchSize], log_slope[kVectorBatchSize];             // log_slope is log dx/dH
  Doubles hazard[kVectorBatchSize], piece_increment[kVectorBatchSize];  // H - H(knot)
  Doubles rate[kVectorBatchSize];  // the hazard, but zero where H is clamped
  // log(hazard at the knot / hazard), and its derivative. They are zero before the tail.
  Doubles log_decay[kVectorBatchSize], dlog_decay_dgap[kVectorBatchSize];

  // Vectors that lie before the tail skip the logarithm.
  PPFKIT_INLINE void apply_tail(const LinkTable& link, Doubles gap, int v) {
    log_decay[v] = dlog_decay_dgap[v] = Doubles{};
    if (!(link.tail_shape > 0)) return;
    const Mask<double> is_curved = gap >= link.knots[link.piece_count - 1];
    if (!any_lane<double>(is_curved)) return;
    const Doubles shape = is_curved ? splat(link.tail_shape) : Doubles{};
    const Doubles growth = clamp_max(shape * piece_increment[v], kMaxTailGrowth);
    log_decay[v] = log1p<double>(growth);
    piece_increment[v] = is_curved ? log_decay[v] / link.tail_shape : piece_increment[v];
    hazard[v] /= 1 + growth;
    dlog_decay_dgap[v] = shape * hazard[v];
  }

  PPFKIT_INLINE LinkValues(const LinkTable& link, const Normal<double, P>& normal,
                           const Doubles* gap, int count)
      : piece_indices(link, link.knots, gap, count) {
    Doubles cumulative_hazard[kVectorBatchSize], log_tail[kVectorBatchSize];
    for (int v = 0; v < count; ++v) {
      hazard[v] = piece_indices.gather(link.rates, v);
      piece_increment[v] = hazard[v] * (gap[v] - piece_indices.gather(link.knots, v));
      apply_tail(link, gap[v], v);
      const Doubles unclamped =
          piece_indices.gather(link.cumulative_hazards, v) + piece_increment[v];
      cumulative_hazard[v] =
          clamp_min(clamp_max(unclamped, kMaxCumulativeHazard), kMinCumulativeHazard);
      rate[v] = cumulative_hazard[v] == unclamped ? hazard[v] : Doubles{};
    }
    for (int v = 0; v < count; ++v) {
      log_tail[v] = normal.compute_log_smaller_tail(cumulative_hazard[v]);
    }
    normal.invert_log_tail(log_tail, x, count);
    for (int v = 0; v < count; ++v) log_slope[v] = normal.compute_scaled_tail(x[v]);
    for (int v = 0; v < count; ++v) {
      log_slope[v] =
          log<double, P>(log_slope[v]) - kLogInvSqrt2Pi - (cumulative_hazard[v] + log_tail[v]);
      x[v] = cumulative_hazard[v] > kLog2 ? x[v] : -x[v];
    }
  }

  PPFKIT_INLINE Doubles compute_dx_dgap(int v) const { return rate[v] * exp<double>(log_slope[v]); }

  // In the far tail x * slope - 1 cancels, so the asymptotic series of the Mills ratio is used.
  PPFKIT_INLINE Doubles compute_dlog_slope_dgap(int v) const {
    const Doubles q = 1 / (x[v] * x[v]), direct = x[v] * exp<double>(log_slope[v]) - 1;
    return rate[v] * (x[v] > kFarTail ? q * (q * (3 - 15 * q) - 1) : direct);
  }
};

template <class P>
struct LinkForward {
  static constexpr int kInputCount = 1, kOutputCount = 2;
  const LinkTable& link;
  const LinkValues<P> values;

  PPFKIT_INLINE explicit LinkForward(const InputBatch<P>& batch)
      : link(batch.call.link), values(link, batch.normal, batch.inputs[0], batch.count) {}

  PPFKIT_INLINE TransformOutput evaluate(int v) const {
    const Doubles log_hazard = values.piece_indices.gather(link.log_rates, v) - values.log_decay[v];
    return {{values.x[v], values.log_slope[v] + log_hazard},
            {{values.compute_dx_dgap(v)},
             {values.compute_dlog_slope_dgap(v) - values.dlog_decay_dgap[v]}}};
  }
};

template <class P>
struct LinkInverse {
  static constexpr int kInputCount = 1, kOutputCount = 1;
  static constexpr double kMaxLogTailGrowth = 500;
  static constexpr double kMaxGap = sizeof(P) == 4 ? __FLT_MAX__ : __DBL_MAX__;
  const LinkTable& link;
  Doubles cumulative_hazard[kVectorBatchSize], hazard[kVectorBatchSize];
  const PieceIndices piece_indices;

  PPFKIT_INLINE explicit LinkInverse(const InputBatch<P>& batch)
      : link(batch.call.link),
        piece_indices(link, link.cumulative_hazards, compute_cumulative_hazards(batch),
                      batch.count) {}

  PPFKIT_INLINE const Doubles* compute_cumulative_hazards(const InputBatch<P>& batch) {
    batch.normal.compute_hazard(batch.inputs[0], cumulative_hazard, hazard, batch.count);
    return cumulative_hazard;
  }

  PPFKIT_INLINE TransformOutput evaluate(int v) const {
    const Doubles inverse_rate = 1 / piece_indices.gather(link.rates, v);
    const Doubles value = cumulative_hazard[v], zero = {};
    Doubles increment = value - piece_indices.gather(link.cumulative_hazards, v);
    Doubles slope = hazard[v] * inverse_rate;
    const Mask<double> is_finite = value < kInfinity<double>;
    if (link.tail_shape > 0) {
      const double tail_start = link.cumulative_hazards[link.piece_count - 1];
      const Mask<double> is_curved = (value >= tail_start) & is_finite;
      if (any_lane<double>(is_curved)) {
        const Doubles log_growth = is_curved ? link.tail_shape * increment : zero;
        const Doubles bounded = clamp_max(log_growth, kMaxLogTailGrowth);
        const Doubles factor = exp<double>(bounded);
        increment = is_curved ? -expm1<double>(-bounded) * factor / link.tail_shape : increment;
        slope = log_growth > kMaxLogTailGrowth ? zero : slope * factor;
      }
    }
    // A heavy tail can overflow, but an infinite gap would mean that no event occurs.
    const Doubles gap = piece_indices.gather(link.knots, v) + increment * inverse_rate;
    const Mask<double> overflows = (gap > kMaxGap) & is_finite;
    return {{overflows ? splat(kMaxGap) : clamp_min(gap, double{kTiny<P>})},
            {{overflows ? zero : slope}}};
  }
};

template <class P>
struct LinkInterval {
  static constexpr int kInputCount = 3, kOutputCount = 3;
  // If the width is below this fraction of the slope's length scale, the difference of the ends is
  // rounding noise.
  static constexpr double kNarrowWidth = sizeof(P) == 4 ? 1e-3 : 1e-6;
  const InputBatch<P>& batch;
  const LinkTable& link;
  const LinkValues<P> low, high;

  PPFKIT_INLINE explicit LinkInterval(const InputBatch<P>& input_batch)
      : batch(input_batch),
        link(batch.call.link),
        low(link, batch.normal, batch.inputs[0], batch.count),
        high(link, batch.normal, batch.inputs[1], batch.count) {}

  PPFKIT_INLINE TransformOutput evaluate(int v) const {
    // The increment of H is summed piece by piece, because the difference of its values would
    // cancel.
    const Doubles second_knot = low.piece_indices.gather_next(high.piece_indices, link.knots, v);
    const Doubles last_knot = high.piece_indices.gather(link.knots, v);
    const Doubles interior =
        high.piece_indices.gather(link.cumulative_hazards, v) -
        low.piece_indices.gather_next(high.piece_indices, link.cumulative_hazards, v);
    const Doubles rates[2] = {low.hazard[v], high.hazard[v]};
    const Doubles hazard_increment =
        rates[0] * (second_knot - batch.inputs[0][v]) + interior + high.piece_increment[v];
    const Doubles width = high.x[v] - low.x[v], scale = 1 + abs(high.x[v]), zero = {};
    const Mask<double> is_wide = (high.x[v] > 0 ? width / scale : width * scale) > kNarrowWidth;
    const Mask<double> is_within_piece = (last_knot <= batch.inputs[0][v]) & ~is_wide;
    const Doubles width_factor = is_wide ? width : is_within_piece ? rates[0] : hazard_increment;
    // Within a piece, the increment is the width times the geometric mean of the ends' hazards,
    // times (decay / 2) / sinh(decay / 2).
    const Doubles decay = high.log_decay[v] - low.log_decay[v];
    const Doubles log_piece_width = batch.inputs[2][v] - decay * (0.5 + decay * (1.0 / 24));
    const Doubles log_offset =
        0.5 * (low.log_slope[v] + high.log_slope[v]) + (is_within_piece ? log_piece_width : zero);
    const auto differentiate_end = [&](const LinkValues<P>& end, Doubles rate, double sign) {
      const Doubles width_term =
          is_within_piece ? -(0.5 + decay * (sign / 12)) * end.dlog_decay_dgap[v]
                          : sign * (is_wide ? end.compute_dx_dgap(v) : rate) / width_factor;
      return width_term + (is_wide ? zero : 0.5 * end.compute_dlog_slope_dgap(v));
    };
    return {{low.x[v], high.x[v], log<double, P>(width_factor) + (is_wide ? zero : log_offset)},
            {{low.compute_dx_dgap(v)},
             {zero, high.compute_dx_dgap(v)},
             {differentiate_end(low, rates[0], -1), differentiate_end(high, rates[1], 1),
              is_within_piece ? zero + 1 : zero}}};
  }
};

}  // namespace ppfkit::PPFKIT_ISA
