#include "src/fsdp.h"

#include "kernels/error.h"

namespace {

void expect(bool condition, const char* mistake, i64 unit) {
  if (!condition) throw Error("internal error: unit ", unit, " ", mistake, ".");
}

}  // namespace

Fsdp::Fsdp(Device& device, Communicator& comm, const Settings& settings, const Layout& layout,
           const ShardMemory& memory)
    : device_(device), comm_(comm), settings_(settings), layout_(layout), memory_(memory) {
  i64 next_own = 2;
  for (i64 unit = 0; unit < layout.unit_count(); ++unit) {
    turns_.push_back(layout.units[unit].resident ? next_own++ : unit % 2);
    // Whole weights are their own buffer. The gather then only brings in what other ranks have updated.
    if (!settings.slices_weights()) weight_buffers_.push_back(make_buffer(memory.units[unit].weights));
  }
  for (const Tensor& buffer : memory.weight_buffers) weight_buffers_.push_back(make_buffer(buffer));
  for (const Tensor& buffer : memory.gradient_buffers) gradient_buffers_.push_back(make_buffer(buffer));
}

Fsdp::Buffer Fsdp::make_buffer(const Tensor& memory) {
  const Buffer buffer{memory, device_.create_event(), device_.create_event()};
  device_.record(buffer.free, Stream::compute);
  return buffer;
}

UnitState Fsdp::state(i64 unit, Range range) const {
  const auto part = [&](const Tensor& held) {
    const i64 start = held.size() == whole(unit).size() ? 0 : owned(unit).begin;
    return held ? held.slice(range.begin - start, range.size()) : Tensor{};
  };
  const UnitState& held = memory_.units[unit];
  return {part(held.weights), part(held.gradients), part(held.master), part(held.mean), part(held.variance)};
}

// ---- Weights ----

void Fsdp::prefetch(i64 unit) {
  Buffer& buffer = weight_buffer(unit);
  if (buffer.unit == unit) return;
  expect(!buffer.lent, "was prefetched into a buffer that is in use", unit);
  buffer.unit = unit;

  // The unit that last used this buffer may still be reading it.
  device_.wait(Stream::comm, buffer.free);
  if (settings_.slices_optimizer()) comm_.all_gather(contents(buffer), state(unit, owned(unit)).weights);
  device_.record(buffer.filled, Stream::comm);
}

Tensor Fsdp::acquire(i64 unit) {
  prefetch(unit);
  Buffer& buffer = weight_buffer(unit);
  expect(!buffer.lent, "was acquired twice", unit);
  buffer.lent = true;

  // The other ranks' slices may still be on their way.
  device_.wait(Stream::compute, buffer.filled);
  return contents(buffer);
}

void Fsdp::release(i64 unit) {
  Buffer& buffer = weight_buffer(unit);
  expect(buffer.lent && buffer.unit == unit, "was released without being acquired", unit);
  buffer.lent = false;
  device_.record(buffer.free, Stream::compute);
}

void Fsdp::forget_gathered() {
  for (Buffer& buffer : weight_buffers_) {
    expect(!buffer.lent, "was updated while in use", buffer.unit);
    buffer.unit = -1;
    // This also keeps the next gather from sending a slice that the optimizer is still writing.
    device_.record(buffer.free, Stream::compute);
  }
}

// ---- Gradients ----

Tensor Fsdp::acquire_gradient(i64 unit) {
  Buffer& buffer = gradient_buffer(unit);
  expect(!buffer.lent, "found its gradient buffer in use", unit);
  buffer.unit = unit;
  buffer.lent = true;

  // The gradient that was here before may not have left yet.
  device_.wait(Stream::compute, buffer.free);
  device_.fill(contents(buffer), 0);
  return contents(buffer);
}

void Fsdp::reduce_gradient(i64 unit) {
  Buffer& buffer = gradient_buffer(unit);
  expect(buffer.lent && buffer.unit == unit, "has no gradient to reduce", unit);
  buffer.lent = false;
  device_.record(buffer.filled, Stream::compute);

  // The backward pass may still be writing it.
  device_.wait(Stream::comm, buffer.filled);
  if (settings_.reduce == Reduce::ordered) {
    reduce_in_order(unit, contents(buffer));
  } else {
    reduce_natively(unit, contents(buffer));
  }
  device_.record(buffer.free, Stream::comm);
}

// A reduce-scatter in two halves: every rank sends each owner its slice, and the owner adds them up, in
// the order of the micro-batches. That moves the same bytes as a ring. But the sum is always
// ((g0 + g1) + g2) + ..., whichever ranks computed the terms, so its bits do not depend on N.
void Fsdp::reduce_in_order(i64 unit, const Tensor& gradient) {
  const Range mine = owned(unit);
  const i64 most = memory_.received.size() / comm_.size();  // A large unit goes in several pieces.
  for (i64 done = 0; done < mine.size(); done += most) {
    const Range piece{mine.begin + done, std::min(mine.begin + done + most, mine.end)};
    const Tensor received = memory_.received.view(0, comm_.size(), piece.size());
    comm_.all_to_all(received, gradient, done);
    add(unit, piece, state(unit, piece).gradients, received.row_range(0, round_.count), round_.first == 0,
        round_.first);
  }
  // An all-reduce is a reduce-scatter and an all-gather.
  if (!settings_.slices_optimizer() && round_.is_last) {
    comm_.all_gather(memory_.units[unit].gradients, state(unit, mine).gradients);
  }
}

// The textbook form: the library adds, in an order of its own that depends on N.
void Fsdp::reduce_natively(i64 unit, const Tensor& gradient) {
  const i64 my_part = round_.first + comm_.rank();
  const Tensor& sums = memory_.units[unit].gradients;
  if (comm_.rank() >= round_.count) device_.fill(gradient, 0, Stream::comm);

  // A rank that has room for the whole sum adds up its own micro-batches, and communicates once a step.
  const bool once = !settings_.slices_gradients();
  if (once) {
    add(unit, whole(unit), sums, gradient, round_.first == 0, my_part);
    if (!round_.is_last) return;
    add(unit, whole(unit), gradient, sums, true, my_part);
  }

  if (settings_.slices_optimizer()) {
    comm_.reduce_scatter(gradient);
  } else {
    comm_.all_reduce(gradient);
  }
  const Range mine = updated(unit);
  add(unit, mine, state(unit, mine).gradients, gradient.slice(mine.begin, mine.size()), once || round_.first == 0,
      round_.first);
}

void Fsdp::add(i64 unit, Range range, const Tensor& sum, const Tensor& parts, bool from_zero, i64 first_part) {
  const Noise noise{Random::of(settings_.seed, Purpose::gradient_rounding).at(round_.step).at(unit), range.begin};
  device_.run(AddGradients{sum, parts, from_zero, first_part, noise}, Stream::comm);
}
