// The sharding engine. It knows nothing of transformers: it sees units, and lends them out whole.
//
//   stage   optimizer state   summed gradients   weights
//     0         whole              whole          whole
//     1         sliced             whole          whole
//     2         sliced             sliced         whole
//     3         sliced             sliced         sliced
//
// Weights go   prefetch -> acquire -> (compute) -> release.           An all-gather fills the buffer.
// Gradients go acquire_gradient -> (compute) -> reduce_gradient.      A reduce-scatter empties it.
//
// Collectives run on the communication stream while the compute stream works on another buffer.
#pragma once

#include "src/comm/communicator.h"
#include "src/memory.h"

// A step has G micro-batches. In each round the N ranks compute the next N of them, one each.
// Ranks left over in the last round compute too, so that all make the same collectives, and are ignored.
struct Round {
  i64 step;
  i64 first;  // The micro-batch of rank 0.
  i64 count;  // How many ranks have one.
  bool is_last;
};

class Fsdp {
 public:
  Fsdp(Device& device, Communicator& comm, const Settings& settings, const Layout& layout, const ShardMemory& memory);

  void prefetch(i64 unit);
  Tensor acquire(i64 unit);
  void release(i64 unit);
  void forget_gathered();  // The owners' slices have changed, or may have: every copy is stale.

  void begin_round(const Round& round) { round_ = round; }
  Tensor acquire_gradient(i64 unit);  // All zeros.
  void reduce_gradient(i64 unit);

  const Layout& layout() const { return layout_; }
  // Every chunk has one owner, in every stage: it sums that chunk's gradient, counts it in the norm, and saves it.
  Range owned(i64 unit) const { return layout_.slice(unit, comm_.rank()); }
  // What this rank's optimizer updates. In stage 0 every rank repeats all of the work.
  Range updated(i64 unit) const { return settings_.slices_optimizer() ? owned(unit) : whole(unit); }
  UnitState state(i64 unit, Range range) const;

 private:
  // Two events, because the two streams wait for different things: the reader until the buffer is
  // filled, and the writer until it is free.
  struct Buffer {
    Tensor memory;
    Event filled, free;
    i64 unit = -1;  // Whose data it holds, or will once it is filled.
    bool lent = false;
  };

  Range whole(i64 unit) const { return {0, layout_.units[unit].size}; }
  Tensor contents(const Buffer& buffer) const { return buffer.memory.slice(0, whole(buffer.unit).size()); }
  Buffer& weight_buffer(i64 unit) { return weight_buffers_[settings_.slices_weights() ? turns_[unit] : unit]; }
  Buffer& gradient_buffer(i64 unit) { return gradient_buffers_[turns_[unit]]; }
  Buffer make_buffer(const Tensor& memory);

  void reduce_in_order(i64 unit, const Tensor& gradient);
  void reduce_natively(i64 unit, const Tensor& gradient);
  void add(i64 unit, Range range, const Tensor& sum, const Tensor& parts, bool from_zero, i64 first_part);

  Device& device_;
  Communicator& comm_;
  const Settings& settings_;
  const Layout& layout_;
  const ShardMemory& memory_;
  std::vector<i64> turns_;  // For each unit, which buffer it uses.
  std::vector<Buffer> weight_buffers_, gradient_buffers_;
  Round round_{};
};
