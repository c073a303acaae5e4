// Runs one MixtureCall on a range of rows.
#pragma once

#include "head/simd/mixture_sampler.h"

namespace ppfkit::PPFKIT_ISA {

template <class T, bool ComponentLanes>
class MixtureKernel {
 public:
  using V = Vec<T>;
  using Mixture = Components<T, ComponentLanes>;

  explicit MixtureKernel(const MixtureCall<T>& call)
      : call_(call), normal_(*call.mills), sampler_(call, normal_) {}

  void run(Index first, Index end, T* scratch) {
    const Index scratch_per_group =
        Mixture::count_vectors(call_.component_count) * kScratchArrayCount * kLaneCount<T>;
    const int max_group_count =
        ComponentLanes || call_.point_count <= call_.row_count ? 1 : kRowGroupsPerPass;
    const bool is_sampling = call_.quantity == kDraw;
    while (first < end) {
      Mixture groups[kRowGroupsPerPass];
      int count = 0;
      for (; count < max_group_count && first < end; first += groups[count++].row_count) {
        groups[count].load_rows(call_, first, end, scratch + count * scratch_per_group);
        if (is_sampling) sampler_.compute_cumulative_weights(groups[count]);
      }
      for (Index cycle_start = 0; cycle_start < call_.point_count; cycle_start += call_.row_count) {
        for (const Mixture* group = groups; group < groups + count; ++group) {
          point_index_ = cycle_start + group->first_row;
          if (point_index_ >= call_.point_count) break;
          count_ = call_.point_count - point_index_ < group->row_count
                       ? call_.point_count - point_index_
                       : group->row_count;
          if (is_sampling) {
            sampler_.enqueue(*group, point_index_, count_);
          } else {
            call_.grad_output ? compute_vjp(*group) : evaluate(*group);
          }
        }
      }
      for (int i = 0; call_.grad_parameters && i < count; ++i) groups[i].store_gradient();
    }
    if (is_sampling) sampler_.flush();
  }

 private:
  static constexpr int kMaxIterations = 200;
  static constexpr T kMinSlope = 1e-12;  // of a tail, divided by exp(max_exponent)
  static constexpr T kEpsilon = T(1) / (1LL << FloatTraits<T>::kMantissaBits);

  PPFKIT_INLINE V load_values(const T* from) const {
    return Mixture::load_points(from + point_index_, count_);
  }
  PPFKIT_INLINE void store_values(T* to, V values) const {
    if (to) store_partial(to + point_index_, values, count_);
  }

  PPFKIT_INLINE TailTerms<T, ComponentLanes> build_tail_terms(const Mixture& mixture, V z) const {
    return {mixture, normal_, z, splat(T(call_.quantity == kCdf ? -1 : 1))};
  }

  PPFKIT_INLINE IntervalTerms<T, ComponentLanes> build_interval_terms(const Mixture& mixture,
                                                                      V low) const {
    const V log_width = load_values(call_.inputs[2]);
    return {mixture, normal_, low, load_values(call_.inputs[1]), log_width, exp<T>(log_width)};
  }

  void evaluate(const Mixture& mixture) const {
    const V input = load_values(call_.inputs[0]);
    if (call_.quantity == kMerge) return merge_branches(mixture, input);
    if (call_.quantity == kQuantile) {
      return store_values(call_.output, solve_quantile(mixture, input));
    }
    if (call_.quantity == kDensity) {
      DensityTerms<T, ComponentLanes> terms = {mixture, input};
      const ScaledSum<T> sum = sum_terms<false>(terms);
      return store_values(call_.output, sum.max_exponent + log<T>(sum.mass));
    }
    if (call_.quantity == kInterval) {
      IntervalTerms<T, ComponentLanes> terms = build_interval_terms(mixture, input);
      const ScaledSum<T> sum = sum_terms<false>(terms);
      return store_values(call_.output, sum.max_exponent + log<T>(sum.mass));
    }
    TailTerms<T, ComponentLanes> terms = build_tail_terms(mixture, input);
    const ScaledSum<T> sum = sum_terms<false>(terms);
    if (call_.quantity == kHazard) {
      // The tail's derivative has the same max_exponent as the tail, so nothing cancels. In the far
      // left tail the derivative underflows, and the separately summed density is used.
      DensityTerms<T, ComponentLanes> density = {mixture, input};
      const ScaledSum<T> density_sum = sum_terms<false>(density);
      const V far_left_log_hazard =
          density_sum.max_exponent - sum.max_exponent + log<T>(density_sum.mass / sum.mass);
      return store_values(call_.output, -sum.dmass_dz > kMinSlope ? log<T>(-sum.dmass_dz / sum.mass)
                                                                  : far_left_log_hazard);
    }
    const V complement = Mixture::reduce_sum(terms.complement);
    store_values(call_.output,
                 complement < T(0.5) ? log1p<T>(-complement) : sum.max_exponent + log<T>(sum.mass));
  }

