// One solve of the flow and its gradient: panels where points are dense, and the direct method for
// the remaining points.
#pragma once

#include <atomic>
#include <optional>

#include "flow/panel_table.h"

namespace ppfkit {

template <class T>
struct Outputs {
  T *z, *logdet;
  // `status` and `attempt_counts` are both set or both null. If null, the first failure ends the
  // solve.
  int8_t* status;
  int32_t* attempt_counts;
  T *aux, *aux_slope;  // only for points that share their steps
};

template <class T>
struct Cotangents {
  const T *z, *logdet;
  T *x, *bias;  // outputs, for each point and each context row; either may be null
};

template <class T>
class Solve {
 public:
  Solve(const FlowKernels<T>& kernels, std::shared_ptr<const MethodConstants> constants,
        const SolverConfig& config, const std::vector<int>& widths, int context_width)
      : constants_(std::move(constants)),
        config_(config),
        field_(kernels, widths, context_width, config.softplus) {}

  // Returns the cause of a failure on finite input, or kSolved.
  Status forward(const Parameters<T>& parameters, const Points<T>& points,
                 const Outputs<T>& outputs, bool record_tape, int thread_count) {
    if (!field_.pack_parameters(parameters, constants_->aux_projection)) return kNonFiniteWeights;
    if (record_tape) field_.prepare_backward(parameters);
    direct_count_ = points.count;
    if (config_.min_points_per_panel && points.count >= config_.min_points_per_panel) {
      solve_panels(points, outputs, record_tape, thread_count);
    }
    // Use an even number of equal tiles, so that a few points still keep two threads busy.
    const Index tile_pair_count = std::max<Index>(ceil_div(direct_count_, 2 * kTileSize), 1);
    points_per_tile_ = std::max<Index>(ceil_div(direct_count_, 2 * tile_pair_count), kTileSize / 4);
    points_per_tile_ = round_up(points_per_tile_, config_.shared_step_group_size);
    const Index tile_count = ceil_div(direct_count_, points_per_tile_);
    if (record_tape) tile_tapes_.resize(tile_count);
    std::atomic<Status> failure = kSolved;
    const Index chunk_size = choose_tiles_per_task(tile_count);
    parallel_for(thread_count, ceil_div(tile_count, chunk_size), [&](Index task) {
      TileSolver<T> solver(field_, *constants_, config_);
      std::vector<Step<T>> tape;
      for (Index tile = task * chunk_size; tile < std::min(tile_count, (task + 1) * chunk_size);
           ++tile) {
        if (failure != kSolved && !outputs.status) return;
        const Status status =
            solve_tile(solver, tile, points, outputs, record_tape ? &tape : nullptr);
        if (status != kSolved) failure = status;
      }
    });
    return failure;
  }

