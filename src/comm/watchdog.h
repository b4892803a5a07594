// A time limit for collectives that run on a GPU. NCCL waits for a frozen peer for ever, and the thread
// that queued the work may by then be stuck in any CUDA call. So another thread watches an event behind
// each collective, and ends the job if the oldest makes no progress.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "kernels/cuda/check.h"
#include "src/comm/job.h"

class Watchdog {
 public:
  // `fault` returns the text of an error that the library has noticed by itself, or null.
  Watchdog(const Group& group, int gpu_index, std::function<const char*()> fault)
      : group_(group), fault_(std::move(fault)), thread_([=, this] { patrol(gpu_index); }) {}

  ~Watchdog() {
    locked([&] { finished_ = true; });
    wake_.notify_one();
    thread_.join();
  }

  // Watches `queue`, which may itself block, and then the work that it put on the stream.
  void watch(const char* collective, cudaStream_t stream, const std::function<void()>& queue) {
    OwnedEvent done;
    locked([&] {
      if (pending_.empty()) since_ = Clock::now();
      pending_.push_back({collective, nullptr});
      if (spare_.empty()) return;
      done = std::move(spare_.back());
      spare_.pop_back();
    });
    if (!done) done = make_cuda_event();
    queue();
    CHECK(cudaEventRecord(done.get(), stream));
    locked([&] { pending_.back().done = std::move(done); });
  }

 private:
  using Clock = std::chrono::steady_clock;
  struct Pending {
    const char* collective;
    OwnedEvent done;  // Null while it is being queued.
  };

  template <class Work>
  void locked(const Work& work) {
    const std::lock_guard lock(mutex_);
    work();
  }

  void patrol(int gpu_index) {
    cudaSetDevice(gpu_index);
    std::unique_lock lock(mutex_);
    while (!wake_.wait_for(lock, std::chrono::milliseconds(100), [&] { return finished_; })) {
      while (!pending_.empty() && pending_.front().done &&
             cudaEventQuery(pending_.front().done.get()) != cudaErrorNotReady) {
        spare_.push_back(std::move(pending_.front().done));
        pending_.pop_front();
        since_ = Clock::now();
      }
      if (pending_.empty()) continue;
      const char* collective = pending_.front().collective;
      if (const char* text = fault_())
        abort_job(cat("on rank ", group_.rank(), ", the ", collective, " failed: ", text));
      if (std::chrono::duration<double>(Clock::now() - since_).count() > group_.timeout()) group_.give_up(collective);
    }
  }

  const Group& group_;
  const std::function<const char*()> fault_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<Pending> pending_;
  std::vector<OwnedEvent> spare_;
  Clock::time_point since_;  // When the oldest pending collective became the oldest.
  bool finished_ = false;
  std::thread thread_;
};
