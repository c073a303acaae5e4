// The vector field h(z, t), its exact derivative dh/dz, and the VJP of both.
//
// Each lane holds one hidden unit, so that the cost is proportional to the number of points, down
// to a single point. Each point has two adjacent rows: its values and their tangents.
#pragma once

#include "common/simd/activation.h"
#include "flow/kernels.h"
#include "flow/simd/matrix.h"

namespace ppfkit::PPFKIT_ISA {

template <class T, class Activation>
class Mlp {
 public:
  Mlp(const FieldView<T>& field, const FieldInput<T>& input, T* scratch)
      : field_(field), input_(input), scratch_(scratch), stride_(field.stride) {
    for (int p = 0; p < input.count; ++p) {
      input_rows_[p][0][0] = input.z[p];
      input_rows_[p][1][0] = 1;
      input_rows_[p][0][1] = input_rows_[p][1][1] = 0;
    }
  }

  void evaluate(T (*rates)[kStateSize]) {
    // Only one layer is live at a time, so alternating two buffers keeps the work in the L1 cache.
    for (int l = 0; l < field_.depth; ++l) {
      forward_layer<false>(l, get_rows((l + 1) % 2), get_rows(l % 2));
    }
    const T* last_rows = get_rows((field_.depth - 1) % 2);
    const int width = field_.layers[field_.depth - 1].stride;
    const T* output = field_.packed + field_.output_start;
    for (int p = 0; p < input_.count; ++p) {
      const Vec<T> sums = project(output, last_rows + 2 * p * stride_, width);
      rates[p][kZ] = sums[0] + (output[2 * width] * input_.t[p] + output[2 * width + 1]);
      rates[p][kLogdet] = sums[1];
      const Vec<T> aux = project(output + width, last_rows + 2 * p * stride_, width);
      rates[p][kAux] = aux[0];
      rates[p][kAuxSlope] = aux[1];
    }
  }

  void compute_vjp(FieldCotangent<T>& cotangent) {
    for (int l = 0; l < field_.depth; ++l) {
      forward_layer<true>(l, l ? get_rows(l - 1) : nullptr, get_rows(l));
    }
    T* current = get_rows(field_.depth);
    T* next = current + 2 * kTileSize * stride_;
    backpropagate_output(cotangent, current);
    for (int l = field_.depth - 1;; --l) {
      const Layer& layer = field_.layers[l];
      backpropagate_activation(l, current);
      if (cotangent.packed) accumulate_layer_gradient(l, current, cotangent.packed + layer.start);
      if (l == 0) break;
      const int previous_stride = field_.layers[l - 1].stride;
      matmul<T>({current, stride_, 1, field_.transposed + layer.start, previous_stride, next,
                 stride_, 2 * input_.count, layer.output_count, previous_stride, false});
      T* const consumed = current;
      current = next;
      next = consumed;
    }
    backpropagate_input(cotangent, current);
  }

 private:
  static constexpr int kLanes = kLaneCount<T>;

  T* get_rows(int layer) const { return scratch_ + layer * kScratchRowsPerLayer * stride_; }
  T* get_slopes(T* layer_rows) const { return layer_rows + 2 * kTileSize * stride_; }

  // Returns, in lanes 0 and 1, the dot products of `weights` with a point's values and tangents.
  PPFKIT_INLINE Vec<T> project(const T* weights, const T* point, int width) const {
    Vec<T> value = {}, tangent = {};
    for (int j = 0; j < width; j += kLanes) {
      value += load(weights + j) * load(point + j);
      tangent += load(weights + j) * load(point + stride_ + j);
    }
    return reduce_sum_pair<T>(value, tangent);
  }

  // a = act(W a_previous + t w_t + b), a' = act'(...) W a'_previous
  template <bool KeepSlopes>
  void forward_layer(int l, const T* previous, T* out) {
    const Layer layer = field_.layers[l];
    const T* weights = field_.packed + layer.start;
    const T* matrix = weights + kFirstInputRow * layer.stride;
    const Index stride = stride_;
    const int count = input_.count;
    if (l > 0) {
      matmul<T>({previous, stride, 1, matrix, layer.stride, out, stride, 2 * count,
                 layer.input_count, layer.stride, false});
    }
    T* const slope = get_slopes(out);
    const bool has_bias = l == 0 && input_.bias[0];
    for (int j = 0; j < layer.stride; j += kLanes) {
      const Vec<T> time_weight = load(weights + kTimeRow * layer.stride + j);
      const Vec<T> bias = load(weights + kBiasRow * layer.stride + j);
      const auto activate = [&](int p, Vec<T> preactivation, Vec<T> tangent) {
        const ActivationOutput<T> a =
            Activation::apply(preactivation + (input_.t[p] * time_weight + bias));
        store(out + 2 * p * stride + j, a.value);
        store(out + (2 * p + 1) * stride + j, a.slope * tangent);
        if constexpr (KeepSlopes) store(slope + p * stride + j, a.slope);
      };
      if (l > 0) {
        for (int p = 0; p < count; ++p) {
          activate(p, load(out + 2 * p * stride + j), load(out + (2 * p + 1) * stride + j));
        }
      } else {
        const Vec<T> weight = load(matrix + j);
        for (int p = 0; p < count; ++p) {
          const Vec<T> context_bias =
              has_bias ? load_partial(input_.bias[p] + j, layer.output_count - j) : Vec<T>{};
          activate(p, input_.z[p] * weight + context_bias, weight);
        }
      }
    }
  }

