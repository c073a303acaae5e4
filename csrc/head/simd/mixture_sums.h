// A mixture's density, tail and interval probabilities as sums over its components, with their
// gradients.
//
// Each is exp(max_exponent) times a sum of masses, where max_exponent is the largest exponent of
// any term, so that nothing underflows in a far tail. For each component, u = (z - loc) / scale.
#pragma once

#include "head/simd/mixture_components.h"

namespace ppfkit::PPFKIT_ISA {

// One component's contribution and its derivatives, all divided by exp(max_exponent).
template <class T>
struct Term {
  Vec<T> mass, dmass_dz, dmass_dlog_scale;
};

template <class T, bool ComponentLanes>
struct DensityTerms {
  using V = Vec<T>;
  const Components<T, ComponentLanes>& mixture;
  V z;

  PPFKIT_INLINE V compute_exponent(Index k) const {
    const V u = mixture.standardize(z, k);
    return mixture.log_weight[k] - mixture.log_scale[k] - T(0.5) * u * u;
  }

  PPFKIT_INLINE Term<T> compute_term(Index k, V max_exponent) {
    const V u = mixture.standardize(z, k);
    const V mass = T(kInvSqrt2Pi) * exp<T>(compute_exponent(k) - max_exponent);
    return {mass, -mass * u * mixture.inverse_scale[k], mass * (u * u - 1)};
  }
};

// The upper tail where `side` is 1, and the lower where it is -1.
template <class T, bool ComponentLanes>
struct TailTerms {
  using V = Vec<T>;
  const Components<T, ComponentLanes>& mixture;
  const Normal<T>& normal;
  V z, side;
  V complement = {};  // the opposite tail, which is accurate where this one is near 1

  PPFKIT_INLINE V compute_exponent(Index k) const {
    const V positive_u = clamp_min(side * mixture.standardize(z, k), T(0));
    return mixture.log_weight[k] - T(0.5) * positive_u * positive_u;
  }

  PPFKIT_INLINE Term<T> compute_term(Index k, V max_exponent) {
    const V u = side * mixture.standardize(z, k);
    const V factor = exp<T>(compute_exponent(k) - max_exponent);
    const V ratio = normal.compute_scaled_tail(abs(u)), gaussian = exp<T>(T(-0.5) * u * u);
    const V smaller_tail_mass = gaussian * ratio;
    const V density = T(kInvSqrt2Pi) * (u > 0 ? factor : factor * gaussian);
    complement += mixture.weight[k] * (u > 0 ? 1 - smaller_tail_mass : smaller_tail_mass);
    return {factor * (u > 0 ? ratio : 1 - smaller_tail_mass),
            -side * density * mixture.inverse_scale[k], density * u};
  }
};

// Each component is mirrored so that the interval's midpoint is to the right of its mean. In
// standardised units the interval is then [a, a + w]. Where w is small, the two tails would cancel,
// so the density is integrated instead.
template <class T, bool ComponentLanes>
struct IntervalTerms {
  using V = Vec<T>;
  static constexpr T kNarrowWidth = 0.3, kMaxDistance = 60;
  const Components<T, ComponentLanes>& mixture;
  const Normal<T>& normal;
  V low, high, log_width, width;
  V dmass_dlow = {}, dmass_dlog_width = {};  // summed over the terms

  struct Span {
    V a, w, middle;
    Mask<T> is_mirrored, is_narrow;
  };

  PPFKIT_INLINE Span compute_span(Index k) const {
    const V from = mixture.standardize(low, k), to = mixture.standardize(high, k);
    const Mask<T> is_mirrored = from + to < 0;
    const V a = clamp_min(is_mirrored ? -to : from, -kMaxDistance);
    const V w = clamp_max(width * mixture.inverse_scale[k], 2 * kMaxDistance);
    const V middle = a + T(0.5) * w;
    return {a, w, middle, is_mirrored, w * (1 + abs(middle)) < kNarrowWidth};
  }

