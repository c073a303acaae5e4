// The interface of the flow's vectorised kernels. It has plain structs only (see kernel_set.h).
#pragma once

#include "common/types.h"

namespace ppfkit {

constexpr int kNodeCount = 16;  // nodes of a panel, and terms of its Chebyshev series

// A hidden layer's parameters are rows of `stride` values in the packed array.
enum LayerRow { kTimeRow, kBiasRow, kFirstInputRow };

struct Layer {
  int input_count, output_count;
  int stride;   // output_count, rounded up to whole vectors
  Index start;  // offset in the packed array
};

template <class T>
struct FieldView {
  const Layer* layers;  // the hidden layers
  int depth;
  int stride;  // the largest layer stride
  // The offset of the output weights and the auxiliary projection, each padded to the last layer's
  // stride. The output's time weight and bias follow them.
  Index output_start;
  const T* packed;
  const T* transposed;  // [output][input] weights at the same offsets; only for compute_vjp
  bool softplus;
};

// The quantities integrated along a path. The rate of the auxiliary state is a fixed projection of
// the last hidden layer, and serves only for error control.
enum StateIndex { kZ, kLogdet, kAux, kAuxSlope, kStateSize };

template <class T>
struct FieldInput {
  int count;
  T z[kTileSize], t[kTileSize];
  const T* bias[kTileSize];  // added to the first layer; null without context
};

template <class T>
struct FieldCotangent {
  T velocity[kTileSize], slope[kTileSize];  // inputs: the cotangents of h and of dh/dz
  T z[kTileSize];                           // output
  T* bias[kTileSize];                       // accumulated output; null without context
  T* packed;  // accumulated output; null if the weights need no gradient
};

// Scratch space, in rows of FieldView::stride values.
constexpr int kScratchRowsPerLayer = 3 * kTileSize;
constexpr int kScratchRowsExtra = 4 * kTileSize;

template <class T>
struct FlowKernels {
  int lane_count;
  void (*transpose)(const T* from, Index from_stride, int row_count, int column_count, T* to,
                    Index to_stride);
  bool (*are_all_finite)(const T* values, Index count);
  void (*evaluate)(const FieldView<T>&, const FieldInput<T>&, T* scratch, T (*rates)[kStateSize]);
  void (*compute_vjp)(const FieldView<T>&, const FieldInput<T>&, T* scratch, FieldCotangent<T>&);
  // `series` and `moments` hold two rows of kNodeCount values for each panel, which correspond to
  // `first` and `second`. `panel_indices` and `u` are padded to a multiple of kTileSize.
  void (*evaluate_series)(const T* series, const int32_t* panel_indices, const T* u, int count,
                          T* first, T* second);
  void (*accumulate_moments)(T* moments, const int32_t* panel_indices, const T* u, int count,
                             const T* first, const T* second);
};

}  // namespace ppfkit
