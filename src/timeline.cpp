#include "src/timeline.h"

namespace {

class WatchedTransport final : public Transport {
 public:
  WatchedTransport(Timeline& timeline, std::unique_ptr<Transport> inner)
      : timeline_(timeline), inner_(std::move(inner)) {}

  void all_gather(const Tensor& whole, const Tensor& mine) override {
    timeline_.measure("all-gather", Stream::comm, [&] { inner_->all_gather(whole, mine); });
  }
  void all_to_all(const Tensor& received, const Tensor& whole, i64 offset) override {
    timeline_.measure("all-to-all", Stream::comm, [&] { inner_->all_to_all(received, whole, offset); });
  }
  void reduce_scatter(const Tensor& whole) override {
    timeline_.measure("reduce-scatter", Stream::comm, [&] { inner_->reduce_scatter(whole); });
  }
  void all_reduce(const Tensor& values) override {
    timeline_.measure("all-reduce", Stream::comm, [&] { inner_->all_reduce(values); });
  }

 private:
  Timeline& timeline_;
  std::unique_ptr<Transport> inner_;
};

}  // namespace

std::unique_ptr<Transport> Timeline::watch(std::unique_ptr<Transport> transport) {
  return std::make_unique<WatchedTransport>(*this, std::move(transport));
}

void Timeline::run(const Op& op, Stream stream) {
  measure(name_of(op), stream, [&] { device_.run(op, stream); });
}

void Timeline::wait(Stream stream, Event event) {
  if (stream == Stream::comm) return device_.wait(stream, event);
  measure(
      "waiting", stream, [&] { device_.wait(stream, event); }, true);
}

void Timeline::measure(const char* name, Stream stream, const std::function<void()>& work, bool is_wait) {
  if (!in_step_ || !(traced_ || is_wait)) return work();
  const Event start = mark(stream);
  work();
  pending_.push_back({name, stream, start, mark(stream), is_wait, traced_});
}

Event Timeline::mark(Stream stream) {
  if (spare_.empty()) spare_.push_back(device_.create_event(true));
  const Event event = spare_.back();
  spare_.pop_back();
  device_.record(event, stream);
  return event;
}

void Timeline::begin_step(bool traced) {
  if (traced && spans_.empty()) device_.record(origin_, Stream::compute);
  in_step_ = true;
  traced_ = traced;
}

// A step's last events may still be ahead on a GPU. Reading them a step later needs no further wait.
void Timeline::end_step() {
  in_step_ = false;
  if (traced_) {
    seconds_waited();
  } else {
    collect(from_earlier_steps_);
    from_earlier_steps_ = pending_.size();
  }
}

double Timeline::seconds_waited() {
  device_.synchronize(Stream::compute);
  device_.synchronize(Stream::comm);
  collect(pending_.size());
  from_earlier_steps_ = 0;
  return waited_;
}

void Timeline::collect(size_t count) {
  for (; count > 0; --count, pending_.pop_front()) {
    const Pending& done = pending_.front();
    const double seconds = device_.seconds_between(done.start, done.end);
    if (done.is_wait) waited_ += seconds;
    if (done.traced) spans_.push_back({done.name, done.stream, device_.seconds_between(origin_, done.start), seconds});
    spare_.insert(spare_.end(), {done.start, done.end});
  }
}
