// The CPU as a Device, with the same two streams that a GPU has.
//
// The compute stream is the calling thread, so its work is done by the time the call returns. The communication stream
// is one worker thread with a queue, which lets a gather run while a block computes. An event on that stream is simply
// a count: it has happened once the worker has finished that many tasks.
#include "kernels/cpu/device.h"

#include <sys/mman.h>

#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <thread>

#include "kernels/cpu/backend.h"
#include "kernels/cpu/large_copy.h"
#include "kernels/error.h"

namespace cpu {

float* scratch(i64 count, Use use) {
  thread_local std::vector<float> blocks[2];
  std::vector<float>& block = blocks[static_cast<int>(use)];
  block.resize(std::max<size_t>(block.size(), count + allocation_alignment / sizeof(float)));
  void* start = block.data();
  size_t space = block.size() * sizeof(float);
  return static_cast<float*>(std::align(allocation_alignment, count * sizeof(float), start, space));
}

namespace {

// A thread that runs the tasks of a queue in order. An empty task ends it.
class Worker {
 public:
  ~Worker() {
    push(nullptr);
    thread_.join();
  }

  void push(std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    queue_.push_back(std::move(task));
    ++pushed_;
    changed_.notify_all();
  }

  i64 pushed() const { return pushed_; }

  void wait_until_done(i64 tasks) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return done_ >= tasks; });
  }

 private:
  void work() {
    std::unique_lock lock(mutex_);
    for (;;) {
      changed_.wait(lock, [&] { return !queue_.empty(); });
      const std::function<void()> task = std::move(queue_.front());
      queue_.pop_front();
      if (!task) return;
      lock.unlock();
      task();
      lock.lock();
      ++done_;
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  i64 pushed_ = 0;
  i64 done_ = 0;
  std::thread thread_{[this] { work(); }};  // Last, so that it starts when all the rest exists.
};

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(int threads) : compute_team_(threads) {}

  bool is_host() const override { return true; }
  void set_workspace(Tensor) override {}  // The threads keep their own scratch.
  Allocation allocate_host(i64 bytes) override { return allocate(bytes); }

  Allocation allocate(i64 bytes) override {
    constexpr i64 huge_page = 2 << 20;
    const i64 alignment = bytes >= 8 * huge_page ? huge_page : allocation_alignment;
    void* memory = std::aligned_alloc(alignment, round_up(std::max<i64>(bytes, 1), alignment));
    if (!memory) throw Error("the system refused ", bytes, " bytes of memory. --plan shows what the run needs.");
#ifdef MADV_HUGEPAGE
    // With 4 KB pages, nearly every row of a matrix needs its own address translation. Linux may ignore the advice.
    if (alignment == huge_page) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
    return {memory, std::free};
  }

  void queue_op(const Op& op, Stream stream) override {
    Team* team = stream == Stream::compute ? &compute_team_ : &comm_team_;
    submit(stream, [=] { std::visit([&](const auto& arguments) { cpu::run(*team, arguments); }, op); });
  }
  void fill(Tensor to, unsigned char byte, Stream stream) override {
    submit(stream, [=] { std::memset(to.data, byte, to.bytes()); });
  }
  void copy(void* to, const void* from, i64 bytes, Stream stream) override {
    if (stream == Stream::compute && bytes > large_copy_block) return large_copy(compute_team_, to, from, bytes);
    submit(stream, [=] { std::memcpy(to, from, bytes); });
  }
  void call_on_host(std::function<void()> task) override { worker_.push(std::move(task)); }

  Event create_event(bool timed) override {
    events_.push_back({timed});
    return {static_cast<int>(events_.size()) - 1};
  }
  void record(Event event, Stream stream) override {
    Mark* mark = &events_[event.id];
    if (mark->timed) submit(stream, [=] { mark->time = std::chrono::steady_clock::now(); });
    mark->tasks_before = stream == Stream::comm ? worker_.pushed() : 0;
  }
  void queue_wait(Stream stream, Event event) override {
    // The worker never has to wait: whatever was computed before a task was queued is already done.
    if (stream == Stream::compute) worker_.wait_until_done(events_[event.id].tasks_before);
  }
  double seconds_between(Event start, Event end) override {
    return std::chrono::duration<double>(events_[end.id].time - events_[start.id].time).count();
  }
  void synchronize(Stream stream) override {
    if (stream == Stream::comm) worker_.wait_until_done(worker_.pushed());
  }

 private:
  // What an Event stands for.
  struct Mark {
    bool timed;
    i64 tasks_before = 0;  // How many of the worker's tasks must be done before the event has happened.
    std::chrono::steady_clock::time_point time = {};
  };

  template <class Task>
  void submit(Stream stream, const Task& task) {
    if (stream == Stream::compute) {
      task();
    } else {
      worker_.push(task);
    }
  }

  Team compute_team_;
  Team comm_team_{1};        // Only the worker itself.
  std::deque<Mark> events_;  // A deque, because the worker holds pointers into it.
  Worker worker_;
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Device> make_cpu_device(int threads) {
  // Linking with -ffast-math, or loading a library that was, sets the processor to treat tiny numbers as zero. This
  // undoes that for the calling thread, and the threads that it starts inherit the setting.
  std::fesetenv(FE_DFL_ENV);
  return std::make_unique<cpu::CpuDevice>(threads);
}

bool cpu_fuses() { return cpu::can_fuse; }
std::string cpu_arithmetic(Type type) {
  return cat("CPU arithmetic ", cpu_arithmetic_version(type), cpu_fuses() ? "" : " unfused");
}