  // Accumulates the gradient of the log of a sum, and returns the cotangent of that sum's mass.
  template <class Terms>
  PPFKIT_INLINE V backpropagate_log_sum(Terms& terms, V cotangent, V& grad_z) const {
    const ScaledSum<T> sum = sum_terms<true>(terms);
    const V grad_mass = multiply_cotangent(cotangent, 1 / sum.mass);
    accumulate_gradient(terms.mixture, grad_mass);
    grad_z += multiply_cotangent(grad_mass, sum.dmass_dz);
    return grad_mass;
  }

  void compute_vjp(const Mixture& mixture) const {
    if (call_.quantity == kMerge) return backpropagate_merge(mixture);
    const V input = load_values(call_.inputs[0]), cotangent = load_values(call_.grad_output);
    if (call_.quantity == kQuantile) return backpropagate_quantile(mixture, input, cotangent);
    V grad_z = {};
    if (call_.quantity == kInterval) {
      IntervalTerms<T, ComponentLanes> terms = build_interval_terms(mixture, input);
      const V grad_mass = backpropagate_log_sum(terms, cotangent, grad_z);
      const V grad_low = multiply_cotangent(grad_mass, Mixture::reduce_sum(terms.dmass_dlow));
      store_values(call_.grad_inputs[1], grad_z - grad_low);
      store_values(call_.grad_inputs[2],
                   multiply_cotangent(grad_mass, Mixture::reduce_sum(terms.dmass_dlog_width)));
      return store_values(call_.grad_inputs[0], grad_low);
    }
    if (call_.quantity == kDensity || call_.quantity == kHazard) {
      DensityTerms<T, ComponentLanes> terms = {mixture, input};
      backpropagate_log_sum(terms, cotangent, grad_z);
    }
    if (call_.quantity != kDensity) {
      TailTerms<T, ComponentLanes> terms = build_tail_terms(mixture, input);
      backpropagate_log_sum(terms, call_.quantity == kHazard ? -cotangent : cotangent, grad_z);
    }
    store_values(call_.grad_inputs[0], grad_z);
  }

  static PPFKIT_INLINE V compute_mean(const Mixture& mixture) {
    V total = {};
    for (Index k = 0; k < mixture.size; ++k) total += mixture.weight[k] * mixture.loc[k];
    return Mixture::reduce_sum(total);
  }

  // Differentiates implicitly, holding a tail probability fixed. It uses the tail away from the
  // mean, which does not cancel.
  void backpropagate_quantile(const Mixture& mixture, V z, V cotangent) const {
    TailTerms<T, ComponentLanes> terms = {mixture, normal_, z,
                                          z > compute_mean(mixture) ? splat(T(1)) : splat(T(-1))};
    const ScaledSum<T> sum = sum_terms<true>(terms);
    const V grad_mass =
        multiply_cotangent(cotangent, terms.side / clamp_min(abs(sum.dmass_dz), kMinSlope));
    accumulate_gradient(mixture, grad_mass);
    store_values(call_.grad_inputs[0],
                 multiply_cotangent(grad_mass,
                                    terms.side * sum.mass * Mixture::reduce_sum(terms.complement)));
  }

