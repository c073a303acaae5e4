// The inner loop of a gap's mean, as ppfkit/distributions/gap/statistics.py defines it. The gap is
// approximated by a step function of z. Each component needs a weighted sum of that function's
// second antiderivative over the quadrature nodes.
#pragma once

#include <algorithm>
#include <vector>

#include "head/clock.h"

namespace ppfkit {

// Counts the breakpoints below a value. A table of uniform buckets gives a starting point within
// one or two of the result.
class BreakpointIndex {
 public:
  BreakpointIndex(const double* breakpoints, int count)
      : breakpoints_(breakpoints), count_(count), below_counts_(kBucketCount) {
    for (int bucket = 1, below_count = 0; bucket < kBucketCount; ++bucket) {
      while (below_count < count &&
             breakpoints[below_count] < bucket / kBucketsPerUnit - kHalfRange) {
        ++below_count;
      }
      below_counts_[bucket] = below_count;
    }
  }

  int count_below(double z) const {
    const double bucket = (z + kHalfRange) * kBucketsPerUnit;
    if (!(bucket >= 1 && bucket < kBucketCount)) {
      return std::lower_bound(breakpoints_, breakpoints_ + count_, z) - breakpoints_;
    }
    int below_count = below_counts_[int(bucket)];
    below_count += (below_count < count_) & (breakpoints_[std::min(below_count, count_ - 1)] < z);
    while (below_count < count_ && breakpoints_[below_count] < z) ++below_count;
    return below_count;
  }

 private:
  static constexpr double kHalfRange = 24, kBucketsPerUnit = 512;
  static constexpr int kBucketCount = 2 * kHalfRange * kBucketsPerUnit;
  const double* const breakpoints_;
  const int count_;
  std::vector<int> below_counts_;
};

// Prefix sums of increment * breakpoint^k, for k = 0, 1, 2, over a range of the steps.
class StepFunction {
 public:
  // From step `step_index` on, a single increment up to the limit replaces the remaining steps.
  struct Truncation {
    int step_index;
    double increment, breakpoint;
  };

  StepFunction(const double* breakpoints, int step_count)
      : breakpoints_(breakpoints), step_count_(step_count), sums_(step_count + 1) {}

  // Steps before `first` are merged into one. To their right, this changes the second
  // antiderivative by a linear function, on which the quadrature rule is zero. Levels are capped at
  // `limit`.
  template <class Level>
  void compute_sums(int first, int end, double limit, Level&& get_level) {
    Sums sums = {};
    first_ = end_ = std::max(first - 1, 0);
    sums_[end_] = sums;
    while (end_ < end && sums.level != limit) {
      const double level = std::min(get_level(end_), limit), breakpoint = breakpoints_[end_];
      const double moment = (level - sums.level) * breakpoint;
      sums = {level, sums.first_moment + moment, sums.second_moment + moment * breakpoint};
      sums_[++end_] = sums;
    }
  }

  Truncation get_no_truncation() const { return {end_, 0, 0}; }

  // Requires sums that cover all the steps.
  Truncation find_truncation(double limit) const {
    const auto is_below_limit = [=](const Sums& sums) { return sums.level < limit; };
    const int step_index =
        std::partition_point(sums_.begin() + 1, sums_.end(), is_below_limit) - sums_.begin() - 1;
    return step_index == step_count_
               ? get_no_truncation()
               : Truncation{step_index, limit - sums_[step_index].level, breakpoints_[step_index]};
  }

  double integrate_twice(const BreakpointIndex& index, const Truncation& truncation,
                         double z) const {
    const Sums& sums = sums_[std::clamp(index.count_below(z), first_, truncation.step_index)];
    const double excess = std::max(z - truncation.breakpoint, 0.0);
    return (0.5 * sums.level * z - sums.first_moment) * z +
           0.5 * (sums.second_moment + truncation.increment * excess * excess);
  }

 private:
  struct Sums {
    double level, first_moment, second_moment;
  };

  const double* const breakpoints_;
  const int step_count_;
  std::vector<Sums> sums_;
  int first_ = 0, end_ = 0;
};

// Returns the midpoint of the grid cell that contains `gap`, as in
// ppfkit/distributions/gap/discretized.py. A `step` of zero means no grid.
inline double round_to_cell_midpoint(double gap, double step, double phase) {
  if (!step) return gap;
  const double center = floor_nonnegative((gap - phase) / step + 1.5) * step - step + phase;
  return std::max(center, (center + step / 2) / 2);
}

}  // namespace ppfkit
