// The engine's verbs. The host only queues work here, so nothing has happened yet when a call returns. What keeps
// the two streams in step is the events: each wait below says what would go wrong without it.
#include "src/fsdp/fsdp.h"

#include <algorithm>

static void expect(bool condition, const char* mistake, i64 unit) {
  if (!condition) throw Error("internal error: unit ", unit, " ", mistake, ".");
}

// ---- Memory ----

Shards::Shards(Arena& arena, const Layout& layout, const ShardingConfig& wanted) : config(wanted) {
  // A lone rank's slices are the whole units, so copying its weights into buffers would only waste time.
  if (layout.ranks == 1) config.stage = std::min<i64>(config.stage, 2);

  std::vector<i64> weight_sizes = {0, 0}, gradient_sizes = {0, 0};  // Of each buffer.
  for (const Unit& unit : layout.units) {
    // This is all that sharding does to memory: a sliced array is N times shorter.
    const auto take = [&](i64 Bytes::*heading, Type type, bool sliced) {
      return arena.take(heading, type, 1, sliced ? unit.size / layout.ranks : unit.size);
    };
    UnitState state;
    state.weights = take(&Bytes::weights, config.weight_type(), config.slices_weights());
    if (!unit.frozen) {
      state.gradients = take(&Bytes::gradients, config.gradient_type(), config.slices_gradients());
      if (config.has_master()) state.master = take(&Bytes::optimizer, Type::f32, config.slices_optimizer());
      state.mean = take(&Bytes::optimizer, Type::f32, config.slices_optimizer());
      state.variance = take(&Bytes::optimizer, Type::f32, config.slices_optimizer());
    }
    buffer_of.push_back(unit.resident ? std::ssize(weight_sizes) : std::ssize(units) % 2);
    units.push_back(state);

    const i64 gradient_size = unit.frozen ? 0 : unit.size;
    if (unit.resident) {
      weight_sizes.push_back(unit.size);
      gradient_sizes.push_back(gradient_size);
    } else {
      weight_sizes[0] = weight_sizes[1] = std::max(weight_sizes[0], unit.size);
      gradient_sizes[0] = gradient_sizes[1] = std::max(gradient_sizes[0], gradient_size);
    }
  }

  const auto take_buffer = [&](i64 size) { return arena.take(&Bytes::buffers, config.weight_type(), 1, size); };
  for (size_t i = 0; i < weight_sizes.size(); ++i) {
    if (config.slices_weights()) weight_buffers.push_back(take_buffer(weight_sizes[i]));
    gradient_buffers.push_back(take_buffer(gradient_sizes[i]));
  }
  if (config.reduce == Reduce::ordered && layout.ranks > 1)
    received = take_buffer(std::min(weight_sizes[0], std::ranges::max(gradient_sizes)));
}

Fsdp::Fsdp(Device& its_device, Communicator& its_comm, const Layout& its_layout, const Shards& shards, i64 its_seed)
    : device(its_device), comm(its_comm), layout(its_layout), config(shards.config), seed(its_seed), shards_(shards) {
  const auto add_buffer = [&](std::vector<Buffer>& buffers, const Tensor& memory) {
    buffers.push_back({.memory = memory, .filled = device.create_event(), .free = device.create_event()});
    device.record(buffers.back().free, Stream::compute);
  };
  for (const UnitState& unit : shards.units) {
    for (const Tensor& tensor : {unit.weights, unit.gradients, unit.master, unit.mean, unit.variance}) {
      if (tensor) device.fill(tensor, 0);
    }
    // Below stage 3 every rank keeps the whole weights, so the gather writes straight into them. It then only
    // brings in the slices that the other ranks have updated.
    if (!config.slices_weights()) add_buffer(weight_buffers_, unit.weights);
  }
  for (const Tensor& memory : shards.weight_buffers) add_buffer(weight_buffers_, memory);
  for (const Tensor& memory : shards.gradient_buffers) add_buffer(gradient_buffers_, memory);
}

UnitState Fsdp::state(i64 unit, Range range) const {
  const auto part = [&](const Tensor& held) {
    // A whole array starts at element 0 of the unit, and a sliced one at this rank's first element.
    const i64 start = held.size() == whole(unit).size() ? 0 : owned(unit).begin;
    return held ? held.slice(range.begin - start, range.size()) : Tensor{};
  };
  const UnitState& held = shards_.units[unit];
  return {part(held.weights), part(held.gradients), part(held.master), part(held.mean), part(held.variance)};
}

// ---- Weights ----

void Fsdp::prefetch(i64 unit) {
  Buffer& buffer = weight_buffer(unit);
  if (buffer.unit == unit) return;  // It is there already, or on its way.
  expect(!buffer.lent, "was prefetched into a buffer that is in use", unit);
  buffer.unit = unit;

  // Compute may still be reading the weights that are in this buffer.
  device.wait(Stream::comm, buffer.free);
  if (gathers(layout.units[unit].frozen)) comm.all_gather(contents(buffer), state(unit, owned(unit)).weights);
  device.record(buffer.filled, Stream::comm);
}

Tensor Fsdp::acquire(i64 unit) {
  prefetch(unit);
  Buffer& buffer = weight_buffer(unit);
  expect(!buffer.lent, "was acquired twice", unit);
  buffer.lent = true;

  // The other ranks' slices may still be on their way.
  device.wait(Stream::compute, buffer.filled);
  return contents(buffer);
}

