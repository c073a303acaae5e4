// Chebyshev series for points that may each lie in a different panel. Each lane holds one point,
// and an in-register transpose replaces gathers and scatters.
#pragma once

#include "common/simd/vector.h"
#include "flow/kernels.h"

namespace ppfkit::PPFKIT_ISA {

// Clenshaw's recurrence, from the highest term down.
template <class T>
PPFKIT_INLINE Vec<T> evaluate_clenshaw(const T* series, const int32_t* panel_indices, Vec<T> u) {
  constexpr int n = kLaneCount<T>;
  const Vec<T> two_u = u + u;
  Vec<T> b1 = {}, b2 = {};
#pragma GCC unroll 8
  for (int first = kNodeCount - n; first >= 0; first -= n) {
    Vec<T> terms[n];
#pragma GCC unroll 16
    for (int p = 0; p < n; ++p)
      terms[p] = load(series + Index{panel_indices[p]} * 2 * kNodeCount + first);
    transpose_square<T>(terms);
#pragma GCC unroll 16
    for (int k = n - 1; k >= 0; --k) {
      const Vec<T> b0 = (first + k ? two_u : u) * b1 + (terms[k] - b2);
      b2 = b1;
      b1 = b0;
    }
  }
  return b1;
}

template <class T>
void evaluate_series(const T* series, const int32_t* panel_indices, const T* u, int count, T* first,
                     T* second) {
  for (int i = 0; i < count; i += kLaneCount<T>) {
    store_partial(first + i, evaluate_clenshaw(series, panel_indices + i, load(u + i)), count - i);
    store_partial(second + i,
                  evaluate_clenshaw(series + kNodeCount, panel_indices + i, load(u + i)),
                  count - i);
  }
}

// The transpose of evaluate_series: moments[panel][k] += cotangent * T_k(u).
template <class T>
void accumulate_moments(T* moments, const int32_t* panel_indices, const T* u, int count,
                        const T* first, const T* second) {
  constexpr int n = kLaneCount<T>;
  for (int i = 0; i < count; i += n) {
    Vec<T> basis[kNodeCount] = {splat(T(1)), load(u + i)};
#pragma GCC unroll 16
    for (int k = 2; k < kNodeCount; ++k) basis[k] = 2 * basis[1] * basis[k - 1] - basis[k - 2];
    for (int k = 0; k < kNodeCount; k += n) transpose_square<T>(basis + k);
#pragma GCC unroll 16
    for (int p = 0; p < n; ++p) {
      if (i + p == count) break;
      T* row = moments + Index{panel_indices[i + p]} * 2 * kNodeCount;
      for (int k = 0; k < kNodeCount; k += n) {
        store(row + k, load(row + k) + first[i + p] * basis[k + p]);
        store(row + kNodeCount + k, load(row + kNodeCount + k) + second[i + p] * basis[k + p]);
      }
    }
  }
}

}  // namespace ppfkit::PPFKIT_ISA
