// The threads that share an operation's work.
//
// A kernel cuts its work into numbered tasks, and one thread does a whole task. Where a sum is cut, the tensors' shapes
// alone decide. So the number of threads changes who computes a value, but never its bits.
//
// No task belongs to a thread. The caller starts on the tasks at once, and each helper takes some when it gets a core.
// This matters when other programs are running: a usual parallel loop cannot end until every one of its threads has
// been scheduled, but here a helper that never arrives is not missed.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <thread>
#include <vector>

#include "kernels/tensor.h"

namespace cpu {

class Team {
 public:
  explicit Team(int threads);  // The caller counts as one of them.
  ~Team();
  int threads() const { return threads_; }

  // Calls task(0) to task(total - 1), in any order, and returns when all are done. If a task throws, so does this.
  void each(i64 total, const std::function<void(i64)>& task);

 private:
  Team() = default;
  void take_tasks();
  void help();

  // The job in hand. A thread may read these only while it holds unfinished tasks, which keeps the job from ending.
  const std::function<void(i64)>* task_ = nullptr;
  i64 total_ = 0;
  std::exception_ptr error_;  // Written by the thread that sets `failed_`.

  std::atomic<i64> untaken_ = 0, unfinished_ = 0;          // Tasks.
  std::atomic<unsigned> jobs_begun_ = 0, jobs_ended_ = 0;  // Helpers sleep on the first, the caller on the second.
  std::atomic<bool> failed_ = false, closing_ = false;
  int threads_ = 1;
  std::vector<std::thread> helpers_;
};

}  // namespace cpu
