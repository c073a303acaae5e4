// Elementary functions of vectors of T, accurate to the precision of P. All propagate NaN.
#pragma once

#include "common/simd/activation.h"

namespace ppfkit::PPFKIT_ISA {

template <class T>
constexpr T kInfinity = __builtin_inf();
// Approximately the smallest normal number, and the logarithm of the largest.
template <class T>
constexpr T kTiny = sizeof(T) == 4 ? 2e-38 : 3e-308;
template <class T>
constexpr T kLogMax = sizeof(T) == 4 ? 87 : 708;
constexpr double kLog2 = 0.6931471805599453;

template <class V>
PPFKIT_INLINE V maximum(V a, V b) {
  return a < b ? b : a;
}
template <class V>
PPFKIT_INLINE V minimum(V a, V b) {
  return b < a ? b : a;
}
template <class V>
PPFKIT_INLINE V abs(V x) {
  return maximum(x, -x);
}

// cotangent * derivative, except that a zero cotangent gives zero even if the derivative is NaN.
template <class V>
PPFKIT_INLINE V multiply_cotangent(V cotangent, V derivative) {
  return cotangent == 0 ? V{} : cotangent * derivative;
}

template <class T>
PPFKIT_INLINE bool any_lane(Mask<T> mask) {
  bool result = false;
  for (int i = 0; i < kLaneCount<T>; ++i) result |= mask[i] != 0;
  return result;
}

template <class T>
PPFKIT_INLINE Vec<T> sqrt(Vec<T> x) {
  T lanes[kLaneCount<T>];
  store(lanes, x);
  for (T& lane : lanes) lane = sizeof(T) == 4 ? __builtin_sqrtf(lane) : __builtin_sqrt(lane);
  return load(lanes);
}

// Evaluates the even and odd terms separately, which halves the dependency chain.
template <class T, int N>
PPFKIT_INLINE Vec<T> evaluate_polynomial(const T (&coefficients)[N], Vec<T> x) {
  static_assert(N % 2 == 0);
  const Vec<T> square = x * x;
  Vec<T> even = splat(coefficients[N - 2]), odd = splat(coefficients[N - 1]);
#pragma GCC unroll 16
  for (int k = N - 4; k >= 0; k -= 2) {
    even = even * square + coefficients[k];
    odd = odd * square + coefficients[k + 1];
  }
  return odd * x + even;
}

template <class T>
PPFKIT_INLINE Vec<T> exp(Vec<T> x) {
  const Exponential<T> e(clamp_min(clamp_max(x, kLogMax<T>), -kLogMax<T>));
  return x < -kLogMax<T> ? Vec<T>{} : e.power_of_two * e.excess + e.power_of_two;
}

// For x <= 0.
template <class T>
PPFKIT_INLINE Vec<T> expm1(Vec<T> x) {
  const Exponential<T> e(clamp_min(x, -kLogMax<T>));
  return e.power_of_two * e.excess + (e.power_of_two - 1);
}

// The coefficients of 2 atanh(s) / s as a series in s^2.
template <class T, int N>
struct AtanhSeries {
  T coefficients[N] = {};
  constexpr AtanhSeries() {
    for (int k = 0; k < N; ++k) coefficients[k] = T(2) / (2 * k + 1);
  }
};

// For x >= 0. With x = 2^e m and m in [1 / sqrt(2), sqrt(2)], log m = 2 atanh((m - 1) / (m + 1)).
template <class T, class P = T>
PPFKIT_INLINE Vec<T> log(Vec<T> x) {
  using Unsigned = Vec<std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;
  constexpr int kMantissaBits = FloatTraits<T>::kMantissaBits;
  constexpr T kRoundingOffset = T(1LL << kMantissaBits);  // its last mantissa bit has the value 1
  static constexpr AtanhSeries<T, sizeof(P) == 4 ? 6 : 10> kSeries;
  const Unsigned bits = (Unsigned)clamp_min(x, kTiny<T>), one = (Unsigned)splat(T(1));
  const Unsigned biased_exponent =
      (bits + one - (Unsigned)splat(T(0.7071067811865476))) >> kMantissaBits;
  const Vec<T> m = (Vec<T>)(bits - (biased_exponent << kMantissaBits) + one);
  const Vec<T> e = (Vec<T>)(biased_exponent | (Unsigned)splat(kRoundingOffset)) -
                   (kRoundingOffset + FloatTraits<T>::kExponentBias);
  const Vec<T> s = (m - 1) / (m + 1);
  const Vec<T> result = e * T(kLog2) + s * evaluate_polynomial(kSeries.coefficients, s * s);
  return x == 0 ? splat(-kInfinity<T>) : x < kInfinity<T> ? result : x;
}

// For x > -1. The second term corrects for the rounding error of x + 1.
template <class T, class P = T>
PPFKIT_INLINE Vec<T> log1p(Vec<T> x) {
  const Vec<T> sum = x + 1;
  return log<T, P>(sum) + (x - (sum - 1)) / sum;
}

}  // namespace ppfkit::PPFKIT_ISA
