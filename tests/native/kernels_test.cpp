// Tests the flow's vectorised kernels against scalar loops, for platforms without Python.
#include <cmath>
#include <complex>
#include <cstdio>
#include <random>

#include "dispatch.h"
#include "flow/field.h"

namespace ppfkit {
namespace {

std::mt19937 generator;
int check_count = 0, failure_count = 0;

double sample_uniform() { return std::uniform_real_distribution<>(-1, 1)(generator); }

template <class T>
void expect_near(double actual, double expected) {
  ++check_count;
  const double tolerance = sizeof(T) == 4 ? 1e-4 : 1e-7;
  failure_count += !(std::abs(actual - expected) <= tolerance * (1 + std::abs(expected)));
}

using Weights = std::vector<std::vector<double>>;

// Returns h + 2 dh/dz. It uses complex-step differentiation, which is independent of the kernels'
// tangent computation.
double evaluate_reference(const Weights& weights, bool softplus, double z, double t) {
  std::vector<std::complex<double>> values = {{z, 1e-30}};
  for (size_t l = 0; l < weights.size(); l += 2) {
    values.push_back(t);
    std::vector<std::complex<double>> next(weights[l + 1].begin(), weights[l + 1].end());
    for (size_t j = 0; j < next.size(); ++j) {
      for (size_t k = 0; k < values.size(); ++k) {
        next[j] += weights[l][j * values.size() + k] * values[k];
      }
      if (l + 2 < weights.size()) {
        next[j] = softplus ? std::log(1.0 + std::exp(next[j])) : std::tanh(next[j]);
      }
    }
    values = next;
  }
  return values[0].real() + 2e30 * values[0].imag();
}

template <class T>
void test_field(const FlowKernels<T>& kernels, int width, bool softplus) {
  Weights weights;
  std::vector<std::vector<T>> parameter_values, gradients;
  for (const int size : {width * 2, width, (width + 3) * (width + 1), width + 3, width + 4, 1}) {
    parameter_values.emplace_back(size);
    for (T& value : parameter_values.back()) value = sample_uniform() / 2;
    weights.emplace_back(parameter_values.back().begin(), parameter_values.back().end());
  }
  gradients = parameter_values;
  Parameters<T> parameters, grad_parameters;
  for (size_t i = 0; i < parameter_values.size(); ++i) {
    parameters.push_back(parameter_values[i].data());
    grad_parameters.push_back(gradients[i].data());
  }
  Field<T> field(kernels, {width, width + 3}, 0, softplus);
  failure_count += !field.pack_parameters(parameters, std::vector<double>(width + 3));
  field.prepare_backward(parameters);

  FieldInput<T> input = {width % kTileSize + 1, {}, {}, {}};
  std::vector<T> packed(field.size());
  FieldCotangent<T> cotangent = {{}, {}, {}, {}, packed.data()};
  for (int p = 0; p < input.count; ++p) {
    input.z[p] = 3 * sample_uniform(), input.t[p] = std::abs(sample_uniform());
    cotangent.velocity[p] = 1, cotangent.slope[p] = 2;
  }
  T rates[kTileSize][kStateSize];
  const AlignedBuffer<T> scratch = field.allocate_scratch();
  kernels.evaluate(field.view(), input, scratch.data(), rates);
  kernels.compute_vjp(field.view(), input, scratch.data(), cotangent);
  field.unpack_gradient(std::vector<double>(packed.begin(), packed.end()).data(), grad_parameters);

  const auto evaluate_point = [&](int p, double shift) {
    return evaluate_reference(weights, softplus, input.z[p] + shift, input.t[p]);
  };
  for (int p = 0; p < input.count; ++p) {
    expect_near<T>(rates[p][kZ] + 2 * rates[p][kLogdet], evaluate_point(p, 0));
    expect_near<T>(cotangent.z[p], (evaluate_point(p, 1e-5) - evaluate_point(p, -1e-5)) / 2e-5);
  }
  for (size_t l = 0; l < weights.size(); ++l) {
    for (const size_t i : {size_t{0}, weights[l].size() / 2, weights[l].size() - 1}) {
      double finite_difference = 0;
      for (const double step : {1e-5, -1e-5}) {
        weights[l][i] = parameter_values[l][i] + step;
        for (int p = 0; p < input.count; ++p)
          finite_difference += evaluate_point(p, 0) / (2 * step);
      }
      weights[l][i] = parameter_values[l][i];
      expect_near<T>(gradients[l][i], finite_difference);
    }
  }
}

template <class T>
void test_series(const FlowKernels<T>& kernels, int count) {
  std::vector<T> series(6 * kNodeCount), moments(6 * kNodeCount), u(round_up(count, kTileSize)),
      first(count), second(count);
  std::vector<int32_t> panel_indices(u.size());
  for (T& value : series) value = sample_uniform();
  for (int i = 0; i < count; ++i) u[i] = sample_uniform(), panel_indices[i] = i % 3;
  kernels.evaluate_series(series.data(), panel_indices.data(), u.data(), count, first.data(),
                          second.data());
  kernels.accumulate_moments(moments.data(), panel_indices.data(), u.data(), count, first.data(),
                             second.data());
  std::vector<double> expected(moments.size());
  for (int i = 0; i < count; ++i) {
    for (const int row : {0, 1}) {
      const double actual = (row ? second : first)[i];
      double sum = 0;
      for (int k = 0; k < kNodeCount; ++k) {
        const int index = (2 * panel_indices[i] + row) * kNodeCount + k;
        const double basis = std::cos(k * std::acos(double{u[i]}));
        sum += series[index] * basis;
        expected[index] += actual * basis;
      }
      expect_near<T>(actual, sum);
    }
  }
  for (size_t i = 0; i < moments.size(); ++i) expect_near<T>(moments[i], expected[i]);
}

template <class T>
void test_kernels(const FlowKernels<T>& kernels) {
  for (int size = 1; size <= 35; ++size) {
    for (const bool softplus : {false, true}) test_field(kernels, size, softplus);
    test_series(kernels, size);
  }
}

}  // namespace
}  // namespace ppfkit

int main() {
  for (const ppfkit::KernelSet* set : ppfkit::get_supported_kernel_sets()) {
    ppfkit::test_kernels(set->float32);
    ppfkit::test_kernels(set->float64);
  }
  std::printf("%d passed, %d failed\n", ppfkit::check_count - ppfkit::failure_count,
              ppfkit::failure_count);
  return ppfkit::failure_count != 0;
}