void Fsdp::release(i64 unit) {
  Buffer& buffer = weight_buffer(unit);
  expect(buffer.lent && buffer.unit == unit, "was released without being acquired", unit);
  buffer.lent = false;
  device.record(buffer.free, Stream::compute);
}

void Fsdp::forget_gathered() {
  for (Buffer& buffer : weight_buffers_) {
    expect(!buffer.lent, "was updated while in use", buffer.unit);
    buffer.unit = -1;
    // The next gather waits for this event, which keeps it from sending a slice that the optimizer is still writing.
    device.record(buffer.free, Stream::compute);
  }
}

// ---- Gradients ----

Tensor Fsdp::acquire_gradient(i64 unit) {
  if (layout.units[unit].frozen) return {};
  Buffer& buffer = gradient_buffer(unit);
  expect(!buffer.lent, "found its gradient buffer in use", unit);
  buffer.unit = unit;
  buffer.lent = true;

  // The gradient that was in this buffer before may not have been sent yet.
  device.wait(Stream::compute, buffer.free);
  for (const Range& range : layout.units[unit].unwritten)
    device.fill(buffer.memory.slice(range.begin, range.size()), 0);
  return contents(buffer);
}

void Fsdp::reduce_gradient(i64 unit) {
  if (layout.units[unit].frozen) return;
  Buffer& buffer = gradient_buffer(unit);
  expect(buffer.lent && buffer.unit == unit, "has no gradient to reduce", unit);
  buffer.lent = false;
  device.record(buffer.filled, Stream::compute);

  // The backward pass may still be writing the gradient.
  device.wait(Stream::comm, buffer.filled);
  if (config.reduce == Reduce::ordered) {
    reduce_in_order(unit, contents(buffer));
  } else {
    reduce_natively(unit, contents(buffer));
  }
  device.record(buffer.free, Stream::comm);
}

// This is a reduce-scatter done in two halves. First every rank sends each owner its slice of the gradient. Then the
// owner adds what it received, in the order of the micro-batches. That moves as many bytes as a library's ring would.
// But the sum is always ((g0 + g1) + g2) + ..., whichever ranks computed the terms, so its bits do not depend on N.
void Fsdp::reduce_in_order(i64 unit, const Tensor& gradient) {
  const Range mine = owned(unit);
  // The inbox has room for one ordinary unit at most, so a larger unit travels in several pieces. A lone rank receives
  // only from itself, and leaves the gradient where it is.
  const Tensor& inbox = comm.size() == 1 ? gradient : shards_.received;
  const i64 most = inbox.size() / comm.size();
  for (i64 done = 0; done < mine.size(); done += most) {
    const Range piece{mine.begin + done, std::min(mine.begin + done + most, mine.end)};
    const Tensor received = inbox.view(0, comm.size(), piece.size());  // One row from each rank.
    comm.all_to_all(received, gradient, done);
    device.run(AddGradients{.sum = state(unit, piece).gradients,
                            .parts = received.row_range(0, round_.count),
                            .from_zero = round_.first == 0,
                            .first_part = round_.first,
                            .noise = rounding(unit, piece.begin)},
               Stream::comm);
  }
  // In stage 0 every rank updates everything, so it needs the other owners' sums too. A reduce-scatter followed by
  // this all-gather is the all-reduce of ordinary data parallelism.
  if (!config.slices_optimizer() && round_.is_last) {
    comm.all_gather(shards_.units[unit].gradients, state(unit, mine).gradients);
  }
}

// This is the textbook form. The library adds the ranks' gradients, in an order of its own that depends on N.
void Fsdp::reduce_natively(i64 unit, const Tensor& gradient) {
  const auto add = [&](const Tensor& sum, const Tensor& term, bool from_zero, i64 micro_batch, i64 first) {
    const Noise noise = rounding(unit, first);
    device.run(
        AddGradients{.sum = sum, .parts = term, .from_zero = from_zero, .first_part = micro_batch, .noise = noise},
        Stream::comm);
  };
  if (comm.rank() >= round_.count) device.fill(gradient, 0, Stream::comm);  // This rank had no micro-batch.

  // A rank that has room for the whole sum adds up its own micro-batches there, and communicates once a step.
  const bool once = !config.slices_gradients();
  if (once) {
    const Tensor& my_sum = shards_.units[unit].gradients;
    add(my_sum, gradient, round_.first == 0, round_.first + comm.rank(), 0);
    if (!round_.is_last) return;
    add(gradient, my_sum, true, round_.first + comm.rank(), 0);  // It travels in the buffer's type.
  }

  if (config.slices_optimizer()) {
    comm.reduce_scatter(gradient);
  } else {
    comm.all_reduce(gradient);
  }
  const Range mine = updated(unit);
  add(state(unit, mine).gradients, gradient.slice(mine.begin, mine.size()), once || round_.first == 0, round_.first,
      mine.begin);
}

// A sum that is kept in bf16 is rounded at random. The random numbers depend on an element's place in its unit,
// and not on where this rank's slice begins.
Noise Fsdp::rounding(i64 unit, i64 first) const {
  return {.random = Random::of(seed, Purpose::gradient_rounding).at(round_.step).at(unit), .first = first};
}
