// The sharding engine. It knows nothing of transformers. It sees units, which are flat arrays of parameters, keeps
// this rank's part of each, and lends a unit out whole for just as long as the model computes with it.
//
// The stage says which of a unit's arrays a rank keeps whole, and of which it keeps only its own slice:
//
//   stage   optimizer state   summed gradients   weights
//     0         whole              whole          whole
//     1         sliced             whole          whole
//     2         sliced             sliced         whole
//     3         sliced             sliced         sliced
//
// A frozen unit has only the last column.
//
// The model uses a unit like this:
//
//   prefetch(unit)                       start an all-gather of its weights into a buffer
//   weights = acquire(unit)              wait for them
//   gradient = acquire_gradient(unit)    in the backward pass: get a buffer for this micro-batch's gradient
//   ...compute...
//   release(unit)                        the buffer may now be filled with another unit's weights
//   reduce_gradient(unit)                send each slice of the gradient to its owner, who adds it to the step's sum
//
// The collectives run on the communication stream, while the compute stream works on another buffer.
//
// On a first reading, take `replicas_` to be empty, the shard group to be all ranks, and a rank's shard to be the slice
// that it owns. They differ only with hybrid sharding, which replicas.h adds on top.
#pragma once

#include "src/fsdp/replicas.h"

// What lasts from step to step, for one unit. Each tensor is the whole unit or this rank's slice, as the stage says.
struct UnitState {
  Tensor weights;
  Tensor gradients;       // Summed over the step's micro-batches.
  Tensor master;          // An fp32 copy of bf16 weights, in the precision that has one.
  Tensor mean, variance;  // AdamW's two moments.
};

// The engine's memory. Each buffer has room for one whole unit. Ordinary units alternate between buffers 0 and 1.
// A resident unit is in use for the whole pass, so each of those has a further buffer to itself.
struct Shards {
  Shards(Arena& arena, const Layout& layout, const ShardingConfig& wanted);

  ShardingConfig config;
  std::vector<UnitState> units;
  std::vector<i64> buffer_of;            // For each unit, the number of its buffer.
  std::vector<Tensor> weight_buffers;    // There are none unless the weights are sliced.
  std::vector<Tensor> gradient_buffers;  // For one micro-batch's gradient.
  Tensor received;                       // Where the all-to-all puts what the other ranks send.
  ReplicaMemory replicas;
};

class Fsdp {
 public:
  // The engine refers to the layout and the shards. All state starts at zero, and state.h fills it.
  Fsdp(Device& its_device, Communicator& its_comm, const Layout& its_layout, const Shards& shards, i64 its_seed);

  void prefetch(i64 unit);
  Tensor acquire(i64 unit);
  void release(i64 unit);
  // Call this when the owners' slices have changed, because every gathered copy is then out of date.
  void forget_gathered();

  // Round number i of a step that has G micro-batches.
  Round round(i64 step, i64 G, i64 i) const {
    return replicas_ ? replicas_->round(step, G, i) : Round(step, {0, G}, i, comm);
  }
  void begin_round(const Round& round) { round_ = round; }
  // The gradient is zero, except in the parameters that are to be overwritten. A frozen unit's is an empty tensor.
  Tensor acquire_gradient(i64 unit);
  void reduce_gradient(i64 unit);

  // Every element has exactly one owner, in every stage. The owner sums that element's gradient, counts it in the
  // gradient's norm, and writes it to checkpoints.
  Range owned(i64 unit) const { return layout.slice(unit, comm.rank(), comm.size()); }
  // The part of a unit that this rank brings to a gather, and whose gradients it receives in a round.
  Range shard(i64 unit) const { return layout.slice(unit, shard_group_.rank(), shard_group_.size()); }
  Range whole(i64 unit) const { return {0, layout.units[unit].size}; }
  // Does a rank write only its own slice of the weights, and gather the rest? In stage 0 every rank repeats the whole
  // update. And below stage 3 it loads a frozen unit whole, once.
  bool gathers(bool frozen) const { return frozen ? config.slices_weights() : config.slices_optimizer(); }
  // The part of a trained unit that this rank's optimizer updates.
  Range updated(i64 unit) const { return config.slices_optimizer() ? owned(unit) : whole(unit); }
  // A range of a unit's state. The range counts from the start of the unit, however much of it this rank keeps.
  UnitState state(i64 unit, Range range) const;
  // The same for one of its arrays.
  Tensor part(const Tensor& held, i64 unit, Range range) const;

  Device& device;
  Communicator& comm;
  const Layout& layout;
  const ShardingConfig config;
  const i64 seed;

 private:
  // A buffer has two events because the two streams wait for different things. Its reader waits until it is
  // filled, and its writer waits until it is free again.
  struct Buffer {
    Tensor memory;
    Event filled, free;
    i64 unit = -1;      // Whose data it holds, or will hold once it is filled.
    bool lent = false;  // Is the model using it? This is only for catching mistakes.
  };

  Tensor contents(const Buffer& buffer) const { return buffer.memory.slice(0, whole(buffer.unit).size()); }
  Buffer& weight_buffer(i64 unit) { return weight_buffers_[config.slices_weights() ? shards_.buffer_of[unit] : unit]; }
  Buffer& gradient_buffer(i64 unit) { return gradient_buffers_[shards_.buffer_of[unit]]; }

  // Where the rounds' gradients are added up.
  Tensor sum(i64 unit, Range range) const {
    return part(replicas_ ? shards_.replicas.group_sums[unit] : shards_.units[unit].gradients, unit, range);
  }
  void reduce_in_order(i64 unit, const Tensor& gradient);
  void reduce_natively(i64 unit, const Tensor& gradient);
  Noise rounding(i64 unit, i64 first) const;

  const Shards& shards_;
  Communicator& shard_group_;
  std::optional<Replicas> replicas_;
  std::vector<Buffer> weight_buffers_, gradient_buffers_;
  Round round_;
};
