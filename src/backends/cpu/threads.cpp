#include "backends/cpu/threads.h"

// clang-tidy cannot parse GCC's <omp.h>, so it reads ATen's serial branch.
#ifdef __clang_analyzer__
#undef _OPENMP  // NOLINT(bugprone-reserved-identifier)
#endif
#include <ATen/Parallel.h>

#include <algorithm>
#include <atomic>

namespace polytrace::cpu {

int64_t workers_for(double cycles) {
  // Some ten times what it costs to start and join a thread that is already spinning.
  constexpr double kCyclesPerWorker = 50'000;
  if (cycles < 2 * kCyclesPerWorker || at::in_parallel_region()) return 1;
  return static_cast<int64_t>(std::min<double>(cycles / kCyclesPerWorker, at::get_num_threads()));
}

void share_tasks(int64_t tasks, int64_t workers, const std::function<void(int64_t, int64_t)>& run) {
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, std::min(tasks, workers), 1, [&](int64_t worker, int64_t /*end*/) {
    for (int64_t task = next++; task < tasks; task = next++) run(task, worker);
  });
}

}  // namespace polytrace::cpu