  // Newton's method on the log odds, bracketed by the components' quantiles, with bisection where
  // it stalls. A lane stops updating once it has converged, so its result does not depend on the
  // other lanes.
  V solve_quantile(const Mixture& mixture, V log_odds) const {
    const V side = log_odds > 0 ? splat(T(1)) : splat(T(-1)), target = abs(log_odds);
    const V log_tail = -target - log1p<T>(exp<T>(-target)), center = compute_mean(mixture);
    V u;
    normal_.invert_log_tail(&log_tail, &u, 1);
    u *= side;
    V low = splat(kInfinity<T>), high = -low, variance = {};
    for (Index k = 0; k < mixture.size; ++k) {
      const V scale = 1 / mixture.inverse_scale[k], offset = mixture.loc[k] - center;
      low = minimum(low, mixture.loc[k] + scale * u);
      high = maximum(high, mixture.loc[k] + scale * u);
      variance += mixture.weight[k] * (scale * scale + offset * offset);
    }
    low = -Mixture::reduce_max(-low);
    high = Mixture::reduce_max(high);
    V z = minimum(maximum(center + sqrt<T>(Mixture::reduce_sum(variance)) * u, low), high);
    V step_size = high - low;
    Mask<T> is_active = step_size > 0;
    for (int i = 0; i < kMaxIterations && any_lane<T>(is_active); ++i) {
      TailTerms<T, ComponentLanes> terms = {mixture, normal_, z, side};
      const ScaledSum<T> sum = sum_terms<false>(terms);
      const V complement = Mixture::reduce_sum(terms.complement);
      const V residual = side * (log<T>(complement / sum.mass) - sum.max_exponent - target);
      low = residual < 0 ? z : low;
      high = residual < 0 ? high : z;
      const V newton_z = z - residual * sum.mass * complement / abs(sum.dmass_dz);
      const Mask<T> use_newton =
          (newton_z >= low) & (newton_z <= high) & (abs(newton_z - z) <= step_size);
      const V next_z = use_newton ? newton_z : T(0.5) * (low + high);
      step_size = abs(next_z - z);
      z = is_active ? next_z : z;
      // A Newton step from a residual of sqrt(eps) converges to within the rounding error.
      is_active &= ~(use_newton & (residual * residual < T(0.16) * kEpsilon)) &
                   (step_size > 16 * kEpsilon * (1 + abs(z)));
    }
    return z;
  }

  // A merged row has the layout [3 * component_count][branch_count]. Calls body(k, lane, count,
  // output_offset) for each parameter k and each range of lanes that belongs to one merged row. It
  // does not support ComponentLanes, so ppfkit/distributions/latent/mixture.py uses the reference
  // for that many components.
  template <class Body>
  PPFKIT_INLINE void for_each_merged_range(const Mixture& mixture, const Body& body) const {
    const Index branch_count = call_.branch_count, width = 3 * mixture.size;
    for (Index lane = 0, count; lane < count_; lane += count) {
      const Index row = (point_index_ + lane) / branch_count;
      const Index branch = (point_index_ + lane) % branch_count;
      count = minimum<Index>(count_ - lane, branch_count - branch);
      for (Index k = 0; k < width; ++k) {
        body(k, lane, count, (row * width + k) * branch_count + branch);
      }
    }
  }

  void merge_branches(const Mixture& mixture, V branch_log_weight) const {
    for (Index k = 0; k < mixture.size; ++k) mixture.log_weight[k] += branch_log_weight;
    for_each_merged_range(mixture, [&](Index k, Index lane, int count, Index output_offset) {
      const T* from = reinterpret_cast<const T*>(mixture.loc + k) + lane;
      store_partial(call_.output + output_offset, load_partial(from, count), count);
    });
  }

  void backpropagate_merge(const Mixture& mixture) const {
    for_each_merged_range(mixture, [&](Index k, Index lane, int count, Index output_offset) {
      T* to = reinterpret_cast<T*>(mixture.grad_loc + k) + lane;
      store_partial(to, load_partial(call_.grad_output + output_offset, count), count);
    });
    V grad_branch_log_weight = {};
    for (Index k = 0; k < mixture.size; ++k) grad_branch_log_weight += mixture.grad_log_weight[k];
    store_values(call_.grad_inputs[0], grad_branch_log_weight);
  }

  const MixtureCall<T>& call_;
  const Normal<T> normal_;
  MixtureSampler<T, ComponentLanes> sampler_;
  Index point_index_ = 0;  // of the first of the current points
  int count_ = 0;
};

template <class T>
void dispatch_mixture(const MixtureCall<T>& call, Index first, Index end, T* scratch) {
  if (call.component_count >= kMinComponentsForComponentLanes) {
    return MixtureKernel<T, true>(call).run(first, end, scratch);
  }
  MixtureKernel<T, false>(call).run(first, end, scratch);
}

}  // namespace ppfkit::PPFKIT_ISA