  void backpropagate_output(const FieldCotangent<T>& cotangent, T* out) const {
    const int width = field_.layers[field_.depth - 1].stride;
    const T* last_rows = get_rows(field_.depth - 1);
    T* gradient = cotangent.packed ? cotangent.packed + field_.output_start : nullptr;
    for (int j = 0; j < width; j += kLanes) {
      const Vec<T> weight = load(field_.packed + field_.output_start + j);
      Vec<T> sum = {};
      for (int p = 0; p < input_.count; ++p) {
        const Index offset = 2 * p * stride_ + j;
        store(out + offset, cotangent.velocity[p] * weight);
        store(out + offset + stride_, cotangent.slope[p] * weight);
        sum += cotangent.velocity[p] * load(last_rows + offset) +
               cotangent.slope[p] * load(last_rows + offset + stride_);
      }
      if (gradient) store(gradient + j, load(gradient + j) + sum);
    }
    if (!gradient) return;
    T grad_time_weight = 0, grad_bias = 0;
    for (int p = 0; p < input_.count; ++p) {
      grad_time_weight += cotangent.velocity[p] * input_.t[p];
      grad_bias += cotangent.velocity[p];
    }
    gradient[2 * width] += grad_time_weight;
    gradient[2 * width + 1] += grad_bias;
  }

  // Converts the cotangents of (a, a') to those of the pre-activations, in place.
  void backpropagate_activation(int l, T* cotangents) const {
    const T* activations = get_rows(l);
    const T* slope = get_slopes(get_rows(l));
    const Index stride = stride_;
    const int width = field_.layers[l].stride, count = input_.count;
    for (int p = 0; p < count; ++p) {
      for (int j = 0; j < width; j += kLanes) {
        const Index offset = 2 * p * stride + j;
        const ActivationOutput<T> a = {load(activations + offset), load(slope + p * stride + j)};
        const Vec<T> grad_tangent = load(cotangents + offset + stride);
        const Vec<T> curvature =
            Activation::compute_curvature_ratio(a) * load(activations + offset + stride);
        store(cotangents + offset, load(cotangents + offset) * a.slope + grad_tangent * curvature);
        store(cotangents + offset + stride, grad_tangent * a.slope);
      }
    }
  }

  void accumulate_layer_gradient(int l, const T* cotangents, T* gradient) const {
    const Layer& layer = field_.layers[l];
    T time_and_one[kTileSize][2];
    for (int p = 0; p < input_.count; ++p) {
      time_and_one[p][kTimeRow] = input_.t[p];
      time_and_one[p][kBiasRow] = 1;
    }
    matmul<T>({&time_and_one[0][0], 1, 2, cotangents, 2 * stride_, gradient, layer.stride, 2,
               input_.count, layer.stride, true});
    matmul<T>({l ? get_rows(l - 1) : &input_rows_[0][0][0], 1, l ? stride_ : 2, cotangents, stride_,
               gradient + kFirstInputRow * layer.stride, layer.stride,
               layer.input_count + layer.input_count % 2, 2 * input_.count, layer.stride, true});
  }

  void backpropagate_input(FieldCotangent<T>& cotangent, const T* cotangents) const {
    const Layer& first_layer = field_.layers[0];
    const T* weights = field_.packed + first_layer.start + kFirstInputRow * first_layer.stride;
    for (int p = 0; p < input_.count; ++p) {
      const T* row = cotangents + 2 * p * stride_;
      cotangent.z[p] = project(weights, row, first_layer.stride)[0];
      T* grad_bias = cotangent.bias[p];
      for (int j = 0; grad_bias && j < first_layer.output_count; j += kLanes) {
        const int remaining = first_layer.output_count - j;
        store_partial(grad_bias + j, load_partial(grad_bias + j, remaining) + load(row + j),
                      remaining);
      }
    }
  }

  const FieldView<T>& field_;
  const FieldInput<T>& input_;
  T* const scratch_;
  const Index stride_;
  T input_rows_[kTileSize][2][2];  // z and its tangent, padded to an even width
};

template <class T>
void evaluate(const FieldView<T>& field, const FieldInput<T>& input, T* scratch,
              T (*rates)[kStateSize]) {
  if (field.softplus) return Mlp<T, Softplus<T>>(field, input, scratch).evaluate(rates);
  Mlp<T, Tanh<T>>(field, input, scratch).evaluate(rates);
}

template <class T>
void compute_vjp(const FieldView<T>& field, const FieldInput<T>& input, T* scratch,
                 FieldCotangent<T>& cotangent) {
  if (field.softplus) return Mlp<T, Softplus<T>>(field, input, scratch).compute_vjp(cotangent);
  Mlp<T, Tanh<T>>(field, input, scratch).compute_vjp(cotangent);
}

}  // namespace ppfkit::PPFKIT_ISA