  PPFKIT_INLINE V compute_exponent(Index k, const Span& s) const {
    const V u = s.is_narrow ? s.middle : clamp_min(s.a, T(0));
    return mixture.log_weight[k] - T(0.5) * u * u +
           (s.is_narrow ? log_width - mixture.log_scale[k] : V{});
  }
  PPFKIT_INLINE V compute_exponent(Index k) const { return compute_exponent(k, compute_span(k)); }

  PPFKIT_INLINE Term<T> compute_term(Index k, V max_exponent) {
    const Span s = compute_span(k);
    const V factor = exp<T>(compute_exponent(k, s) - max_exponent), w = s.w, middle = s.middle;
    // exp(-u^2 / 2) at each end, divided by the factor that is already in the exponent.
    const V negative_a = clamp_max(s.a, T(0));
    const V near_gaussian = exp<T>(T(-0.5) * negative_a * negative_a);
    const V far_gaussian = near_gaussian * exp<T>(-w * middle);
    const V near_tail = near_gaussian * normal.compute_scaled_tail(abs(s.a));
    const V tail_difference =
        (s.a > 0 ? near_tail : 1 - near_tail) - far_gaussian * normal.compute_scaled_tail(s.a + w);
    const V correction = (w * middle * (w * middle) - w * w) * T(1.0 / 24);
    const V slope = middle * (w * w * T(1.0 / 12) - 1 - correction);
    const V density_factor = T(kInvSqrt2Pi) * factor;
    const V dmass_da = density_factor * (s.is_narrow ? slope : far_gaussian - near_gaussian);
    const V dmass_dlog_w =
        density_factor * (s.is_narrow ? 1 + 3 * correction + T(0.5) * w * slope : w * far_gaussian);
    const V dmass_dz = (s.is_mirrored ? -dmass_da : dmass_da) * mixture.inverse_scale[k];
    dmass_dlow += s.is_mirrored ? V{} : dmass_dz;
    dmass_dlog_width += dmass_dlog_w;
    return {s.is_narrow ? density_factor * (1 + correction) : factor * tail_difference, dmass_dz,
            -s.a * dmass_da - dmass_dlog_w};
  }
};

template <class T>
struct ScaledSum {
  Vec<T> max_exponent, mass, dmass_dz;
};

// With `KeepTerms`, the terms are saved in the temporary arrays for `accumulate_gradient`.
template <bool KeepTerms, class T, bool ComponentLanes, template <class, bool> class Terms>
PPFKIT_INLINE ScaledSum<T> sum_terms(Terms<T, ComponentLanes>& terms) {
  const Components<T, ComponentLanes>& mixture = terms.mixture;
  Vec<T> max_exponent = splat(-1 / kTiny<T>), mass = {}, dmass_dz = {};
  for (Index k = 0; k < mixture.size; ++k) {
    max_exponent = maximum(max_exponent, terms.compute_exponent(k));
  }
  max_exponent = mixture.reduce_max(max_exponent);
  for (Index k = 0; k < mixture.size; ++k) {
    const Term<T> term = terms.compute_term(k, max_exponent);
    mass += term.mass;
    dmass_dz += term.dmass_dz;
    if constexpr (KeepTerms) {
      mixture.temporary[0][k] = term.mass;
      mixture.temporary[1][k] = term.dmass_dz;
      mixture.temporary[2][k] = term.dmass_dlog_scale;
    }
  }
  return {max_exponent, mixture.reduce_sum(mass), mixture.reduce_sum(dmass_dz)};
}

// `grad_mass` is the cotangent of the sum of the masses that `sum_terms` saved.
template <class T, bool ComponentLanes>
PPFKIT_INLINE void accumulate_gradient(const Components<T, ComponentLanes>& mixture,
                                       Vec<T> grad_mass) {
  for (Index k = 0; k < mixture.size; ++k) {
    mixture.grad_log_weight[k] += multiply_cotangent(grad_mass, mixture.temporary[0][k]);
    mixture.grad_loc[k] -= multiply_cotangent(grad_mass, mixture.temporary[1][k]);
    mixture.grad_log_scale[k] += multiply_cotangent(grad_mass, mixture.temporary[2][k]);
  }
}

}  // namespace ppfkit::PPFKIT_ISA
