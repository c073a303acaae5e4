// Operational time under a periodic rate, as ppfkit/distributions/clock.py defines it. Time is
// measured in bins. The work consists of table lookups, which SIMD would not speed up.
#pragma once

#include <cmath>

#include "common/parallel.h"

namespace ppfkit {

constexpr double kIntegerThreshold = 0x1p52;  // every double of at least this value is an integer

// For x >= 0. The baseline instruction set has no floor instruction.
inline double floor_nonnegative(double x) { return x < kIntegerThreshold ? double(int64_t(x)) : x; }

class Clock {
 public:
  Clock(const double* rates, int bin_count)
      : bin_count_(bin_count), cumulative_rates_(1), bucket_bins_(2 * bin_count * kBucketsPerBin) {
    for (int bin = 0; bin < 2 * bin_count; ++bin) {
      rates_.push_back(rates[bin % bin_count]);
      log_rates_.push_back(bin < bin_count ? std::log(rates[bin]) : log_rates_[bin - bin_count]);
      cumulative_rates_.push_back(cumulative_rates_.back() + rates_.back());
    }
    for (int bucket = 0, bin = 0; bucket < 2 * bin_count * kBucketsPerBin; ++bucket) {
      while (bin < 2 * bin_count - 1 && cumulative_rates_[bin + 1] * kBucketsPerBin <= bucket) {
        ++bin;
      }
      bucket_bins_[bucket] = bin;
    }
  }

  // A time span: `head` of its first bin, then whole bins and whole periods, then `tail` of its
  // last bin.
  struct Span {
    int first_bin, last_bin, end_bin;  // last_bin > first_bin; end_bin is one of the two
    double head, periods, tail;        // all in bins
  };

  Span decompose_span(double start, double length) const {
    const auto [first_bin, remaining_time] = locate_start(start);
    const double excess = length < remaining_time ? 0 : length - remaining_time;
    const double whole_bins = floor_nonnegative(excess);
    const double partial_period = wrap_to_period(whole_bins);
    const int last_bin = first_bin + 1 + int(partial_period);
    return {first_bin,
            last_bin,
            length < remaining_time ? first_bin : last_bin,
            length < remaining_time ? length : remaining_time,
            whole_bins - partial_period,
            excess - whole_bins};
  }

  // Sums bin by bin, so that a short gap does not suffer cancellation.
  double compute_operational_time(const Span& span) const {
    const double interior =
        cumulative_rates_[span.last_bin] - cumulative_rates_[span.first_bin + 1] + span.periods;
    return rates_[span.first_bin] * span.head + interior + rates_[span.last_bin] * span.tail;
  }

  double get_rate(int bin) const { return rates_[bin]; }
  double get_log_rate(int bin) const { return log_rates_[bin]; }

  // A start time, from which lengths are measured.
  struct Origin {
    int first_bin;
    double remaining_time, remaining_operational_time;  // of first_bin
  };

  Origin get_origin(double start) const {
    const auto [first_bin, remaining_time] = locate_start(start);
    return {first_bin, remaining_time, rates_[first_bin] * remaining_time};
  }

  double compute_length(const Origin& origin, double operational_time) const {
    const double excess = operational_time - origin.remaining_operational_time;
    if (excess < 0) return operational_time / rates_[origin.first_bin];
    const double partial_period = wrap_to_period(excess);
    const double end_time = cumulative_rates_[origin.first_bin + 1] + partial_period;
    const int last_bin = find_bin(end_time);
    return origin.remaining_time + (excess - partial_period) + (last_bin - origin.first_bin - 1) +
           (end_time - cumulative_rates_[last_bin]) / rates_[last_bin];
  }

  // The gradient is accumulated for two periods' rates, followed by their cumulative sums.
  int gradient_buffer_size() const { return 4 * bin_count_ + 1; }

  void accumulate_gradient(const Span& span, double grad_time, double grad_log_rate,
                           double* sums) const {
    sums[span.first_bin] += grad_time * span.head;
    sums[span.last_bin] += grad_time * span.tail;
    sums[span.end_bin] += grad_log_rate / rates_[span.end_bin];
    // Returning here avoids adding and then subtracting a large number.
    if (span.last_bin == span.first_bin + 1) return;
    sums[2 * bin_count_ + span.last_bin] += grad_time;
    sums[2 * bin_count_ + span.first_bin + 1] -= grad_time;
  }

  void store_gradient(const double* sums, double* grad_rates) const {
    std::fill_n(grad_rates, bin_count_, 0.0);
    double suffix_sum = 0;
    for (int bin = 2 * bin_count_ - 1; bin >= 0; --bin) {
      suffix_sum += sums[2 * bin_count_ + bin + 1];
      grad_rates[bin % bin_count_] += sums[bin] + suffix_sum;
    }
  }

 private:
  static constexpr int kBucketsPerBin = 2;  // at the mean rate

  // Returns the last bin that starts at or before `operational_time`.
  int find_bin(double operational_time) const {
    const double bucket = operational_time * kBucketsPerBin;
    int bin = bucket >= 0 && bucket < bucket_bins_.size() ? bucket_bins_[int(bucket)] : 0;
    while (bin < 2 * bin_count_ - 1 && cumulative_rates_[bin + 1] <= operational_time) ++bin;
    return bin;
  }

  // Returns x modulo the period. The result is in [0, bin_count_) even for NaN or infinite x.
  double wrap_to_period(double x) const {
    const double remainder =
        x < bin_count_ ? x : x - bin_count_ * floor_nonnegative(x / bin_count_);
    return remainder >= 0 && remainder < bin_count_ ? remainder : 0;
  }

  // Returns the bin that contains `start`, and the time from `start` to the end of that bin.
  std::pair<int, double> locate_start(double start) const {
    const double edge = start >= 0 ? floor_nonnegative(start) : start;
    return {int(wrap_to_period(edge)), edge + 1 - start};
  }

  const int bin_count_;
  std::vector<double> rates_, log_rates_, cumulative_rates_;  // over two periods
  std::vector<int> bucket_bins_;  // the bin at each uniform step of operational time
};

}  // namespace ppfkit
