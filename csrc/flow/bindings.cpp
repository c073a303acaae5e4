// The Python bindings of the flow's solver, for ppfkit/flow/backends/cpp.py.
#include "bindings.h"

#include "flow/solve.h"

namespace ppfkit {
namespace {

template <class T>
Parameters<T> to_pointers(const std::vector<Address>& addresses) {
  Parameters<T> pointers(addresses.size());
  std::transform(addresses.begin(), addresses.end(), pointers.begin(), to_pointer<T>);
  return pointers;
}

// The settings that are reused from one call to the next.
struct Solver {
  std::shared_ptr<const MethodConstants> constants;
  const KernelSet* kernels;
  SolverConfig config;
  std::vector<int> widths;
  int context_width;
};

template <class T, FlowKernels<T> KernelSet::* Member>
void bind_precision(py::module_& module, const std::string& suffix) {
  py::class_<Solve<T>>(module, ("Tape" + suffix).c_str())
      .def_property_readonly("panel_count", &Solve<T>::panel_count)
      .def_property_readonly("direct_count", &Solve<T>::direct_count)
      .def(
          "backward",
          [](const Solve<T>& solve, Address x, Index count, Address bias, Index row_count,
             Address row_indices, Address grad_z, Address grad_logdet, Address grad_x,
             Address grad_bias, const std::vector<Address>& grad_parameters, int thread_count) {
            solve.backward({to_pointer<T>(x), count, to_pointer<T>(bias), row_count,
                            to_pointer<int64_t>(row_indices)},
                           {to_pointer<T>(grad_z), to_pointer<T>(grad_logdet),
                            to_pointer<T>(grad_x), to_pointer<T>(grad_bias)},
                           to_pointers<T>(grad_parameters), get_usable_thread_count(thread_count));
          },
          py::call_guard<py::gil_scoped_release>());

  module.def(
      ("forward" + suffix).c_str(),
      [](const Solver& solver, const std::vector<Address>& parameters, Address x, Index count,
         Address bias, Index row_count, Address row_indices, std::vector<Address> outputs,
         bool record_tape, int thread_count) {
        outputs.resize(6);
        auto solve = std::make_unique<Solve<T>>(solver.kernels->*Member, solver.constants,
                                                solver.config, solver.widths, solver.context_width);
        const int failure = solve->forward(
            to_pointers<T>(parameters),
            {to_pointer<T>(x), count, to_pointer<T>(bias), row_count,
             to_pointer<int64_t>(row_indices)},
            {to_pointer<T>(outputs[0]), to_pointer<T>(outputs[1]), to_pointer<int8_t>(outputs[2]),
             to_pointer<int32_t>(outputs[3]), to_pointer<T>(outputs[4]), to_pointer<T>(outputs[5])},
            record_tape, get_usable_thread_count(thread_count));
        if (!record_tape) solve.reset();
        return std::pair(failure, std::move(solve));
      },
      py::call_guard<py::gil_scoped_release>());
}

template <class T>
void read_field(const py::dict& values, const char* name, T& field) {
  field = values[name].cast<T>();
}

Solver build_solver(const std::string& instruction_set, const py::dict& values) {
#define PPFKIT_READ(owner, name) read_field(values, #name, (owner).name)
  auto constants = std::make_shared<MethodConstants>();
  PPFKIT_READ(*constants, a);
  PPFKIT_READ(*constants, c);
  PPFKIT_READ(*constants, error_weights);
  PPFKIT_READ(*constants, safety);
  PPFKIT_READ(*constants, min_factor);
  PPFKIT_READ(*constants, max_factor);
  PPFKIT_READ(*constants, aux_projection);
  PPFKIT_READ(*constants, nodes);
  PPFKIT_READ(*constants, to_series);
  PPFKIT_READ(*constants, core_radius);
  PPFKIT_READ(*constants, octave_count);
  PPFKIT_READ(*constants, tail_term_count);
  PPFKIT_READ(*constants, large_batch_size);
  PPFKIT_READ(*constants, tail_slack);
  PPFKIT_READ(*constants, initial_span);
  PPFKIT_READ(*constants, abort_tail_ratio);
  PPFKIT_READ(*constants, min_radius_fraction);
  Solver solver = {constants, &get_kernel_set(instruction_set), {}, {}, 0};
  PPFKIT_READ(solver, widths);
  PPFKIT_READ(solver, context_width);
  PPFKIT_READ(solver.config, rtol);
  PPFKIT_READ(solver.config, atol);
  PPFKIT_READ(solver.config, jump_tol);
  PPFKIT_READ(solver.config, slope_tol);
  PPFKIT_READ(solver.config, slope_noise);
  PPFKIT_READ(solver.config, short_step);
  PPFKIT_READ(solver.config, max_growth);
  PPFKIT_READ(solver.config, noise);
  PPFKIT_READ(solver.config, first_step);
  PPFKIT_READ(solver.config, min_step);
  PPFKIT_READ(solver.config, max_steps);
  PPFKIT_READ(solver.config, min_points_per_panel);
  PPFKIT_READ(solver.config, shared_step_group_size);
  PPFKIT_READ(solver.config, softplus);
  PPFKIT_READ(solver.config, reverse);
#undef PPFKIT_READ
  return solver;
}

}  // namespace

void bind_flow(py::module_& module) {
  py::class_<Solver>(module, "Solver").def(py::init(&build_solver));
  bind_precision<float, &KernelSet::float32>(module, "32");
  bind_precision<double, &KernelSet::float64>(module, "64");
}

}  // namespace ppfkit
