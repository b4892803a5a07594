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
  const i64 shard_ranks = config.shard_size(layout.ranks);
  if (shard_ranks == 1) config.stage = std::min<i64>(config.stage, 2);

  std::vector<i64> weight_sizes = {0, 0}, gradient_sizes = {0, 0};  // Of each buffer.
  for (const Unit& unit : layout.units) {
    // This is all that sharding does to memory: a sliced array is N times shorter.
    const auto take = [&](i64 Bytes::*heading, Type type, bool sliced) {
      return arena.take(heading, type, 1, sliced ? unit.size / layout.ranks : unit.size);
    };
    UnitState state;
    const i64 weights_held = config.slices_weights() ? unit.size / shard_ranks : unit.size;
    state.weights = arena.take(&Bytes::weights, config.weight_type(), 1, weights_held);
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
  if (config.reduce == Reduce::ordered && shard_ranks > 1)
    received = take_buffer(std::min(weight_sizes[0], std::ranges::max(gradient_sizes)));
  if (config.replicas > 1) replicas = take_replica_memory(arena, layout, config);
}

Fsdp::Fsdp(Device& its_device, Communicator& its_comm, const Layout& its_layout, const Shards& shards, i64 its_seed)
    : device(its_device),
      comm(its_comm),
      layout(its_layout),
      config(shards.config),
      seed(its_seed),
      shards_(shards),
      shard_group_(comm.shard_group()) {
  if (config.replicas > 1) replicas_.emplace(*this, shards);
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

// A whole array starts at element 0 of the unit, and a sliced one where the slice does that has this rank's elements.
Tensor Fsdp::part(const Tensor& held, i64 unit, Range range) const {
  if (!held) return {};
  const i64 start = owned(unit).begin / held.size() * held.size();
  return held.slice(range.begin - start, range.size());
}

UnitState Fsdp::state(i64 unit, Range range) const {
  const auto of = [&](const Tensor& held) { return part(held, unit, range); };
  const UnitState& held = shards_.units[unit];
  return {of(held.weights), of(held.gradients), of(held.master), of(held.mean), of(held.variance)};
}

// ---- Weights ----

void Fsdp::prefetch(i64 unit) {
  Buffer& buffer = weight_buffer(unit);
  if (buffer.unit == unit) return;  // It is there already, or on its way.
  expect(!buffer.lent, "was prefetched into a buffer that is in use", unit);
  buffer.unit = unit;

  // Compute may still be reading the weights that are in this buffer.
  device.wait(Stream::comm, buffer.free);
  if (replicas_) replicas_->share_weights(unit);
  if (gathers(layout.units[unit].frozen))
    shard_group_.all_gather(contents(buffer), part(shards_.units[unit].weights, unit, shard(unit)));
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
  if (replicas_) replicas_->forget_shared();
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
  if (replicas_ && round_.is_last) replicas_->add_group_sums(unit, round_);
}

// This is a reduce-scatter done in two halves. First every rank sends each owner its slice of the gradient. Then the
// owner adds what it received, in the order of the micro-batches. That moves as many bytes as a library's ring would.
// But the sum is always ((g0 + g1) + g2) + ..., whichever ranks computed the terms, so its bits do not depend on N.
void Fsdp::reduce_in_order(i64 unit, const Tensor& gradient) {
  const Range mine = shard(unit);
  const i64 N = shard_group_.size();
  // The inbox has room for one ordinary unit at most, so a larger unit travels in several pieces. A lone rank receives
  // only from itself, and leaves the gradient where it is.
  const Tensor& inbox = N == 1 ? gradient : shards_.received;
  const i64 most = inbox.size() / N;
  for (i64 done = 0; done < mine.size(); done += most) {
    const Range piece{mine.begin + done, std::min(mine.begin + done + most, mine.end)};
    const Tensor received = inbox.view(0, N, piece.size());  // One row from each rank.
    shard_group_.all_to_all(received, gradient, done);
    device.run(AddGradients{.sum = sum(unit, piece),
                            .parts = received.row_range(0, round_.count),
                            .from_zero = round_.is_first,
                            .first_part = round_.first,
                            .noise = rounding(unit, piece.begin)},
               Stream::comm);
  }
  // In stage 0 every rank updates everything, so it needs the other owners' sums too. A reduce-scatter followed by
  // this all-gather is the all-reduce of ordinary data parallelism.
  if (!config.slices_optimizer() && round_.is_last && !replicas_)
    shard_group_.all_gather(sum(unit, whole(unit)), sum(unit, mine));
}

// This is the textbook form. The library adds the ranks' gradients, in an order of its own that depends on N.
void Fsdp::reduce_natively(i64 unit, const Tensor& gradient) {
  const auto add = [&](const Tensor& to, const Tensor& term, bool from_zero, i64 micro_batch, i64 first) {
    const Noise noise = rounding(unit, first);
    device.run(
        AddGradients{.sum = to, .parts = term, .from_zero = from_zero, .first_part = micro_batch, .noise = noise},
        Stream::comm);
  };
  if (round_.is_idle) device.fill(gradient, 0, Stream::comm);

  // A rank that has room for the whole sum adds up its own micro-batches there, and communicates once a step.
  const bool once = !config.slices_gradients();
  if (once) {
    const Tensor my_sum = sum(unit, whole(unit));
    add(my_sum, gradient, round_.is_first, round_.first + shard_group_.rank(), 0);
    if (!round_.is_last) return;
    add(gradient, my_sum, true, round_.first + shard_group_.rank(), 0);  // It travels in the buffer's type.
  }

  if (config.slices_optimizer()) {
    shard_group_.reduce_scatter(gradient);
  } else {
    shard_group_.all_reduce(gradient);
  }
  const Range mine = config.slices_optimizer() ? shard(unit) : whole(unit);
  add(sum(unit, mine), gradient.slice(mine.begin, mine.size()), once || round_.is_first, round_.first, mine.begin);
}

// A sum that is kept in bf16 is rounded at random. The random numbers depend on an element's place in its unit,
// and not on where this rank's slice begins.
Noise Fsdp::rounding(i64 unit, i64 first) const {
  return {.random = Random::of(seed, Purpose::gradient_rounding).at(round_.step).at(unit), .first = first};
}
