// Covers the occupied cells with panels, on each of which a Chebyshev series approximates the flow.
#pragma once

#include "flow/cells.h"
#include "flow/runge_kutta.h"

namespace ppfkit {

template <class T>
struct Panel {
  CellRange cells;
  double center, radius;
  double series[2][kNodeCount] = {};  // z and logdet
  double tail_ratio = 0;              // at most 1 once converged; NaN if the solve failed
  int attempt_count = 0;
  std::vector<Step<T>> tape = {};
};

template <class T>
class PanelFitter {
 public:
  PanelFitter(const Field<T>& field, const MethodConstants& constants, const SolverConfig& config,
              const CellLines& lines, const Points<T>& points, int thread_count)
      : field_(field),
        constants_(constants),
        config_(config),
        lines_(lines),
        grid_(lines.grid()),
        bias_(points.bias),
        histogram_(lines, points, thread_count) {}

  std::vector<Panel<T>> fit_panels(bool record_tape, int thread_count) const {
    std::vector<Panel<T>> accepted, pending;
    for (int line = lines_.first_line(); line < lines_.end_line(); ++line) {
      const CellRange all_cells = {line * grid_.size() + 1, (line + 1) * grid_.size() - 1};
      if (histogram_.count_points(all_cells) == 0) continue;
      const CellRange occupied = histogram_.trim(all_cells);
      const int subrange_count = ceil_div(
          occupied.end - occupied.first, Index(grid_.cells_per_octave() * constants_.initial_span));
      split_range(occupied, subrange_count, constants_.core_radius * constants_.initial_span / 2,
                  pending);
    }
    while (!pending.empty()) {
      parallel_for(thread_count, pending.size(),
                   [&](Index i) { solve_nodes(pending[i], record_tape); });
      std::vector<Panel<T>> subpanels;
      for (Panel<T>& panel : pending) {
        if (panel.tail_ratio <= 1) {
          accepted.push_back(std::move(panel));
        } else if (panel.tail_ratio > 1 && can_shrink(panel)) {
          split_range(panel.cells, 2, panel.radius / 2, subpanels);
        }
      }
      pending = std::move(subpanels);
    }
    return accepted;
  }

 private:
  double get_edge(int cell) const { return grid_.get_lower_edge(cell % grid_.size()); }
  double get_radius(CellRange range) const {
    return (get_edge(range.end) - get_edge(range.first)) / 2;
  }

  bool can_shrink(const Panel<T>& panel) const {
    return panel.cells.end - panel.cells.first > 1 || panel.radius > get_radius(panel.cells);
  }

  // Subranges with too few points to amortise the solve of their nodes are left to the direct
  // method.
  void split_range(CellRange range, int subrange_count, double nominal_radius,
                   std::vector<Panel<T>>& panels) const {
    const Index cell_count = range.end - range.first;
    const int line_start = range.first - range.first % grid_.size();
    const bool is_large_batch = histogram_.count_points({line_start, line_start + grid_.size()}) >=
                                constants_.large_batch_size;
    const int min_points = is_large_batch ? kNodeCount : config_.min_points_per_panel;
    for (int i = 0; i < subrange_count; ++i) {
      const CellRange subrange = {range.first + int(cell_count * i / subrange_count),
                                  range.first + int(cell_count * (i + 1) / subrange_count)};
      if (histogram_.count_points(subrange) < min_points) continue;
      const CellRange occupied = histogram_.trim(subrange);
      panels.push_back(
          {occupied, get_edge(occupied.first) + get_radius(occupied),
           std::max(get_radius(occupied), nominal_radius * constants_.min_radius_fraction)});
    }
  }

  void solve_nodes(Panel<T>& panel, bool record_tape) const {
    Path paths[kNodeCount];
    const T* bias[kNodeCount] = {};
    for (int n = 0; n < kNodeCount; ++n) {
      if (bias_) {
        bias[n] = bias_ + lines_.get_context_row(panel.cells.first) * field_.first_layer_width();
      }
      paths[n].state[kZ] = panel.center + panel.radius * constants_.nodes[n];
    }
    // The tail ratio of a panel that is too wide is large after a few steps, so aborting then makes
    // a failed attempt cheap.
    const auto should_continue = [&] {
      return (panel.tail_ratio = compute_tail_ratio(paths)) <= constants_.abort_tail_ratio;
    };
    TileSolver<T>(field_, constants_, config_)
        .solve(paths, kNodeCount, kNodeCount, bias, record_tape ? &panel.tape : nullptr,
               should_continue);
    panel.attempt_count = paths[0].attempt_count;
    if (paths[0].status != kSolved) panel.tail_ratio = std::numeric_limits<double>::quiet_NaN();
    for (const int i : {kZ, kLogdet}) {
      for (int k = 0; k < kNodeCount; ++k) panel.series[i][k] = compute_coefficient(paths, i, k);
    }
  }

  double compute_coefficient(const Path* paths, int state_index, int k) const {
    double sum = 0;
    for (int n = 0; n < kNodeCount; ++n) {
      sum += constants_.to_series[k][n] * paths[n].state[state_index];
    }
    return sum;
  }

  double compute_tail_ratio(const Path* paths) const {
    double ratio = 0;
    for (int i = 0; i < kStateSize; ++i) {
      double min_abs = std::numeric_limits<double>::infinity(), max_abs = 0;
      for (int n = 0; n < kNodeCount; ++n) {
        min_abs = std::min(min_abs, std::abs(paths[n].state[i]));
        max_abs = std::max(max_abs, std::abs(paths[n].state[i]));
      }
      const double tolerance =
          constants_.tail_slack * config_.compute_tolerance(min_abs) + config_.noise * max_abs;
      for (int k = kNodeCount - constants_.tail_term_count; k < kNodeCount; ++k) {
        ratio = std::max(ratio, std::abs(compute_coefficient(paths, i, k)) / tolerance);
      }
    }
    return ratio;
  }

  const Field<T>& field_;
  const MethodConstants& constants_;
  const SolverConfig& config_;
  const CellLines& lines_;
  const CellGrid& grid_;
  const T* const bias_;
  const CellHistogram histogram_;
};

}  // namespace ppfkit
