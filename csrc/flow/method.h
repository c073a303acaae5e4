// The constants of the numerical method. ppfkit/flow/method/tsit5.py and chebyshev.py define and
// explain their values.
#pragma once

#include <array>
#include <vector>

#include "flow/kernels.h"

namespace ppfkit {

constexpr int kStageCount = 7;  // the last stage is also the first of the next step

// Mirrors Status in ppfkit/flow/types.py.
enum Status : int8_t { kSolved, kNonFiniteInput, kStepLimit, kStepUnderflow, kNonFiniteWeights };

struct MethodConstants {
  std::array<std::array<double, kStageCount>, kStageCount> a;
  std::array<double, kStageCount> c, error_weights;
  double safety, min_factor, max_factor;
  std::vector<double> aux_projection;

  std::array<double, kNodeCount> nodes;
  std::array<std::array<double, kNodeCount>, kNodeCount> to_series;
  double core_radius, tail_slack, initial_span, abort_tail_ratio, min_radius_fraction;
  int octave_count, tail_term_count, large_batch_size;
};

// The fields of StepControl in tsit5.py, and the options that the solver needs from Python's
// SolverConfig.
struct SolverConfig {
  double rtol, atol, jump_tol, slope_tol, slope_noise, max_growth, noise;
  double first_step, short_step, min_step;
  int max_steps;
  int min_points_per_panel;    // 0 for the direct method
  int shared_step_group_size;  // direct points per step sequence; divides kTileSize
  bool softplus, reverse;

  // The error allowed in a state variable of magnitude `scale`.
  double compute_tolerance(double scale) const { return atol + rtol * scale; }
};

}  // namespace ppfkit
