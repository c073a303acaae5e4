// The Python bindings of the head's kernels, for ppfkit/distributions/kernels/cpp.py. Rows and
// points are independent here, so the division of work may depend on the thread count and still
// give identical results.
#include "bindings.h"

#include <array>

#include "head/clock.h"
#include "head/kernels.h"
#include "head/step_function.h"

namespace ppfkit {
namespace {

// The number of terms that amortises the cost of starting a task.
constexpr Index kMinWorkPerTask = 4096;
// Points per task. It is constant because the clock's gradient is summed in task order.
constexpr Index kClockTaskSize = 2048;

// Calls body(first, end) on chunks of [0, count) that start at multiples of `alignment`.
template <class Body>
void parallel_for_chunks(int thread_count, Index count, Index alignment, Index work,
                         const Body& body) {
  if (!count) return;
  const Index task_count =
      std::clamp<Index>(work / kMinWorkPerTask, 1, thread_count > 1 ? 4 * thread_count : 1);
  const Index chunk_size = round_up(ceil_div(count, task_count), alignment);
  parallel_for(thread_count, ceil_div(count, chunk_size), [&](Index task) {
    body(task * chunk_size, std::min(count, (task + 1) * chunk_size));
  });
}

struct HeadLauncher {
  const KernelSet* kernels;
  MillsSeries mills;
};

HeadLauncher build_launcher(const std::string& instruction_set,
                            const std::array<double, kMillsTermCount32>& float32,
                            const std::array<double, kMillsTermCount64>& float64) {
  HeadLauncher launcher = {&get_kernel_set(instruction_set), {}};
  std::copy(float32.begin(), float32.end(), launcher.mills.float32);
  std::copy(float64.begin(), float64.end(), launcher.mills.float64);
  return launcher;
}

// `gradients` is empty for a forward pass. For a backward pass it holds the gradient of the
// parameters and then of each input, and `output` is the cotangent.
template <class T, auto Kernel>
void launch_mixture(const HeadLauncher& launcher, int quantity, Address parameters, Index row_count,
                    Index component_count, Index point_count, double max_log_scale, uint64_t seed,
                    Index branch_count, const std::vector<Address>& inputs, Address output,
                    const std::vector<Address>& gradients, int thread_count) {
  MixtureCall<T> call = {};
  call.mills = &launcher.mills;
  call.quantity = MixtureQuantity(quantity);
  call.parameters = to_pointer<T>(parameters);
  call.row_count = row_count;
  call.component_count = component_count;
  call.point_count = point_count;
  call.max_log_scale = max_log_scale;
  call.seed = seed;
  call.branch_count = branch_count;
  std::transform(inputs.begin(), inputs.end(), call.inputs, to_pointer<T>);
  if (gradients.empty()) {
    call.output = to_pointer<T>(output);
  } else {
    call.grad_output = to_pointer<T>(output);
    call.grad_parameters = to_pointer<T>(gradients[0]);
    std::transform(gradients.begin() + 1, gradients.end(), call.grad_inputs, to_pointer<T>);
  }
  const bool has_component_lanes = component_count >= kMinComponentsForComponentLanes;
  const Index array_size = has_component_lanes ? round_up(component_count, kTileSize)
                                               : component_count * kTileSize * kRowGroupsPerPass;
  parallel_for_chunks(get_usable_thread_count(thread_count), row_count,
                      has_component_lanes ? 1 : kTileSize, point_count * component_count,
                      [&](Index first, Index end) {
                        const AlignedBuffer<T> scratch(array_size * kScratchArrayCount);
                        (launcher.kernels->head->*Kernel)(call, first, end, scratch.data());
                      });
}

using Columns = std::vector<std::pair<Address, bool>>;

void copy_columns(const Columns& from, Column* to) {
  for (const auto& [address, is_double] : from) *to++ = {to_pointer<void>(address), is_double};
}

double read_column(const std::pair<Address, bool>& column, Index i) {
  return column.second ? to_pointer<double>(column.first)[i] : to_pointer<float>(column.first)[i];
}

// `link` is empty, or holds the knots and the log rates, which may be padded with copies of the
// last piece. The first knot is zero, and its entry holds minus the tail's shape.
void launch_transform(const HeadLauncher& launcher, int op, const Columns& link, int piece_count,
                      const std::array<double, 3>& flow_constants, bool is_single_precision,
                      Index count, const Columns& inputs, const Columns& outputs,
                      const Columns& grad_inputs, int thread_count) {
  while (piece_count > 1 &&
         read_column(link[0], piece_count - 1) == read_column(link[0], piece_count - 2) &&
         read_column(link[1], piece_count - 1) == read_column(link[1], piece_count - 2)) {
    --piece_count;
  }
  std::vector<double> knots(piece_count), rates(piece_count), log_rates(piece_count),
      cumulative_hazards(piece_count);
  for (int i = 0; i < piece_count; ++i) {
    knots[i] = i ? read_column(link[0], i) : 0;
    log_rates[i] = read_column(link[1], i);
    rates[i] = std::exp(log_rates[i]);
    if (i) {
      cumulative_hazards[i] = cumulative_hazards[i - 1] + rates[i - 1] * (knots[i] - knots[i - 1]);
    }
  }
  const LinkTable table = {knots.data(),     rates.data(),
                           log_rates.data(), cumulative_hazards.data(),
                           piece_count,      piece_count ? -read_column(link[0], 0) : 0};
  TransformCall call = {&launcher.mills,
                        TransformOp(op),
                        table,
                        flow_constants[0],
                        flow_constants[1],
                        flow_constants[2],
                        is_single_precision,
                        !grad_inputs.empty(),
                        {},
                        {},
                        {}};
  copy_columns(inputs, call.inputs);
  copy_columns(outputs, call.outputs);
  copy_columns(grad_inputs, call.grad_inputs);
  parallel_for_chunks(
      get_usable_thread_count(thread_count), count, kTileSize, 4 * count,
      [&](Index first, Index end) { launcher.kernels->head->transform(call, first, end); });
}

// Point i starts at starts[i % start_count]. Lengths and operational times are in the unit of the
// gaps.
struct ClockCall {
  ClockCall(Address rates, int bin_count, double width, Address starts, Index start_count,
            Index count, int thread_count)
      : clock(to_pointer<double>(rates), bin_count),
        bin_width(width),
        starts_(to_pointer<double>(starts)),
        start_count_(start_count),
        count_(count),
        thread_count_(get_usable_thread_count(thread_count)) {}

