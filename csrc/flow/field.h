// Packs the MLP's parameters from nn.Linear's layout into the kernels' layout, and unpacks their
// gradient.
#pragma once

#include "common/parallel.h"
#include "flow/kernels.h"

namespace ppfkit {

// The weight and bias of each layer, in order. A weight is [outputs][inputs, context, t], and only
// the first has context columns. The caller applies those columns, as a bias for each point.
template <class T>
using Parameters = std::vector<T*>;

template <class T>
class Field {
 public:
  Field(const FlowKernels<T>& kernels, const std::vector<int>& widths, int context_width,
        bool softplus)
      : kernels_(kernels), context_width_(context_width) {
    int input_count = 1, max_stride = 0;
    for (const int width : widths) {
      const int stride = round_up(width, kernels.lane_count);
      layers_.push_back({input_count, width, stride, size_});
      // Padding the input rows to whole vectors leaves space for the transposed copy at the same
      // offsets.
      size_ += (kFirstInputRow +
                round_up(input_count, input_count == 1 && !size_ ? 2 : kernels.lane_count)) *
               stride;
      max_stride = std::max(max_stride, stride);
      input_count = width;
    }
    view_ = {layers_.data(), int(widths.size()), max_stride, size_, nullptr, nullptr, softplus};
    size_ += 2 * layers_.back().stride + 2;
  }

  // Returns false if a parameter is NaN or infinite.
  bool pack_parameters(const Parameters<T>& parameters, const std::vector<double>& aux_projection) {
    packed_ = AlignedBuffer<T>(size_);
    T* packed = packed_.data();
    std::fill_n(packed, size_, T(0));
    for (int l = 0; l < view_.depth; ++l) {
      const Layer& layer = layers_[l];
      const T* weight = parameters[2 * l];
      T* to = packed + layer.start;
      kernels_.transpose(weight, count_columns(l), layer.output_count, layer.input_count,
                         to + kFirstInputRow * layer.stride, layer.stride);
      kernels_.transpose(weight + count_columns(l) - 1, count_columns(l), layer.output_count, 1,
                         to + kTimeRow * layer.stride, layer.stride);
      std::copy_n(parameters[2 * l + 1], layer.output_count, to + kBiasRow * layer.stride);
    }
    const Layer& last_layer = layers_.back();
    T* output = packed + view_.output_start;
    std::copy_n(parameters[2 * view_.depth], last_layer.output_count, output);
    output[2 * last_layer.stride] = parameters[2 * view_.depth][last_layer.output_count];
    output[2 * last_layer.stride + 1] = *parameters[2 * view_.depth + 1];
    std::copy_n(aux_projection.begin(), last_layer.output_count, output + last_layer.stride);
    view_.packed = packed;
    return kernels_.are_all_finite(packed, size_) &&
           kernels_.are_all_finite(parameters[0], layers_[0].output_count * count_columns(0));
  }

  void prepare_backward(const Parameters<T>& parameters) {
    transposed_ = AlignedBuffer<T>(size_);
    T* transposed = transposed_.data();
    std::fill_n(transposed, size_, T(0));
    for (int l = 1; l < view_.depth; ++l) {
      for (int j = 0; j < layers_[l].output_count; ++j) {
        std::copy_n(parameters[2 * l] + j * count_columns(l), layers_[l].input_count,
                    transposed + layers_[l].start + j * layers_[l - 1].stride);
      }
    }
    view_.transposed = transposed;
  }

  // Writes every entry of `gradients` except the context columns.
  void unpack_gradient(const double* packed, const Parameters<T>& gradients) const {
    for (int l = 0; l < view_.depth; ++l) {
      const Layer& layer = layers_[l];
      for (int j = 0; j < layer.output_count; ++j) {
        const double* from = packed + layer.start + j;
        T* row = gradients[2 * l] + j * count_columns(l);
        for (int k = 0; k < layer.input_count; ++k) {
          row[k] = from[(kFirstInputRow + k) * layer.stride];
        }
        row[count_columns(l) - 1] = from[kTimeRow * layer.stride];
        gradients[2 * l + 1][j] = from[kBiasRow * layer.stride];
      }
    }
    const Layer& last_layer = layers_.back();
    const double* output = packed + view_.output_start;
    std::copy_n(output, last_layer.output_count, gradients[2 * view_.depth]);
    gradients[2 * view_.depth][last_layer.output_count] = output[2 * last_layer.stride];
    *gradients[2 * view_.depth + 1] = output[2 * last_layer.stride + 1];
  }

  AlignedBuffer<T> allocate_scratch() const {
    return AlignedBuffer<T>((Index{view_.depth} * kScratchRowsPerLayer + kScratchRowsExtra) *
                            view_.stride);
  }

  const FlowKernels<T>& kernels() const { return kernels_; }
  const FieldView<T>& view() const { return view_; }
  Index size() const { return size_; }
  int first_layer_width() const { return layers_[0].output_count; }

 private:
  Index count_columns(int l) const { return layers_[l].input_count + (l ? 0 : context_width_) + 1; }

  const FlowKernels<T>& kernels_;
  const int context_width_;
  std::vector<Layer> layers_;
  Index size_ = 0;
  AlignedBuffer<T> packed_, transposed_;
  FieldView<T> view_;
};

}  // namespace ppfkit
