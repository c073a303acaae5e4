// Parallel loops and aligned memory. Work is divided into tasks by its size alone, never by the
// thread count, so that results are identical at any thread count.
#pragma once

#include <algorithm>
#include <exception>
#include <memory>
#include <new>
#include <vector>

#include "common/types.h"

namespace ppfkit {

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index multiple) { return ceil_div(a, multiple) * multiple; }

// An uninitialised array that starts on a cache line.
template <class T>
class AlignedBuffer {
 public:
  explicit AlignedBuffer(Index size = 0)
      : storage_(size ? new T[size + kCacheLineBytes / sizeof(T)] : nullptr) {}
  T* data() const {
    return reinterpret_cast<T*>(
        (reinterpret_cast<uintptr_t>(storage_.get()) + kCacheLineBytes - 1) & -kCacheLineBytes);
  }

 private:
  static constexpr uintptr_t kCacheLineBytes = 64;
  std::unique_ptr<T[]> storage_;
};

template <class Body>
void parallel_for([[maybe_unused]] int thread_count, Index task_count, const Body& body) {
#if defined(_OPENMP)
  if (thread_count > 1 && task_count > 1) {
    std::exception_ptr error;  // an exception that escaped the parallel region would abort
#pragma omp parallel for num_threads(thread_count) schedule(dynamic)
    for (Index task = 0; task < task_count; ++task) {
      try {
        body(task);
      } catch (...) {
#pragma omp critical(ppfkit_error)
        error = std::current_exception();
      }
    }
    if (error) std::rethrow_exception(error);
    return;
  }
#endif
  for (Index task = 0; task < task_count; ++task) body(task);
}

// Calls body(task, sums), which accumulates into `size` zero-initialised values. Returns their
// total over all tasks, summed in task order.
template <class T, class Body>
std::vector<double> parallel_sum(int thread_count, Index task_count, Index size, const Body& body) {
  const Index chunk_size = std::min<Index>(task_count, 32 * thread_count);  // bounds memory use
  const Index stride = round_up(size, 16);
  const AlignedBuffer<T> partial_sums(chunk_size * stride);
  std::vector<double> total(size);
  for (Index first = 0; first < task_count; first += chunk_size) {
    const Index count = std::min(chunk_size, task_count - first);
    parallel_for(thread_count, count, [&](Index i) {
      std::fill_n(partial_sums.data() + i * stride, size, T(0));
      body(first + i, partial_sums.data() + i * stride);
    });
    for (Index i = 0; i < count; ++i) {
      const T* sums = partial_sums.data() + i * stride;
      for (Index j = 0; j < size; ++j) total[j] += sums[j];
    }
  }
  return total;
}

}  // namespace ppfkit