  void forward(Address lengths, Address operational_times, Address log_rates) const {
    for_each_point([&](Index i, double start) {
      const Clock::Span span =
          clock.decompose_span(start, to_pointer<double>(lengths)[i] / bin_width);
      to_pointer<double>(operational_times)[i] = clock.compute_operational_time(span) * bin_width;
      to_pointer<double>(log_rates)[i] = clock.get_log_rate(span.end_bin);
    });
  }

  void inverse(Address operational_times, Address lengths) const {
    for_each_point([&](Index i, double start) {
      to_pointer<double>(lengths)[i] =
          compute_length(clock.get_origin(start), to_pointer<double>(operational_times)[i]);
    });
  }

  void backward(Address lengths, Address grad_times, Address grad_log_rates, Address grad_rates,
                Address grad_starts, Address grad_lengths) const {
    const auto accumulate_task = [&](Index task, double* sums) {
      for_each_task_point(task, [&](Index i, double start) {
        const double cotangent = to_pointer<double>(grad_times)[i];
        const double grad_log_rate = to_pointer<double>(grad_log_rates)[i];
        const Clock::Span span =
            clock.decompose_span(start, to_pointer<double>(lengths)[i] / bin_width);
        if (cotangent || grad_log_rate) {
          clock.accumulate_gradient(span, cotangent * bin_width, grad_log_rate, sums);
        }
        to_pointer<double>(grad_lengths)[i] = cotangent * clock.get_rate(span.end_bin);
        to_pointer<double>(grad_starts)[i] =
            cotangent * bin_width * (clock.get_rate(span.end_bin) - clock.get_rate(span.first_bin));
      });
    };
    const auto sums = parallel_sum<double>(thread_count_, count_tasks(),
                                           clock.gradient_buffer_size(), accumulate_task);
    clock.store_gradient(sums.data(), to_pointer<double>(grad_rates));
  }

  Clock::Origin get_row_origin(Index i) const {
    return clock.get_origin(starts_[i % start_count_]);
  }

  double compute_length(const Clock::Origin& origin, double operational_time) const {
    return clock.compute_length(origin, operational_time / bin_width) * bin_width;
  }