  // `grad_parameters` is empty if the weights need no gradient.
  void backward(const Points<T>& points, const Cotangents<T>& cotangents,
                const Parameters<T>& grad_parameters, int thread_count) const {
    std::vector<PathCotangent<T>> nodes;
    if (table_ && cotangents.x) {
      table_->compute_input_gradient(points, cotangents.z, cotangents.logdet, cotangents.x,
                                     thread_count);
    }
    if (table_ && (cotangents.bias || !grad_parameters.empty())) {
      nodes = table_->compute_node_cotangents(*constants_, points, cotangents.z, cotangents.logdet,
                                              thread_count);
    }
    const Index panel_count = nodes.size() / kNodeCount;
    const Index tile_count = panel_count + tile_tapes_.size();
    // One partial bias gradient for each panel, followed by one for each direct point.
    const Index width = field_.first_layer_width();
    const bool needs_row_sum = cotangents.bias && points.has_shared_rows();
    const AlignedBuffer<T> partial_buffer(needs_row_sum ? (panel_count + direct_count_) * width
                                                        : 0);
    T* const bias_partials = needs_row_sum ? partial_buffer.data() : cotangents.bias;
    const auto init_bias_partial = [&](Index i) {
      if (bias_partials) std::fill_n(bias_partials + i * width, width, T(0));
      return bias_partials ? bias_partials + i * width : nullptr;
    };
    const Index chunk_size = choose_tiles_per_task(tile_count);
    const Index gradient_size = grad_parameters.empty() ? 0 : field_.size();
    const auto grad_packed = parallel_sum<T>(
        thread_count, ceil_div(tile_count, chunk_size), gradient_size, [&](Index task, T* sums) {
          const AlignedBuffer<T> scratch = field_.allocate_scratch();
          const auto backpropagate = [&](const std::vector<Step<T>>& tape,
                                         PathCotangent<T>* paths) {
            backpropagate_tile(field_, *constants_, config_.reverse, tape, paths, scratch.data(),
                               gradient_size ? sums : nullptr);
          };
          for (Index i = task * chunk_size; i < std::min(tile_count, (task + 1) * chunk_size);
               ++i) {
            if (i < panel_count) {
              T* const grad_bias = init_bias_partial(i);
              for (Index n = i * kNodeCount; points.bias && n < (i + 1) * kNodeCount; ++n) {
                nodes[n].bias = points.bias + table_->get_context_row(i) * width;
                nodes[n].grad_bias = grad_bias;
              }
              backpropagate(table_->panels()[i].tape, &nodes[i * kNodeCount]);
            } else {
              backpropagate_direct_tile(i - panel_count, points, cotangents, backpropagate,
                                        [&](Index direct_index) {
                                          return init_bias_partial(panel_count + direct_index);
                                        });
            }
          }
        });
    if (gradient_size) field_.unpack_gradient(grad_packed.data(), grad_parameters);
    if (needs_row_sum) sum_bias_partials(points, panel_count, bias_partials, cotangents.bias);
  }

  Index panel_count() const { return table_ ? table_->panels().size() : 0; }
  Index direct_count() const { return direct_count_; }

 private:
  struct TileTape {
    std::vector<Step<T>> steps;
    bool is_solved[kTileSize];
  };

  // Gives enough tasks to balance the threads, each long enough to amortise its start-up cost.
  static Index choose_tiles_per_task(Index tile_count) {
    return std::clamp<Index>(tile_count / 64, 1, 16);
  }

  int get_tile_size(Index tile) const {
    return std::min(points_per_tile_, direct_count_ - tile * points_per_tile_);
  }

  Index get_direct_point(Index direct_index) const {
    return table_ ? uncovered_indices_[direct_index] : direct_index;
  }
  Index get_tile_point(Index tile, int lane) const {
    return get_direct_point(tile * points_per_tile_ + lane);
  }

  const T* get_bias(const Points<T>& points, Index i) const {
    return points.bias ? points.bias + points.get_row(i) * field_.first_layer_width() : nullptr;
  }

  // Returns lines for the context rows that have enough points for panels, if there are any.
  std::optional<CellLines> build_dense_lines(const Points<T>& points) const {
    if (!points.bias) return CellLines(*constants_, {}, 0, points.count);
    if (!points.has_shared_rows()) return {};
    std::vector<Index> counts(points.row_count,
                              points.row_indices ? 0 : points.count / points.row_count);
    std::vector<Index> rows;
    for (Index i = 0; points.row_indices && i < points.count; ++i) ++counts[points.row_indices[i]];
    Index dense_point_count = 0;
    for (Index row = 0; row < points.row_count && rows.size() < CellLines::kMaxRowCount; ++row) {
      const int width = field_.first_layer_width();
      if (counts[row] < config_.min_points_per_panel) continue;
      if (!field_.kernels().are_all_finite(points.bias + row * width, width)) continue;
      rows.push_back(row);
      dense_point_count += counts[row];
    }
    if (rows.empty()) return {};
    return CellLines(*constants_, std::move(rows), points.row_count, dense_point_count);
  }

  void sum_bias_partials(const Points<T>& points, Index panel_count, const T* bias_partials,
                         T* grad_bias) const {
    const Index width = field_.first_layer_width();
    std::fill_n(grad_bias, points.row_count * width, T(0));
    for (Index i = 0; i < panel_count + direct_count_; ++i) {
      const Index row = i < panel_count ? table_->get_context_row(i)
                                        : points.get_row(get_direct_point(i - panel_count));
      for (Index j = 0; j < width; ++j) grad_bias[row * width + j] += bias_partials[i * width + j];
    }
  }

