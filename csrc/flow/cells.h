// Divides the real line into cells, in increasing order. A panel is a range of cells.
#pragma once

#include <cmath>
#include <cstring>

#include "common/parallel.h"
#include "flow/method.h"
#include "flow/points.h"

namespace ppfkit {

// A cell's index is the leading bits of the float |x| + core_radius. Each octave has 2^bits cells.
class CellGrid {
 public:
  CellGrid(const MethodConstants& constants, int bits)
      : core_radius_(constants.core_radius),
        shift_(23 - bits),
        cells_per_side_(constants.octave_count << bits) {}

  // Bounded cells have indices 1 to size() - 2. The two end cells hold all values beyond those, and
  // NaN.
  int size() const { return 2 * cells_per_side_ + 2; }
  int cells_per_octave() const { return 1 << (23 - shift_); }

  int find_cell(float x) const {
    const int32_t offset =
        (get_bits(std::abs(x) + core_radius_) & INT32_MAX) - get_bits(core_radius_);
    return cells_per_side_ + 1 +
           (std::min(offset >> shift_, cells_per_side_) ^ (get_bits(x) >> 31));
  }

  double get_lower_edge(int cell) const {
    const int offset = cell - cells_per_side_ - 1;
    const int32_t bits = get_bits(core_radius_) + (std::abs(offset) << shift_);
    float edge;
    std::memcpy(&edge, &bits, sizeof edge);
    return std::copysign(double{edge} - core_radius_, offset);
  }

 private:
  static int32_t get_bits(float x) {
    int32_t bits;
    std::memcpy(&bits, &x, sizeof bits);
    return bits;
  }

  float core_radius_;
  int shift_, cells_per_side_;
};

struct CellRange {
  int first, end;
};

// Each context row that gets panels has its own copy of the grid, called a line, and cell indices
// run through the lines consecutively. Without context there is one line. With context, line 0
// takes the points of all rows that get no panels.
class CellLines {
 public:
  // `rows` are the context rows that get a line, and `point_count` is their total number of points.
  CellLines(const MethodConstants& constants, std::vector<Index> rows, Index total_row_count,
            Index point_count)
      : grid_(constants, choose_cell_bits(point_count / std::max<Index>(rows.size(), 1))),
        rows_(std::move(rows)),
        first_cells_(total_row_count) {
    for (size_t i = 0; i < rows_.size(); ++i) first_cells_[rows_[i]] = (i + 1) * grid_.size();
  }

  static constexpr size_t kMaxRowCount = 1 << 18;  // so that a cell index fits in 32 bits

  const CellGrid& grid() const { return grid_; }
  int first_line() const { return rows_.empty() ? 0 : 1; }
  int end_line() const { return rows_.size() + 1; }
  int cell_count() const { return end_line() * grid_.size(); }
  Index get_context_row(int cell) const { return rows_[cell / grid_.size() - 1]; }

  template <class T>
  void find_cells(const Points<T>& points, Index first, int size, int32_t* cells) const {
    const CellGrid grid = grid_;
    for (int i = 0; i < size; ++i) cells[i] = grid.find_cell(points.x[first + i]);
    if (points.row_indices) {
      for (int i = 0; i < size; ++i) cells[i] += first_cells_[points.row_indices[first + i]];
    } else if (points.bias) {
      for (Index i = 0, row = points.get_row(first); i < size; ++i) {
        cells[i] += first_cells_[row];
        if (++row == points.row_count) row = 0;
      }
    }
  }

 private:
  // Finer cells would cost more to count than narrower panels could save.
  static int choose_cell_bits(Index point_count) {
    return std::clamp(std::ilogb(point_count) - 6, 5, 12);
  }

  CellGrid grid_;
  std::vector<Index> rows_;
  std::vector<int32_t> first_cells_;  // the first cell of each row's line
};

// Counts the points in any range of cells.
class CellHistogram {
 public:
  template <class T>
  CellHistogram(const CellLines& lines, const Points<T>& points, int thread_count)
      : prefix_counts_(lines.cell_count() + 1) {
    constexpr int kBlockSize = 256;
    const Index point_count = points.count;
    const Index task_count = std::min<Index>(thread_count, ceil_div(point_count, 1 << 14));
    const Index chunk_size = ceil_div(point_count, task_count);
    std::vector<std::vector<Index>> partial_counts(task_count);
    parallel_for(thread_count, task_count, [&](Index task) {
      std::vector<Index>& counts = task ? partial_counts[task] : prefix_counts_;
      counts.resize(prefix_counts_.size());
      const Index end = std::min(point_count, (task + 1) * chunk_size);
      for (Index first = task * chunk_size; first < end; first += kBlockSize) {
        const int size = std::min<Index>(kBlockSize, end - first);
        int32_t cells[kBlockSize];
        lines.find_cells(points, first, size, cells);
        for (int i = 0; i < size; ++i) ++counts[cells[i] + 1];
      }
    });
    for (const std::vector<Index>& counts : partial_counts) {
      for (size_t i = 0; i < counts.size(); ++i) prefix_counts_[i] += counts[i];
    }
    for (size_t i = 1; i < prefix_counts_.size(); ++i) prefix_counts_[i] += prefix_counts_[i - 1];
  }

  Index count_points(CellRange range) const {
    return prefix_counts_[range.end] - prefix_counts_[range.first];
  }

  // Removes the empty cells at both ends. The range must hold at least one point.
  CellRange trim(CellRange range) const {
    const auto begin = prefix_counts_.begin();
    return {
        int(std::upper_bound(begin, prefix_counts_.end(), prefix_counts_[range.first]) - begin) - 1,
        int(std::lower_bound(begin, prefix_counts_.end(), prefix_counts_[range.end]) - begin)};
  }

 private:
  std::vector<Index> prefix_counts_;  // the number of points in all earlier cells
};

}  // namespace ppfkit