  const Clock clock;
  const double bin_width;

 private:
  Index count_tasks() const { return ceil_div(count_, kClockTaskSize); }

  template <class Body>
  void for_each_task_point(Index task, const Body& body) const {
    const Index first = task * kClockTaskSize, end = std::min(count_, first + kClockTaskSize);
    for (Index i = first, row = first % start_count_; i < end; ++i) {
      body(i, starts_[row]);
      if (++row == start_count_) row = 0;
    }
  }

  template <class Body>
  void for_each_point(const Body& body) const {
    parallel_for(thread_count_, count_tasks(),
                 [&](Index task) { for_each_task_point(task, body); });
  }

  const double* const starts_;
  const Index start_count_, count_;
  const int thread_count_;
};

// `levels` are gaps, which all rows share. With a clock they are operational times, and each row
// converts to gaps only those within the range of its quadrature nodes. `grid` is {step, phase}.
void integrate_step_function(Address breakpoints, Address levels, int step_count,
                             const ClockCall* clock, const std::array<double, 2>& grid,
                             double max_gap, const std::vector<double>& nodes,
                             const std::vector<double>& weights, Address locs, Address scales,
                             Address limits, Index row_count, Index component_count, Address output,
                             int thread_count) {
  const BreakpointIndex index(to_pointer<double>(breakpoints), step_count);
  const auto discretize = [&](double gap) {
    return round_to_cell_midpoint(std::min(gap, max_gap), grid[0], grid[1]);
  };
  const Index work = row_count * (component_count * nodes.size() + (clock ? step_count : 0));
  parallel_for_chunks(
      get_usable_thread_count(thread_count), row_count, 1, work,
      [&](Index first_row, Index end_row) {
        StepFunction step_function(to_pointer<double>(breakpoints), step_count);
        if (!clock) {
          step_function.compute_sums(0, step_count, INFINITY, [&](int i) {
            return discretize(to_pointer<double>(levels)[i]);
          });
        }
        for (Index row = first_row; row < end_row; ++row) {
          const double* loc = to_pointer<double>(locs) + row * component_count;
          const double* scale = to_pointer<double>(scales) + row * component_count;
          const double limit = limits ? to_pointer<double>(limits)[row] : INFINITY;
          if (clock) {
            int first = step_count, end = 0;
            for (Index k = 0; k < component_count; ++k) {
              first = std::min(first, index.count_below(loc[k] + scale[k] * nodes.front()));
              end = std::max(end, index.count_below(loc[k] + scale[k] * nodes.back()));
            }
            step_function.compute_sums(
                first, end, limit, [&, origin = clock->get_row_origin(row)](int i) {
                  return discretize(clock->compute_length(origin, to_pointer<double>(levels)[i]));
                });
          }
          const StepFunction::Truncation truncation =
              clock ? step_function.get_no_truncation() : step_function.find_truncation(limit);
          for (Index k = 0; k < component_count; ++k) {
            double total = 0;
            for (size_t j = 0; j < nodes.size(); ++j) {
              total += weights[j] * step_function.integrate_twice(index, truncation,
                                                                  loc[k] + scale[k] * nodes[j]);
            }
            to_pointer<double>(output)[row * component_count + k] = total;
          }
        }
      });
}

}  // namespace

void bind_head(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> release_gil;
  module.attr("MILLS_SETTINGS") =
      py::make_tuple(kMillsCenter, kMillsTermCount32, kMillsTermCount64);
  module.attr("MIN_COMPONENTS_FOR_COMPONENT_LANES") = kMinComponentsForComponentLanes;
  module.def("integrate_step_function", &integrate_step_function, release_gil);
  py::class_<HeadLauncher>(module, "HeadLauncher")
      .def(py::init(&build_launcher))
      .def("launch_mixture32", &launch_mixture<float, &HeadKernels::mixture32>, release_gil)
      .def("launch_mixture64", &launch_mixture<double, &HeadKernels::mixture64>, release_gil)
      .def("launch_transform", &launch_transform, release_gil);
  py::class_<ClockCall>(module, "ClockCall")
      .def(py::init<Address, int, double, Address, Index, Index, int>())
      .def("forward", &ClockCall::forward, release_gil)
      .def("inverse", &ClockCall::inverse, release_gil)
      .def("backward", &ClockCall::backward, release_gil);
}

}  // namespace ppfkit
