// tanh and softplus with their derivatives, accurate to a few units in the last place.
#pragma once

#include "common/simd/vector.h"

namespace ppfkit::PPFKIT_ISA {

template <class T>
struct FloatTraits;

// kExpTermCount and kLogTermCount keep the truncation error below the rounding error.
template <>
struct FloatTraits<float> {
  static constexpr int kMantissaBits = 23, kExponentBias = 127, kExpTermCount = 7;
  static constexpr int kLogTermCount = 7;
  static constexpr float kSaturationThreshold = 20;  // exp(-20) is negligible relative to 1
};
template <>
struct FloatTraits<double> {
  static constexpr int kMantissaBits = 52, kExponentBias = 1023, kExpTermCount = 13;
  static constexpr int kLogTermCount = 16;
  static constexpr double kSaturationThreshold = 40;
};

constexpr double inverse_factorial(int n) { return n == 0 ? 1 : inverse_factorial(n - 1) / n; }

// Sum over k >= K of r^(k - K) / k!.
template <class T, int K>
PPFKIT_INLINE Vec<T> evaluate_exp_series(Vec<T> r) {
  constexpr T term = inverse_factorial(K);
  if constexpr (K == FloatTraits<T>::kExpTermCount) {
    return splat(term);
  } else {
    return evaluate_exp_series<T, K + 1>(r) * r + term;
  }
}

// exp(x) = power_of_two * (1 + excess). The factors stay separate so that exp(x) - 1 does not
// cancel near zero.
template <class T>
struct Exponential {
  Vec<T> power_of_two, excess;

  PPFKIT_INLINE explicit Exponential(Vec<T> x) {
    // Adding this constant rounds to an integer and leaves the biased exponent in the lowest bits.
    constexpr T rounding_offset =
        T(3LL << (FloatTraits<T>::kMantissaBits - 1)) + FloatTraits<T>::kExponentBias;
    const Vec<T> shifted = x * T(1.4426950408889634) + rounding_offset;
    // A single floating-point value for log 2 suffices: its error matters only where the
    // activations have saturated.
    const Vec<T> r = x - (shifted - rounding_offset) * T(0.6931471805599453);
    using Unsigned = Vec<std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;
    power_of_two = (Vec<T>)((Unsigned)shifted << FloatTraits<T>::kMantissaBits);
    excess = evaluate_exp_series<T, 1>(r) * r;
  }
};

template <class T>
struct ActivationOutput {
  Vec<T> value, slope;
};

template <class T>
struct Tanh {
  // tanh x = e / (e + 2), with e = exp(2x) - 1.
  static PPFKIT_INLINE ActivationOutput<T> apply(Vec<T> x) {
    constexpr T limit = FloatTraits<T>::kSaturationThreshold;
    const Exponential<T> exp(clamp_min(clamp_max(x + x, limit), -limit));
    const Vec<T> e = exp.power_of_two * exp.excess + (exp.power_of_two - 1);
    const Vec<T> value = e / (e + 2);
    return {value, 1 - value * value};
  }

  // The second derivative divided by the first.
  static PPFKIT_INLINE Vec<T> compute_curvature_ratio(ActivationOutput<T> a) {
    return -2 * a.value;
  }
};

template <class T>
struct Softplus {
  // softplus x = max(x, 0) + log(1 + e), with e = exp(-|x|); log(1 + e) = 2 atanh(e / (2 + e)).
  static PPFKIT_INLINE ActivationOutput<T> apply(Vec<T> x) {
    // A saturated unit's slope must be exactly zero, because it multiplies inputs that can be
    // arbitrarily large.
    constexpr T limit = -2 * FloatTraits<T>::kSaturationThreshold;
    const Vec<T> negative_abs = x > 0 ? -x : x;
    const Exponential<T> exp(clamp_min(negative_abs, limit));
    const Vec<T> e =
        negative_abs < limit ? Vec<T>{} : exp.power_of_two * exp.excess + exp.power_of_two;
    const Vec<T> s = e / (e + 2), square = s * s;
    Vec<T> series = splat(T(2) / (2 * FloatTraits<T>::kLogTermCount - 1));
#pragma GCC unroll 16
    for (int k = FloatTraits<T>::kLogTermCount - 2; k >= 0; --k) {
      series = series * square + T(2) / (2 * k + 1);
    }
    return {clamp_min(x, T(0)) + s * series, (x > 0 ? splat(T(1)) : e) / (e + 1)};
  }

  static PPFKIT_INLINE Vec<T> compute_curvature_ratio(ActivationOutput<T> a) { return 1 - a.slope; }
};

}  // namespace ppfkit::PPFKIT_ISA
