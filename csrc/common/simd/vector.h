// SIMD vectors of the native width, built on the GCC and Clang vector extensions.
#pragma once

#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "common/types.h"

namespace ppfkit::PPFKIT_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisterCount = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisterCount = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisterCount = 32;
#else
constexpr int kVectorBytes = 16, kRegisterCount = 16;
#endif

#define PPFKIT_INLINE inline __attribute__((always_inline))

template <class T>
struct VectorOf {
  typedef T type __attribute__((vector_size(kVectorBytes)));
};
template <class T>
using Vec = typename VectorOf<T>::type;
template <class T>
using Mask = decltype(Vec<T>{} < Vec<T>{});
template <class T>
constexpr int kLaneCount = kVectorBytes / sizeof(T);

template <class T>
PPFKIT_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

template <class T>
PPFKIT_INLINE Vec<T> load(const T* from) {
  Vec<T> v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class T>
PPFKIT_INLINE void store(T* to, Vec<T> v) {
  __builtin_memcpy(to, &v, sizeof v);
}

// GCC compiles a comparison with a constant to a mask and a blend, which has three times the
// latency of the min and max instructions.
#if defined(__AVX512F__)
#define PPFKIT_MIN_MAX(op, type, bound, x) _mm512_maskz_##op##_##type(-1, bound, x)
#elif defined(__AVX2__)
#define PPFKIT_MIN_MAX(op, type, bound, x) _mm256_##op##_##type(bound, x)
#elif defined(__x86_64__)
#define PPFKIT_MIN_MAX(op, type, bound, x) _mm_##op##_##type(bound, x)
#endif

// clamp_max and clamp_min both propagate NaN.
template <class T>
PPFKIT_INLINE Vec<T> clamp_max(Vec<T> x, T bound) {
#if defined(PPFKIT_MIN_MAX)
  if constexpr (sizeof(T) == 4) return PPFKIT_MIN_MAX(min, ps, splat(bound), x);
  if constexpr (sizeof(T) == 8) return PPFKIT_MIN_MAX(min, pd, splat(bound), x);
#endif
  return splat(bound) < x ? splat(bound) : x;
}

template <class T>
PPFKIT_INLINE Vec<T> clamp_min(Vec<T> x, T bound) {
#if defined(PPFKIT_MIN_MAX)
  if constexpr (sizeof(T) == 4) return PPFKIT_MIN_MAX(max, ps, splat(bound), x);
  if constexpr (sizeof(T) == 8) return PPFKIT_MIN_MAX(max, pd, splat(bound), x);
#endif
  return splat(bound) > x ? splat(bound) : x;
}

// Loads and stores for the caller's arrays, which are not padded. `remaining` (at least 1) is the
// number of values from the address to the end of the array.
template <class T>
PPFKIT_INLINE Vec<T> load_partial(const T* from, int remaining) {
  if (remaining >= kLaneCount<T>) return load(from);
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps((1u << remaining) - 1, from);
  if constexpr (sizeof(T) == 8) return _mm512_maskz_loadu_pd((1u << remaining) - 1, from);
#endif
  T lanes[kLaneCount<T>] = {};
  for (int i = 0; i < remaining; ++i) lanes[i] = from[i];
  return load(lanes);
}

template <class T>
PPFKIT_INLINE void store_partial(T* to, Vec<T> v, int remaining) {
  if (remaining >= kLaneCount<T>) return store(to, v);
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm512_mask_storeu_ps(to, (1u << remaining) - 1, v);
  if constexpr (sizeof(T) == 8) return _mm512_mask_storeu_pd(to, (1u << remaining) - 1, v);
#endif
  T lanes[kLaneCount<T>];
  store(lanes, v);
  for (int i = 0; i < remaining; ++i) to[i] = lanes[i];
}

// Within each group of `Span` lanes, interleaves the lower (Half = 0) or upper (Half = 1) halves of
// a and b, taking `Unit` lanes from each alternately.
template <class T, int Half, int Span, int Unit, int... I>
PPFKIT_INLINE Vec<T> interleave(Vec<T> a, Vec<T> b, std::integer_sequence<int, I...>) {
  constexpr auto get_source_lane = [](int lane) {
    const int unit_index = lane % Span / Unit, start = lane / Span * Span + Half * Span / 2;
    return unit_index % 2 * kLaneCount<T> + start + unit_index / 2 * Unit + lane % Unit;
  };
#if defined(__clang__)
  return __builtin_shufflevector(a, b, get_source_lane(I)...);
#else
  constexpr Mask<T> source_lanes = {get_source_lane(I)...};
  return __builtin_shuffle(a, b, source_lanes);
#endif
}

template <class T, int Half, int Span = kLaneCount<T>, int Unit = 1>
PPFKIT_INLINE Vec<T> interleave(Vec<T> a, Vec<T> b) {
  return interleave<T, Half, Span, Unit>(a, b, std::make_integer_sequence<int, kLaneCount<T>>{});
}

// Lanes 0 and 1 of the result are the sums of a and of b.
template <class T>
PPFKIT_INLINE Vec<T> reduce_sum_pair(Vec<T> a, Vec<T> b) {
  const Vec<T> pairs = interleave<T, 0>(a, b) + interleave<T, 1>(a, b);
  typedef T Vec128 __attribute__((vector_size(16)));
  Vec128 chunks[kVectorBytes / 16];
  __builtin_memcpy(chunks, &pairs, sizeof pairs);
  for (int i = 1; i < kVectorBytes / 16; ++i) chunks[0] += chunks[i];
  if constexpr (sizeof(T) == 4)
    return Vec<T>{chunks[0][0] + chunks[0][2], chunks[0][1] + chunks[0][3]};
  return Vec<T>{chunks[0][0], chunks[0][1]};
}

// One round of the transpose of `Rows` rows.
template <class T, int Rows, int Unit>
PPFKIT_INLINE void interleave_rows(Vec<T>* rows) {
  Vec<T> interleaved[Rows];
#pragma GCC unroll 8
  for (int i = 0; i < Rows / 2; ++i) {
    const int target = i / Unit * 2 * Unit + i % Unit;
    interleaved[target] = interleave<T, 0, Rows, Unit>(rows[i], rows[i + Rows / 2]);
    interleaved[target + Unit] = interleave<T, 1, Rows, Unit>(rows[i], rows[i + Rows / 2]);
  }
#pragma GCC unroll 16
  for (int i = 0; i < Rows; ++i) rows[i] = interleaved[i];
}

// Transposes a square matrix of one vector per row, in place. AVX2 is slow to move lanes between a
// vector's halves, so with AVX2 each quadrant is transposed first, and the quadrants are then
// exchanged in one step.
template <class T>
PPFKIT_INLINE void transpose_square(Vec<T>* rows) {
  constexpr int n = kLaneCount<T>, block_size = kVectorBytes == 32 ? n / 2 : n;
#pragma GCC unroll 2
  for (int first = 0; first < n; first += block_size) {
#pragma GCC unroll 4
    for (int round = 1; round < block_size; round *= 2) {
      interleave_rows<T, block_size, 1>(rows + first);
    }
  }
  if constexpr (block_size < n) interleave_rows<T, n, block_size>(rows);
}

}  // namespace ppfkit::PPFKIT_ISA
