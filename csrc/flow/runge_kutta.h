// The adaptive Runge-Kutta solve of one tile of points. ppfkit/flow/method/tsit5.py states the step
// acceptance rules, and ppfkit/flow/backends/pytorch/runge_kutta.py is the reference.
#pragma once

#include <cmath>
#include <functional>
#include <limits>

#include "flow/field.h"
#include "flow/method.h"

namespace ppfkit {

// An accepted step. The adjoint needs nothing more, because it recomputes the activations.
template <class T>
struct Step {
  T remaining_time, step_size;
  T z[kStageCount - 1];
  int lane;
};

struct Path {
  double state[kStateSize] = {};
  int attempt_count = 0;
  Status status = kSolved;
};

// Time is stored as the remainder of the interval, so that no stage can overshoot its end.
inline double compute_stage_time(double remaining_time, double offset, bool reverse) {
  return reverse ? remaining_time - offset : 1 - (remaining_time - offset);
}

template <class T>
class TileSolver {
 public:
  TileSolver(const Field<T>& field, const MethodConstants& constants, const SolverConfig& config)
      : field_(field), constants_(constants), config_(config), scratch_(field.allocate_scratch()) {}

  // Integrates each path whose status is kSolved. Each group of `shared_step_group_size` paths
  // shares one step sequence, which makes the result smooth in the starting point. `tape` may be
  // null. All paths stop early if `should_continue` returns false after an accepted step.
  void solve(Path* paths, int count, int shared_step_group_size, const T* const* bias,
             std::vector<Step<T>>* tape, const std::function<bool()>& should_continue = {}) {
    input_.count = 0;
    for (int lane = 0; lane < count; ++lane) {
      if (paths[lane].status != kSolved) continue;
      const int p = input_.count++;
      lanes_[p] = lane;
      input_.bias[p] = bias[lane];
      remaining_times_[p] = 1;
      step_sizes_[p] = config_.first_step;
      for (int i = 0; i < kStateSize; ++i) state_[p][i] = paths[lane].state[i];
    }
    if (input_.count) evaluate_stage(0);
    while (input_.count) {
      // Equal steps to the end give a smaller error than full steps followed by a short one.
      for (int p = 0; p < input_.count; ++p) {
        step_sizes_[p] = remaining_times_[p] / std::ceil(remaining_times_[p] / step_sizes_[p]);
      }
      for (int stage = 1; stage < kStageCount; ++stage) evaluate_stage(stage);
      double error_ratios[kTileSize] = {};
      for (int p = 0; p < input_.count; ++p) error_ratios[p] = compute_error_ratio(p);
      for (double* group = error_ratios;
           shared_step_group_size > 1 && group < error_ratios + input_.count;
           group += shared_step_group_size) {
        std::fill_n(group, shared_step_group_size,
                    *std::max_element(group, group + shared_step_group_size));
      }
      apply_steps(paths, error_ratios, tape);
      if (should_continue && error_ratios[0] <= 1 && !should_continue()) return;
    }
  }

 private:
  double direction() const { return config_.reverse ? -1 : 1; }

  void evaluate_stage(int stage) {
    for (int p = 0; p < input_.count; ++p) {
      double weighted_rate = 0;
      for (int j = 0; j < stage; ++j) weighted_rate += constants_.a[stage][j] * rates_[j][p][kZ];
      stage_z_[stage][p] = input_.z[p] =
          state_[p][kZ] + direction() * step_sizes_[p] * weighted_rate;
      input_.t[p] = compute_stage_time(remaining_times_[p], constants_.c[stage] * step_sizes_[p],
                                       config_.reverse);
    }
    field_.kernels().evaluate(field_.view(), input_, scratch_.data(), rates_[stage]);
  }

