// Interpolates points from converged panels, and accumulates their cotangents onto the panels'
// nodes.
#pragma once

#include "flow/adjoint.h"
#include "flow/panel_fit.h"

namespace ppfkit {

template <class T>
class PanelTable {
 public:
  PanelTable(const FlowKernels<T>& kernels, CellLines lines, std::vector<Panel<T>> panels)
      : kernels_(kernels),
        lines_(std::move(lines)),
        panels_(std::move(panels)),
        cell_to_table_row_(lines_.cell_count()),
        affine_maps_(panels_.size() + 1) {
    for (size_t i = 0; i < panels_.size(); ++i) {
      const Panel<T>& panel = panels_[i];
      std::fill(&cell_to_table_row_[panel.cells.first], &cell_to_table_row_[panel.cells.end],
                i + 1);
      affine_maps_[i + 1] = {T(panel.center), T(1 / panel.radius)};
    }
  }

  const std::vector<Panel<T>>& panels() const { return panels_; }
  Index get_context_row(Index panel) const {
    return lines_.get_context_row(panels_[panel].cells.first);
  }

  // Returns the indices of the points that no panel covers. `attempt_counts` may be null.
  std::vector<Index> evaluate(const Points<T>& points, T* z, T* logdet, int32_t* attempt_counts,
                              int thread_count) const {
    const AlignedBuffer<T> series = build_table([](const Panel<T>& panel, T* row) {
      std::copy_n(panel.series[kZ], kNodeCount, row);
      std::copy_n(panel.series[kLogdet], kNodeCount, row + kNodeCount);
    });
    std::vector<std::vector<Index>> uncovered_by_task(count_tasks(points));
    parallel_for(thread_count, uncovered_by_task.size(), [&](Index task) {
      for_each_block(points, task, [&](const Block& block) {
        kernels_.evaluate_series(series.data(), block.table_rows, block.u, block.size,
                                 z + block.first, logdet + block.first);
        for (int i = 0; (attempt_counts || !block.is_covered) && i < block.size; ++i) {
          if (!block.table_rows[i]) {
            uncovered_by_task[task].push_back(block.first + i);
          } else if (attempt_counts) {
            attempt_counts[block.first + i] = panels_[block.table_rows[i] - 1].attempt_count;
          }
        }
      });
    });
    std::vector<Index> uncovered;
    for (const std::vector<Index>& indices : uncovered_by_task) {
      uncovered.insert(uncovered.end(), indices.begin(), indices.end());
    }
    return uncovered;
  }

  // dz/dx is computed as exp(logdet), which keeps its relative accuracy where the flow contracts.
  void compute_input_gradient(const Points<T>& points, const T* grad_z, const T* grad_logdet,
                              T* grad_x, int thread_count) const {
    const AlignedBuffer<T> series = build_table([](const Panel<T>& panel, T* row) {
      std::copy_n(panel.series[kLogdet], kNodeCount, row);
      double slope[kNodeCount + 1] = {};
      for (int k = kNodeCount - 1; k > 0; --k) {
        slope[k - 1] = slope[k + 1] + 2 * k * panel.series[kLogdet][k] / panel.radius;
      }
      slope[0] /= 2;
      std::copy_n(slope, kNodeCount, row + kNodeCount);
    });
    parallel_for(thread_count, count_tasks(points), [&](Index task) {
      for_each_block(points, task, [&](const Block& block) {
        T logdet[kBlockSize], slope[kBlockSize];
        kernels_.evaluate_series(series.data(), block.table_rows, block.u, block.size, logdet,
                                 slope);
        for (int i = 0; i < block.size; ++i) {
          const Index point = block.first + i;
          grad_x[point] = grad_z[point] * std::exp(logdet[i]) + grad_logdet[point] * slope[i];
        }
      });
    });
  }

  // Returns kNodeCount cotangents for each panel, in panel order.
  std::vector<PathCotangent<T>> compute_node_cotangents(const MethodConstants& constants,
                                                        const Points<T>& points, const T* grad_z,
                                                        const T* grad_logdet,
                                                        int thread_count) const {
    const std::vector<double> moments = parallel_sum<T>(
        thread_count, count_tasks(points), affine_maps_.size() * kRowSize,
        [&](Index task, T* sums) {
          for_each_block(points, task, [&](const Block& block) {
            kernels_.accumulate_moments(sums, block.table_rows, block.u, block.size,
                                        grad_z + block.first, grad_logdet + block.first);
          });
        });
    std::vector<PathCotangent<T>> nodes(panels_.size() * kNodeCount);
    for (size_t i = 0; i < nodes.size(); ++i) {
      const double* row = &moments[(i / kNodeCount + 1) * kRowSize];
      for (int k = 0; k < kNodeCount; ++k) {
        nodes[i].z += constants.to_series[k][i % kNodeCount] * row[k];
        nodes[i].logdet += constants.to_series[k][i % kNodeCount] * row[kNodeCount + k];
      }
    }
    return nodes;
  }

 private:
  static constexpr int kBlockSize = 256, kMinTaskSize = 32 * kBlockSize, kRowSize = 2 * kNodeCount;

  struct AffineMap {
    T center, scale;
  };

  struct Block {
    Index first;
    int size;
    bool is_covered;
    int32_t table_rows[kBlockSize];
    T u[kBlockSize];  // the position in the panel, from -1 to 1
  };

  // Each task of the backward pass has separate sums for all panels, so it takes at least as many
  // points as there are sums.
  Index get_task_size() const { return round_up(affine_maps_.size() * kRowSize, kMinTaskSize); }
  Index count_tasks(const Points<T>& points) const {
    return ceil_div(points.count, get_task_size());
  }

  template <class Fill>
  AlignedBuffer<T> build_table(const Fill& fill_row) const {
    AlignedBuffer<T> series(affine_maps_.size() * kRowSize);
    std::fill_n(series.data(), kRowSize, T(0));
    for (size_t i = 0; i < panels_.size(); ++i) {
      fill_row(panels_[i], series.data() + (i + 1) * kRowSize);
    }
    return series;
  }

  template <class Body>
  void for_each_block(const Points<T>& points, Index task, const Body& body) const {
    const Index end = std::min(points.count, (task + 1) * get_task_size());
    Block block;
    for (block.first = task * get_task_size(); block.first < end; block.first += kBlockSize) {
      const int size = block.size = std::min<Index>(kBlockSize, end - block.first);
      const T* x = points.x + block.first;
      lines_.find_cells(points, block.first, size, block.table_rows);
      bool is_covered = true;
      for (int i = 0; i < size; ++i) {
        const int32_t row = block.table_rows[i] = cell_to_table_row_[block.table_rows[i]];
        block.u[i] = (x[i] - affine_maps_[row].center) * affine_maps_[row].scale;
        is_covered &= row != 0;
      }
      block.is_covered = is_covered;
      for (int i = size; i % kTileSize; ++i) block.u[i] = block.table_rows[i] = 0;
      body(block);
    }
  }

  const FlowKernels<T>& kernels_;
  const CellLines lines_;
  const std::vector<Panel<T>> panels_;
  // Row 0 of every table serves the uncovered points, so that the kernels need no branch.
  std::vector<int32_t> cell_to_table_row_;
  std::vector<AffineMap> affine_maps_;
};

}  // namespace ppfkit
