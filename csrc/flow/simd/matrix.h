// Products and transposes of matrices that fit in cache.
#pragma once

#include "common/simd/vector.h"

namespace ppfkit::PPFKIT_ISA {

// c = a b, or c += a b with `accumulate`. `row_count` is even, and `column_count` is a multiple of
// the vector width.
template <class T>
struct MatmulArgs {
  const T* a;
  Index a_row_stride, a_depth_stride;
  const T* b;
  Index b_stride;
  T* c;
  Index c_stride;
  int row_count, depth, column_count;
  bool accumulate;
};

template <class T, int RowCount, int VectorCount>
PPFKIT_INLINE void matmul_block(const MatmulArgs<T>& args, int row, int column) {
  const T* a = args.a + row * args.a_row_stride;
  const T* b = args.b + column;
  Vec<T> sums[RowCount][VectorCount] = {};
  int remaining = args.depth;
  do {
    Vec<T> b_row[VectorCount];
#pragma GCC unroll 4
    for (int v = 0; v < VectorCount; ++v) b_row[v] = load(b + v * kLaneCount<T>);
#pragma GCC unroll 8
    for (int r = 0; r < RowCount; ++r) {
      const Vec<T> factor = splat(a[r * args.a_row_stride]);
#pragma GCC unroll 4
      for (int v = 0; v < VectorCount; ++v) sums[r][v] += factor * b_row[v];
    }
    a += args.a_depth_stride;
    b += args.b_stride;
  } while (--remaining);
#pragma GCC unroll 8
  for (int r = 0; r < RowCount; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < VectorCount; ++v) {
      T* c = args.c + (row + r) * args.c_stride + column + v * kLaneCount<T>;
      store(c, args.accumulate ? load(c) + sums[r][v] : sums[r][v]);
    }
  }
}

// Two FMA units of latency 4 need at least 8 accumulators. 32 registers hold 16 (4 x 4 or 8 x 2)
// and 16 registers hold 12 (4 x 3), in addition to a row of b and one factor.
constexpr int kMaxBlockVectors = kRegisterCount == 32 ? 4 : kVectorBytes == 32 ? 3 : 2;

template <class T, int VectorCount = kMaxBlockVectors>
void matmul(const MatmulArgs<T> args, int column = 0) {
  constexpr int kBlockRows = 16 * VectorCount <= kRegisterCount ? 8 : 4;
  for (; column + VectorCount * kLaneCount<T> <= args.column_count;
       column += VectorCount * kLaneCount<T>) {
    int row = 0;
    for (; row + kBlockRows <= args.row_count; row += kBlockRows) {
      matmul_block<T, kBlockRows, VectorCount>(args, row, column);
    }
    for (; row < args.row_count; row += 2) matmul_block<T, 2, VectorCount>(args, row, column);
  }
  if constexpr (VectorCount > 1) {
    if (column < args.column_count) matmul<T, VectorCount - 1>(args, column);
  }
}

template <class T>
void transpose(const T* from, Index from_stride, int row_count, int column_count, T* to,
               Index to_stride) {
  constexpr int n = kLaneCount<T>;
  const int blocked_rows = row_count / n * n, blocked_columns = column_count / n * n;
  for (int row = 0; row < blocked_rows; row += n) {
    for (int column = 0; column < blocked_columns; column += n) {
      Vec<T> block[n];
#pragma GCC unroll 16
      for (int i = 0; i < n; ++i) block[i] = load(from + (row + i) * from_stride + column);
      transpose_square<T>(block);
#pragma GCC unroll 16
      for (int i = 0; i < n; ++i) store(to + (column + i) * to_stride + row, block[i]);
    }
  }
  for (int column = 0; column < column_count; ++column) {
    for (int row = column < blocked_columns ? blocked_rows : 0; row < row_count; ++row) {
      to[column * to_stride + row] = from[row * from_stride + column];
    }
  }
}

template <class T>
bool are_all_finite(const T* values, Index count) {
  Mask<T> is_nonfinite = {};
  for (Index i = 0; i < count; i += kLaneCount<T>) {
    is_nonfinite |=
        load_partial(values + i, count - i < kLaneCount<T> ? count - i : kLaneCount<T>) * 0 != 0;
  }
  const Vec<T> sums =
      reduce_sum_pair<T>((Vec<T>)is_nonfinite, Vec<T>{});  // a lane with all bits set is a NaN
  return sums[0] == 0;
}

}  // namespace ppfkit::PPFKIT_ISA