  // Fills proposed_state_[p]. The step is acceptable if the result is at most 1.
  double compute_error_ratio(int p) {
    double mean_rate[kStateSize] = {}, error[kStateSize] = {}, max_rate[kStateSize] = {};
    for (int j = 0; j < kStageCount; ++j) {
      for (int i = 0; i < kStateSize; ++i) {
        const double rate = rates_[j][p][i];
        mean_rate[i] += constants_.a[kStageCount - 1][j] * rate;
        error[i] += constants_.error_weights[j] * rate;
        max_rate[i] = std::max(max_rate[i], std::abs(rate));
      }
    }
    const double growth_ratio = step_sizes_[p] * max_rate[kLogdet] / config_.max_growth;
    const double slope_ratio = std::min(step_sizes_[p] / config_.short_step, 1.0) *
                               std::abs(error[kLogdet]) /
                               (config_.slope_tol + config_.slope_noise * (1 + max_rate[kLogdet]));
    double ratio = std::max(
        growth_ratio * growth_ratio * growth_ratio * growth_ratio * growth_ratio, slope_ratio);
    bool is_finite = true;
    for (int i = 0; i < kStateSize; ++i) {
      proposed_state_[p][i] = state_[p][i] + direction() * step_sizes_[p] * mean_rate[i];
      is_finite &= std::isfinite(T(proposed_state_[p][i]));
      const double scale = std::max(std::abs(state_[p][i]), std::abs(proposed_state_[p][i]));
      ratio =
          std::max(ratio, step_sizes_[p] * std::abs(error[i]) / config_.compute_tolerance(scale));
    }
    const double max_abs_z = std::max(std::abs(state_[p][kZ]), std::abs(proposed_state_[p][kZ]));
    const double rounding_error = config_.noise * (1 + max_abs_z) * max_rate[kLogdet];
    const double jump_ratio =
        std::abs(error[kZ]) / (config_.jump_tol * (1 + max_rate[kZ]) + rounding_error);
    return is_finite ? std::max(ratio, jump_ratio) : std::numeric_limits<double>::infinity();
  }

  // Accepts or rejects each step, and compacts the arrays to remove the paths that have ended.
  void apply_steps(Path* paths, const double* error_ratios, std::vector<Step<T>>* tape) {
    int active_count = 0;
    for (int p = 0; p < input_.count; ++p) {
      Path& path = paths[lanes_[p]];
      const bool is_accepted = error_ratios[p] <= 1;
      if (is_accepted && tape) {
        Step<T> step = {T(remaining_times_[p]), T(step_sizes_[p]), {}, lanes_[p]};
        step.z[0] = state_[p][kZ];
        for (int j = 1; j < kStageCount - 1; ++j) step.z[j] = stage_z_[j][p];
        tape->push_back(step);
      }
      if (is_accepted) std::copy_n(proposed_state_[p], kStateSize, path.state);
      const double remaining_time =
          is_accepted ? remaining_times_[p] - step_sizes_[p] : remaining_times_[p];
      ++path.attempt_count;
      if (remaining_time == 0) continue;
      const double factor = constants_.safety * std::pow(float(error_ratios[p]), -0.2f);
      const double step_size =
          step_sizes_[p] * std::clamp(factor, constants_.min_factor, constants_.max_factor);
      if (path.attempt_count >= config_.max_steps) path.status = kStepLimit;
      if (step_size < config_.min_step) path.status = kStepUnderflow;
      if (path.status != kSolved) continue;
      lanes_[active_count] = lanes_[p];
      input_.bias[active_count] = input_.bias[p];
      remaining_times_[active_count] = remaining_time;
      step_sizes_[active_count] = step_size;
      for (int i = 0; i < kStateSize; ++i) {
        state_[active_count][i] = path.state[i];
        rates_[0][active_count][i] = rates_[is_accepted ? kStageCount - 1 : 0][p][i];
      }
      ++active_count;
    }
    input_.count = active_count;
  }

  const Field<T>& field_;
  const MethodConstants& constants_;
  const SolverConfig& config_;
  const AlignedBuffer<T> scratch_;

  // One entry for each active path.
  FieldInput<T> input_;
  int lanes_[kTileSize];
  double remaining_times_[kTileSize], step_sizes_[kTileSize];
  double state_[kTileSize][kStateSize], proposed_state_[kTileSize][kStateSize];
  T stage_z_[kStageCount][kTileSize];
  T rates_[kStageCount][kTileSize][kStateSize];
};

}  // namespace ppfkit
