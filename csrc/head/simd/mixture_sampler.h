// Samples from a mixture: chooses a component by weight, then inverts that component's survival
// function.
#pragma once

#include "head/simd/mixture_sums.h"

namespace ppfkit::PPFKIT_ISA {

// Returns word `counter` of the SplitMix64 sequence (Steele, Lea and Flood, 2014). A sample's words
// depend only on its output index, so threads need no synchronisation.
PPFKIT_INLINE uint64_t generate_random_word(uint64_t seed, uint64_t counter) {
  uint64_t word = seed + counter * 0x9e3779b97f4a7c15;
  word = (word ^ (word >> 30)) * 0xbf58476d1ce4e5b9;
  word = (word ^ (word >> 27)) * 0x94d049bb133111eb;
  return word ^ (word >> 31);
}

template <class T, bool ComponentLanes>
class MixtureSampler {
 public:
  using V = Vec<T>;
  using Mixture = Components<T, ComponentLanes>;

  MixtureSampler(const MixtureCall<T>& call, const Normal<T>& normal)
      : call_(call), normal_(normal) {}

  // Writes each row's cumulative weights to temporary[0], conditional on the sample exceeding its
  // lower bound.
  void compute_cumulative_weights(const Mixture& mixture) const {
    const V* masses = mixture.weight;
    if (call_.inputs[0]) {
      const V bound = mixture.load_points(call_.inputs[0] + mixture.first_row, mixture.row_count);
      TailTerms<T, ComponentLanes> tail = {mixture, normal_, bound, splat(T(1))};
      sum_terms<true>(tail);
      masses = mixture.temporary[0];
    }
    if constexpr (ComponentLanes) {
      double total = 0;
      for (Index k = 0; k < call_.component_count; ++k) {
        total += get_entry(masses, k, 0);
        reinterpret_cast<T*>(mixture.temporary[0])[k] = total;
      }
    } else {
      V total = {};
      for (Index k = 0; k < mixture.size; ++k) mixture.temporary[0][k] = total += masses[k];
    }
  }

  // Queues one sample for each of the first `row_count` rows, for output from `first_index` on.
  PPFKIT_INLINE void enqueue(const Mixture& mixture, Index first_index, int row_count) {
    if (count_ + row_count > kQueueSize) flush();
    for (int row = 0; row < row_count; ++row) {
      const T total = get_entry(mixture.temporary[0], call_.component_count - 1, row);
      const T threshold =
          total *
          (int64_t(generate_random_word(call_.seed, 2 * (first_index + row)) >> kDiscardedBits) *
           kUniformScale);
      Index k = 0;
      for (Index length = call_.component_count; length > 1; length -= length / 2) {
        k += get_entry(mixture.temporary[0], k + length / 2 - 1, row) <= threshold ? length / 2 : 0;
      }
      const int i = count_ + row;
      output_indices_[i] = first_index + row;
      loc_[i] = get_entry(mixture.loc, k, row) + 0 * total;  // propagates NaN weights
      inverse_scale_[i] = get_entry(mixture.inverse_scale, k, row);
      if (call_.inputs[0]) bound_[i] = call_.inputs[0][mixture.first_row + row];
    }
    count_ += row_count;
  }

  void flush() {
    // Uniform on (-1/2, 1/2). Values near zero, where floats are densest, map to both tails.
    T uniforms[kQueueSize] = {};
    for (int i = 0; i < count_; ++i) {
      uniforms[i] =
          T(int64_t(generate_random_word(call_.seed, 2 * output_indices_[i] + 1) | 1)) * T(0x1p-64);
    }
    const int vector_count = (count_ + kLaneCount<T> - 1) / kLaneCount<T>;
    V log_tail[kVectorBatchSize], u[kVectorBatchSize];
    Mask<T> is_upper_tail[kVectorBatchSize];
    for (int v = 0, i = 0; v < vector_count; ++v, i += kLaneCount<T>) {
      log_tail[v] = log<T>(abs(load(uniforms + i)));
      is_upper_tail[v] = load(uniforms + i) > 0;
    }
    if (call_.inputs[0]) {
      V bound_cumulative_hazard[kVectorBatchSize], bound_hazard[kVectorBatchSize];
      for (int v = 0, i = 0; v < vector_count; ++v, i += kLaneCount<T>) {
        u[v] = (load(bound_ + i) - load(loc_ + i)) * load(inverse_scale_ + i);
      }
      normal_.compute_hazard(u, bound_cumulative_hazard, bound_hazard, vector_count);
      for (int v = 0, i = 0; v < vector_count; ++v, i += kLaneCount<T>) {
        const V cumulative_hazard = bound_cumulative_hazard[v] -
                                    (is_upper_tail[v] ? log_tail[v] : log1p<T>(load(uniforms + i)));
        log_tail[v] = normal_.compute_log_smaller_tail(cumulative_hazard);
        is_upper_tail[v] = cumulative_hazard > T(kLog2);
      }
    }
    normal_.invert_log_tail(log_tail, u, vector_count);
    for (int v = 0, i = 0; v < vector_count; ++v, i += kLaneCount<T>) {
      store(loc_ + i,
            load(loc_ + i) + (is_upper_tail[v] ? u[v] : -u[v]) / load(inverse_scale_ + i));
    }
    for (int i = 0; i < count_; ++i) call_.output[output_indices_[i]] = loc_[i];
    count_ = 0;
  }

 private:
  static constexpr int kQueueSize = kVectorBatchSize * kLaneCount<T>;
  static constexpr int kDiscardedBits = 63 - FloatTraits<T>::kMantissaBits;
  static constexpr T kUniformScale = T(1) / (1LL << (64 - kDiscardedBits));

  static PPFKIT_INLINE T get_entry(const V* array, Index component, int row) {
    return reinterpret_cast<const T*>(array)[component * Mixture::kRowsPerGroup + row];
  }

  const MixtureCall<T>& call_;
  const Normal<T>& normal_;
  int count_ = 0;
  Index output_indices_[kQueueSize];
  T loc_[kQueueSize] = {}, inverse_scale_[kQueueSize] = {}, bound_[kQueueSize] = {};
};

}  // namespace ppfkit::PPFKIT_ISA
