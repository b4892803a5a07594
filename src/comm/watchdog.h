// A time limit for collectives that run on a GPU. NCCL waits for a frozen peer for ever, and the thread
// that queued the work may by then be stuck in any CUDA call. So an event is recorded behind each collective, and
// another thread watches those events. It ends the job if the oldest one takes too long.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "kernels/cuda/check.h"
#include "src/base/host.h"
#include "src/comm/group.h"

class Watchdog {
 public:
  // `fault` returns the text of an error that the library has noticed by itself, or nothing.
  Watchdog(const Group& group, int gpu_index, std::function<std::string()> fault)
      : group_(group), fault_(std::move(fault)), thread_([=, this] { patrol(gpu_index); }) {}

  ~Watchdog() {
    locked([&] { finished_ = true; });
    wake_.notify_one();
    thread_.join();
  }

  // Watches `queue`, which may itself block, and then the work that it put on the stream.
  void watch(const char* collective, cudaStream_t stream, const std::function<void()>& queue) {
    locked([&] {
      if (pending_.empty()) waited_ = {};
      pending_.push_back({collective, nullptr});
    });
    OwnedEvent done = make_cuda_event();
    queue();
    CHECK(cudaEventRecord(done.get(), stream));
    locked([&] { pending_.back().done = std::move(done); });
  }

 private:
  struct Pending {
    const char* collective;
    OwnedEvent done;  // This is null while the collective is being queued.
  };

  void locked(const std::function<void()>& work) {
    const std::lock_guard lock(mutex_);
    work();
  }

  void patrol(int gpu_index) {
    cudaSetDevice(gpu_index);
    std::unique_lock lock(mutex_);
    while (!wake_.wait_for(lock, std::chrono::milliseconds(100), [&] { return finished_; })) {
      while (!pending_.empty() && pending_[0].done && cudaEventQuery(pending_[0].done.get()) != cudaErrorNotReady) {
        pending_.pop_front();
        waited_ = {};
      }
      if (pending_.empty()) continue;
      const std::string collective = cat("NCCL ", pending_[0].collective), fault = fault_();
      if (!fault.empty()) abort_job(cat("on rank ", group_.job.rank(), ", the ", collective, " failed: ", fault));
      if (waited_.seconds() > group_.timeout) group_.give_up(collective.c_str());
    }
  }

  const Group& group_;
  const std::function<std::string()> fault_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<Pending> pending_;
  WaitClock waited_;  // Since the oldest pending collective became the oldest.
  bool finished_ = false;
  std::thread thread_;
};
