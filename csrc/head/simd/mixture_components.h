// Loads the components of a group of mixture rows into vectors, and stores their gradients.
//
// With few components, each lane holds a row and each component has its own vector. With
// `ComponentLanes` there is one row, each lane holds a component, and a point's values are
// broadcast to all lanes.
#pragma once

#include "head/simd/normal.h"

namespace ppfkit::PPFKIT_ISA {

template <class T, bool ComponentLanes>
class Components {
 public:
  using V = Vec<T>;
  static constexpr int kLanes = kLaneCount<T>, kRowsPerGroup = ComponentLanes ? 1 : kLanes;

  static Index count_vectors(Index component_count) {
    return ComponentLanes ? (component_count + kLanes - 1) / kLanes : component_count;
  }

  // Arrays of `size` vectors, contiguous in this order. The first three hold the raw parameters
  // while a row is loaded, and the three `grad_` arrays hold its gradient while it is stored.
  V *loc, *log_scale, *log_weight, *weight, *inverse_scale, *clamp_slope;
  V *grad_loc, *grad_log_scale, *grad_log_weight;
  V* temporary[3];
  Index size, first_row;
  int row_count;

  void load_rows(const MixtureCall<T>& call, Index begin_row, Index end_row, T* scratch) {
    call_ = &call;
    size = count_vectors(call.component_count);
    first_row = begin_row;
    row_count = end_row - first_row < kRowsPerGroup ? end_row - first_row : kRowsPerGroup;
    V* next = reinterpret_cast<V*>(scratch);
    V** const arrays[kScratchArrayCount] = {
        &loc,      &log_scale,      &log_weight,      &weight,       &inverse_scale, &clamp_slope,
        &grad_loc, &grad_log_scale, &grad_log_weight, &temporary[0], &temporary[1],  &temporary[2]};
    for (V** array : arrays) {
      *array = next;
      next += size;
    }
    read_parameters();
    clamp_log_scales();
    normalize_weights();
    for (Index k = 0; call.grad_output && k < 3 * size; ++k) grad_loc[k] = V{};
  }

  // reduce_sum and reduce_max complete a reduction over the components.
  static PPFKIT_INLINE V reduce_sum(V v) {
    if constexpr (ComponentLanes) return splat(reduce_sum_pair<T>(v, v)[0]);
    return v;
  }
  static PPFKIT_INLINE V reduce_max(V v) {
    if constexpr (!ComponentLanes) return v;
    T result = v[0];
    for (int i = 1; i < kLanes; ++i) result = result < v[i] ? v[i] : result;
    return splat(result);
  }

  static PPFKIT_INLINE V load_points(const T* from, int count) {
    return ComponentLanes ? splat(*from) : load_partial(from, count);
  }

  // Returns (z - loc) / scale for component k. The clamp keeps its square finite.
  PPFKIT_INLINE V standardize(V z, Index k) const {
    constexpr T kMaxDistance = sizeof(T) == 4 ? 1e18 : 1e150;
    return clamp_min(clamp_max((z - loc[k]) * inverse_scale[k], kMaxDistance), -kMaxDistance);
  }

  // Backpropagates the `grad_` arrays through the softmax and the soft clamp, and stores the rows'
  // gradient.
  void store_gradient() {
    V total = {};
    for (Index k = 0; k < size; ++k) total += grad_log_weight[k];
    total = reduce_sum(total);
    for (Index k = 0; k < size; ++k) {
      // A row that no output depends on has zero gradient, even if it holds NaN.
      grad_log_scale[k] = grad_log_scale[k] == 0 ? V{} : grad_log_scale[k] * clamp_slope[k];
      grad_log_weight[k] -= total == 0 ? V{} : total * weight[k];
    }
    write_gradient();
  }

 private:
  Index get_row_width() const {
    return call_->component_count > 1 ? 3 * call_->component_count : 2;
  }
  static int count_lanes(Index remaining) { return remaining < kLanes ? remaining : kLanes; }

