// The input points of one solve, with their context.
#pragma once

#include "common/types.h"

namespace ppfkit {

template <class T>
struct Points {
  const T* x;
  Index count;
  const T* bias;  // [row][unit]: the context's input to the first layer; null without context
  Index row_count;
  const int64_t* row_indices;  // if null, point i uses row i % row_count

  Index get_row(Index i) const { return row_indices ? row_indices[i] : i % row_count; }
  bool has_shared_rows() const { return bias && (row_indices || row_count < count); }
};

}  // namespace ppfkit
