// Times what a device does during training steps, by recording an event before and after each piece of work.
// It always measures how long compute waits for communication. In a traced step it also keeps a span for every
// operation and collective.
#pragma once

#include <deque>
#include <vector>

#include "kernels/device.h"

// How a file that --trace wrote begins.
constexpr const char* trace_start = "{\"traceEvents\":[";

class Timeline {
 public:
  struct Span {
    const char* name;
    Stream stream;
    double start, seconds;  // `start` counts from the beginning of the trace.
  };

  explicit Timeline(Device& device) : device_(device), origin_(device.create_event(true)), plain_(device.observer) {}

  // Only what happens between these two calls counts.
  void begin_step(bool traced) {
    if (traced && spans.empty()) device_.record(origin_, Stream::compute);
    traced_ = traced;
    device_.observer = [this](const Work& work, const std::function<void()>& queue) {
      const bool timed = work.is_wait ? work.stream == Stream::compute : traced_;
      if (!timed) return queue();
      const Event start = mark(work.stream);
      plain_(work, queue);
      pending_.push_back({work, start, mark(work.stream), traced_});
    };
  }

  // A step's last events may still lie ahead on a GPU. Reading them one step later needs no further wait.
  void end_step() {
    device_.observer = plain_;
    if (traced_) seconds_waited();
    collect(from_earlier_steps_);
    from_earlier_steps_ = pending_.size();
  }

  double seconds_waited() {
    device_.synchronize(Stream::compute);
    device_.synchronize(Stream::comm);
    collect(pending_.size());
    from_earlier_steps_ = 0;
    return waited_;
  }

  std::vector<Span> spans;

 private:
  struct Pending {
    Work work;
    Event start, end;
    bool traced;
  };

  Event mark(Stream stream) {
    if (spare_.empty()) spare_.push_back(device_.create_event(true));
    const Event event = spare_.back();
    spare_.pop_back();
    device_.record(event, stream);
    return event;
  }

  void collect(size_t count) {
    for (; count > 0; --count, pending_.pop_front()) {
      const auto& [work, start, end, traced] = pending_.front();
      const double seconds = device_.seconds_between(start, end);
      if (work.is_wait) waited_ += seconds;
      if (traced) spans.push_back({work.name, work.stream, device_.seconds_between(origin_, start), seconds});
      spare_.insert(spare_.end(), {start, end});
    }
  }

  Device& device_;
  const Event origin_;
  const decltype(Device::observer) plain_;  // The device's observer outside steps.
  bool traced_ = false;
  std::deque<Pending> pending_;
  size_t from_earlier_steps_ = 0;
  std::vector<Event> spare_;
  double waited_ = 0;
};