  static PPFKIT_INLINE void store_transposed(V* block, V* to, int count) {
    transpose_square<T>(block);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      if (i < count) to[i] = block[i];
    }
  }

  void read_parameters() {
    const Index count = call_->component_count, stride = get_row_width();
    const T* from = call_->parameters + first_row * stride;
    if constexpr (ComponentLanes) {
      for (int section = 0; section < 3; ++section) {
        for (Index k = 0; k < size; ++k) {
          loc[section * size + k] =
              load_partial(from + section * count + k * kLanes, count_lanes(count - k * kLanes));
        }
      }
      for (Index i = count; i < size * kLanes; ++i) {
        log_weight[size - 1][i % kLanes] = -kInfinity<T>;
      }
    } else {
      // A load may extend into the next row, but not past the end of the array.
      const Index remaining = (call_->row_count - first_row) * stride;
      for (Index column = 0; column < stride; column += kLanes) {
        V block[kLanes];
        if (remaining >= kLanes * stride + kLanes) {
#pragma GCC unroll 16
          for (int row = 0; row < kLanes; ++row) block[row] = load(from + row * stride + column);
          store_transposed(block, loc + column, count_lanes(stride - column));
        } else {
          for (int row = 0; row < kLanes; ++row) {
            const Index offset = (row < row_count ? row : 0) * stride + column;
            block[row] = load_partial(from + offset, count_lanes(remaining - offset));
          }
          store_transposed(block, loc + column, count_lanes(stride - column));
        }
      }
      if (count == 1) log_weight[0] = V{};
    }
  }

  void write_gradient() const {
    const Index count = call_->component_count, stride = get_row_width();
    T* to = call_->grad_parameters + first_row * stride;
    if constexpr (ComponentLanes) {
      for (int section = 0; section < 3; ++section) {
        for (Index k = 0; k < size; ++k) {
          store_partial(to + section * count + k * kLanes, grad_loc[section * size + k],
                        count_lanes(count - k * kLanes));
        }
      }
    } else {
      // A store may extend into the next row, whose first columns are written later.
      for (Index column = (stride - 1) / kLanes * kLanes; column >= 0; column -= kLanes) {
        V block[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i)
          block[i] = column + i < stride ? grad_loc[column + i] : V{};
        transpose_square<T>(block);
#pragma GCC unroll 16
        for (int row = 0; row < kLanes; ++row) {
          const Index remaining = (row_count - row) * stride - column;
          if (remaining > 0) {
            store_partial(to + row * stride + column, block[row], count_lanes(remaining));
          }
        }
      }
    }
  }

  void clamp_log_scales() {
    // Separate short loops let the processor overlap more iterations.
    const T bound = call_->max_log_scale, inverse = bound ? 1 / bound : 0;
    for (Index k = 0; !bound && k < size; ++k) clamp_slope[k] = splat(T(1));
    for (Index k = 0; bound && k < size; ++k) {
      const ActivationOutput<T> clamped = Tanh<T>::apply(clamp_min(log_scale[k], T(0)) * inverse);
      log_scale[k] = clamp_max(log_scale[k], T(0)) + bound * clamped.value;
      clamp_slope[k] = clamped.slope;
    }
    for (Index k = 0; k < size; ++k) inverse_scale[k] = exp<T>(-log_scale[k]);
  }

  void normalize_weights() {
    V max_logit = log_weight[0], total = {};
    for (Index k = 1; k < size; ++k) max_logit = maximum(max_logit, log_weight[k]);
    max_logit = reduce_max(max_logit);
    for (Index k = 0; k < size; ++k) total += weight[k] = exp<T>(log_weight[k] -= max_logit);
    total = reduce_sum(total);
    const V log_total = log<T>(total), inverse = 1 / total;
    for (Index k = 0; k < size; ++k) {
      log_weight[k] -= log_total;
      weight[k] *= inverse;
    }
  }

  const MixtureCall<T>* call_;
};

}  // namespace ppfkit::PPFKIT_ISA
