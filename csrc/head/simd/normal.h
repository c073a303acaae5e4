// The standard normal's tails and their inverse, on vectors of T, accurate to the precision of P.
#pragma once

#include "common/simd/elementary.h"
#include "head/kernels.h"

namespace ppfkit::PPFKIT_ISA {

constexpr double kInvSqrt2Pi = 0.3989422804014327, kLogInvSqrt2Pi = -0.9189385332046728;
constexpr int kVectorBatchSize = 8;  // the maximum number of vectors processed together

template <class T, class P = T>
class Normal {
 public:
  using V = Vec<T>;

  explicit Normal(const MillsSeries& series) {
    for (int k = 0; k < kTermCount; ++k) {
      coefficients_[k] = (kIsSinglePrecision ? series.float32 : series.float64)[k];
    }
  }

  // Returns the upper tail divided by exp(-u^2 / 2), for u >= 0: the Mills ratio over sqrt(2 pi).
  PPFKIT_INLINE V compute_scaled_tail(V u) const {
    const V inverse = 1 / (u + T(kMillsCenter));
    return evaluate_polynomial(coefficients_, 1 - T(2 * kMillsCenter) * inverse) * inverse;
  }

  // Computes the cumulative hazard -log S(u) and its derivative. Each loop depends on the previous
  // one, so several vectors are processed together to hide the latency.
  PPFKIT_INLINE void compute_hazard(const V* u, V* cumulative_hazard, V* hazard, int count) const {
    // `gaussian` is exp(-u^2 / 2). For u > 0, `survival` is divided by it.
    V survival[kVectorBatchSize], gaussian[kVectorBatchSize];
    for (int i = 0; i < count; ++i) survival[i] = compute_scaled_tail(abs(u[i]));
    for (int i = 0; i < count; ++i) gaussian[i] = exp<T>(T(-0.5) * u[i] * u[i]);
    for (int i = 0; i < count; ++i) {
      const V lower_tail = gaussian[i] * survival[i];
      survival[i] = u[i] > 0 ? survival[i] : 1 - lower_tail;
      // For u <= 0, this corrects for the rounding error of 1 - lower_tail.
      cumulative_hazard[i] = u[i] > 0 ? T(0.5) * u[i] * u[i] : lower_tail - (1 - survival[i]);
      hazard[i] = T(kInvSqrt2Pi) * (u[i] > 0 ? splat(T(1)) : gaussian[i]) / survival[i];
    }
    for (int i = 0; i < count; ++i) cumulative_hazard[i] -= log<T, P>(survival[i]);
  }

  // Solves log S(u) = log_tail for u. Requires log_tail <= log(1/2).
  PPFKIT_INLINE void invert_log_tail(const V* log_tail, V* u, int count) const {
    // Hastings' rational approximation has an error under 3e-3, and each Halley step cubes the
    // error.
    for (int i = 0; i < count; ++i) {
      const V s = sqrt<T>(-2 * log_tail[i]);
      u[i] = s - (T(2.30753) + T(0.27061) * s) / (1 + s * (T(0.99229) + T(0.04481) * s));
    }
    for (int step = 0; step < (kIsSinglePrecision ? 1 : 2); ++step) {
      V ratio[kVectorBatchSize], log_ratio[kVectorBatchSize];
      for (int i = 0; i < count; ++i) ratio[i] = compute_scaled_tail(u[i]);
      for (int i = 0; i < count; ++i) log_ratio[i] = log<T, P>(ratio[i]);
      for (int i = 0; i < count; ++i) {
        const V residual = log_ratio[i] - T(0.5) * u[i] * u[i] - log_tail[i];
        const V newton_step = residual * ratio[i] * T(1 / kInvSqrt2Pi);
        // The hazard minus u. In the far tail this is rounding noise, and so is the step.
        const V curvature = clamp_min(clamp_max(T(kInvSqrt2Pi) / ratio[i] - u[i], T(1)), T(0));
        u[i] += newton_step / clamp_min(1 + T(0.5) * newton_step * curvature, T(0.5));
      }
    }
  }

  // Returns log min(S, 1 - S), where `cumulative_hazard` is -log S.
  static PPFKIT_INLINE V compute_log_smaller_tail(V cumulative_hazard) {
    return cumulative_hazard > T(kLog2) ? -cumulative_hazard
                                        : log<T, P>(-expm1<T>(-cumulative_hazard));
  }

 private:
  static constexpr bool kIsSinglePrecision = sizeof(P) == 4;
  static constexpr int kTermCount = kIsSinglePrecision ? kMillsTermCount32 : kMillsTermCount64;
  T coefficients_[kTermCount];
};

}  // namespace ppfkit::PPFKIT_ISA
