// What the trainer needs from a processor: memory, two streams, events, and the operations.
//
// A stream is a queue of work, as in CUDA. It runs in order, perhaps long after the work was queued. There are two, so
// that the next block's weights can travel on one while this block computes on the other. They know nothing of each
// other, except through events: one stream records an event, and the other waits for it before it goes on.
#pragma once

#include <functional>
#include <memory>

#include "kernels/ops.h"

enum class Stream { compute, comm };

// A point in a stream's work. The device that created it owns it.
struct Event {
  int id = -1;
};

// Memory that frees itself. It is aligned to 256 bytes, and not cleared.
using Allocation = std::unique_ptr<void, void (*)(void*)>;
constexpr i64 allocation_alignment = 256;

// A piece of work that is about to be queued: an operation, a collective or a wait.
struct Work {
  const char* name;
  Stream stream;
  const Op* op = nullptr;
  bool is_wait = false;
};

class Device {
 public:
  virtual ~Device() = default;

  // Queues an operation. Only AddGradients and SumSquares may run on the communication stream.
  void run(const Op& op, Stream stream = Stream::compute) {
    observer({.name = name_of(op), .stream = stream, .op = &op}, [&] { queue_op(op, stream); });
  }
  // Makes the stream's later work wait for the event, as that was last recorded before this call.
  void wait(Stream stream, Event event) {
    observer({.name = "waiting", .stream = stream, .is_wait = true}, [&] { queue_wait(stream, event); });
  }
  // Whoever wants to time the work puts a function here, which must call `queue`.
  std::function<void(const Work&, const std::function<void()>& queue)> observer = [](auto&, auto& queue) { queue(); };

  virtual bool is_host() const = 0;    // Can the host use this device's memory directly?
  virtual void admit_this_thread() {}  // A thread other than the one that opened the device calls this first.
  virtual Allocation allocate(i64 bytes) = 0;
  virtual Allocation allocate_host(i64 bytes) = 0;  // Host memory that copy() can reach without blocking.
  virtual void set_workspace(Tensor bytes) = 0;     // Scratch for the compute stream's operations.

  virtual void fill(Tensor to, unsigned char byte, Stream stream = Stream::compute) = 0;
  virtual void copy(void* to, const void* from, i64 bytes, Stream stream) = 0;  // Either side may be the host's.
  virtual void call_on_host(std::function<void()> task) = 0;                    // In the communication stream.

  virtual Event create_event(bool timed = false) = 0;
  virtual void record(Event event, Stream stream) = 0;
  virtual void synchronize(Stream stream) = 0;                 // Blocks the host until the stream is empty.
  virtual double seconds_between(Event start, Event end) = 0;  // Two timed events that have both happened.

  // Blocking copies, after the compute stream's work so far.
  void upload(Tensor to, const void* from) {
    copy(to.data, from, to.bytes(), Stream::compute);
    synchronize(Stream::compute);
  }
  void download(void* to, Tensor from) {
    copy(to, from.data, from.bytes(), Stream::compute);
    synchronize(Stream::compute);
  }

 private:
  virtual void queue_op(const Op& op, Stream stream) = 0;
  virtual void queue_wait(Stream stream, Event event) = 0;
};
