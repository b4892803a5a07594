// Times what a device does, by standing in front of it. It always measures how long compute waits for
// communication. While tracing, it also records a span for every operation and collective.
#pragma once

#include <deque>

#include "src/comm/communicator.h"

class Timeline : public Device {
 public:
  struct Span {
    const char* name;
    Stream stream;
    double start, seconds;  // From the start of the trace.
  };

  explicit Timeline(Device& device) : device_(device), origin_(device.create_event(true)) {}

  // Only what happens between these two counts. A traced step ends with both streams empty.
  void begin_step(bool traced);
  void end_step();

  double seconds_waited();
  const std::vector<Span>& spans() const { return spans_; }

  // The same transport, with its collectives on this timeline.
  std::unique_ptr<Transport> watch(std::unique_ptr<Transport> transport);
  void measure(const char* name, Stream stream, const std::function<void()>& work, bool is_wait = false);

  void run(const Op& op, Stream stream) override;
  void wait(Stream stream, Event event) override;

  bool is_host() const override { return device_.is_host(); }
  Allocation allocate(i64 bytes) override { return device_.allocate(bytes); }
  Allocation allocate_host(i64 bytes) override { return device_.allocate_host(bytes); }
  void set_workspace(Tensor bytes) override { device_.set_workspace(bytes); }
  void fill(Tensor to, unsigned char byte, Stream stream) override { device_.fill(to, byte, stream); }
  void copy(void* to, const void* from, i64 bytes, Stream stream) override { device_.copy(to, from, bytes, stream); }
  void call_on_host(std::function<void()> task) override { device_.call_on_host(std::move(task)); }
  Event create_event(bool timed) override { return device_.create_event(timed); }
  void record(Event event, Stream stream) override { device_.record(event, stream); }
  void synchronize(Stream stream) override { device_.synchronize(stream); }
  double seconds_between(Event start, Event end) override { return device_.seconds_between(start, end); }

 private:
  struct Pending {
    const char* name;
    Stream stream;
    Event start, end;
    bool is_wait, traced;
  };
  Event mark(Stream stream);
  void collect(size_t count);

  Device& device_;
  const Event origin_;
  bool in_step_ = false, traced_ = false;
  std::deque<Pending> pending_;
  size_t from_earlier_steps_ = 0;
  std::vector<Event> spare_;
  std::vector<Span> spans_;
  double waited_ = 0;
};
