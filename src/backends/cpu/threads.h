// PyTorch's threads for code that includes no libtorch header.
#pragma once

#include <cstdint>
#include <functional>

#include "backends/cpu/integers.h"

namespace polytrace::cpu {

// How many threads are worth waking for work that takes one of them about `cycles`.
int64_t workers_for(double cycles);

void share_tasks(int64_t tasks, int64_t workers, const std::function<void(int64_t, int64_t)>& run);

// Calls `run(task, worker)` for each task. Tasks go to whichever worker is free, so a result must
// not depend on `worker`, which is below `workers` and serves to pick scratch space.
template <class Run>
void for_each_task(int64_t tasks, int64_t workers, const Run& run) {
  if (tasks > 1 && workers > 1) {
    share_tasks(tasks, workers, std::cref(run));
  } else {
    for (int64_t task = 0; task < tasks; ++task) run(task, 0);
  }
}

// Calls `run(row)` for rows that take about `cycles` each.
template <class Run>
void for_each_row(int64_t rows, double cycles, const Run& run) {
  const int64_t workers = workers_for(static_cast<double>(rows) * cycles);
  const int64_t tasks = workers > 1 ? 4 * workers : 1;
  for_each_task(tasks, workers, [&](int64_t task, int64_t /*worker*/) {
    const Range part = Range{0, rows}.part(task, tasks);
    for (int64_t row = part.first; row < part.end(); ++row) run(row);
  });
}

}  // namespace polytrace::cpu