  void solve_panels(const Points<T>& points, const Outputs<T>& outputs, bool record_tape,
                    int thread_count) {
    std::optional<CellLines> lines = build_dense_lines(points);
    if (!lines) return;
    auto panels = PanelFitter<T>(field_, *constants_, config_, *lines, points, thread_count)
                      .fit_panels(record_tape, thread_count);
    if (panels.empty()) return;
    table_.emplace(field_.kernels(), std::move(*lines), std::move(panels));
    uncovered_indices_ =
        table_->evaluate(points, outputs.z, outputs.logdet, outputs.attempt_counts, thread_count);
    direct_count_ = uncovered_indices_.size();
    if (outputs.status) std::fill_n(outputs.status, points.count, kSolved);
  }

  Status solve_tile(TileSolver<T>& solver, Index tile, const Points<T>& points,
                    const Outputs<T>& outputs, std::vector<Step<T>>* tape) {
    constexpr T kNaN = std::numeric_limits<T>::quiet_NaN();
    const int size = get_tile_size(tile);
    Path paths[kTileSize];
    const T* bias[kTileSize];
    for (int lane = 0; lane < size; ++lane) {
      const Index i = get_tile_point(tile, lane);
      bias[lane] = get_bias(points, i);
      const bool is_bias_finite =
          !bias[lane] || field_.kernels().are_all_finite(bias[lane], field_.first_layer_width());
      paths[lane].state[kZ] = is_bias_finite ? points.x[i] : kNaN;
      if (!std::isfinite(paths[lane].state[kZ])) paths[lane].status = kNonFiniteInput;
    }
    if (tape) tape->clear();
    solver.solve(paths, size, config_.shared_step_group_size, bias, tape);
    if (tape) tile_tapes_[tile].steps = *tape;  // a copy has no spare capacity
    Status failure = kSolved;
    for (int lane = 0; lane < size; ++lane) {
      const Index i = get_tile_point(tile, lane);
      const Path& path = paths[lane];
      const bool has_failed = path.status > kNonFiniteInput;
      if (has_failed) failure = path.status;
      if (tape) tile_tapes_[tile].is_solved[lane] = path.status == kSolved;
      outputs.z[i] = has_failed ? kNaN : path.state[kZ];
      outputs.logdet[i] = path.status == kSolved ? path.state[kLogdet] : kNaN;
      if (!outputs.status) continue;
      outputs.status[i] = path.status;
      outputs.attempt_counts[i] = path.attempt_count;
      if (!outputs.aux) continue;
      outputs.aux[i] = path.state[kAux];
      outputs.aux_slope[i] = path.state[kAuxSlope];
    }
    return failure;
  }

  template <class Backpropagate, class InitBiasPartial>
  void backpropagate_direct_tile(Index tile, const Points<T>& points,
                                 const Cotangents<T>& cotangents,
                                 const Backpropagate& backpropagate,
                                 const InitBiasPartial& init_bias_partial) const {
    const int size = get_tile_size(tile);
    PathCotangent<T> paths[kTileSize];
    for (int lane = 0; lane < size; ++lane) {
      const Index i = get_tile_point(tile, lane);
      T* const grad_bias = init_bias_partial(tile * points_per_tile_ + lane);
      if (tile_tapes_[tile].is_solved[lane]) {
        paths[lane] = {cotangents.z[i], cotangents.logdet[i], get_bias(points, i), grad_bias};
      }
    }
    backpropagate(tile_tapes_[tile].steps, paths);
    for (int lane = 0; cotangents.x && lane < size; ++lane) {
      cotangents.x[get_tile_point(tile, lane)] = paths[lane].z;
    }
  }

  const std::shared_ptr<const MethodConstants> constants_;
  const SolverConfig config_;
  Field<T> field_;
  std::optional<PanelTable<T>> table_;
  std::vector<Index> uncovered_indices_;  // the indices of the direct points, if there is a table
  Index direct_count_ = 0, points_per_tile_ = kTileSize;
  std::vector<TileTape> tile_tapes_;
};

}  // namespace ppfkit
