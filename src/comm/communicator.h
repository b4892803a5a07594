// The four collectives that move weights and gradients between the ranks' devices. A call only queues the
// collective on the device's communication stream, where they run one at a time.
//
// In each of them, `whole` is an array of N equal slices, and slice r belongs to rank r.
#pragma once

#include "kernels/device.h"
#include "src/comm/group.h"

// When a whole of this size is gathered or scattered, each rank sends as many bytes as all slices but one have.
constexpr i64 sent_by_each(i64 whole_bytes, i64 ranks) { return whole_bytes / ranks * (ranks - 1); }

struct Collective {
  enum Kind { all_gather, all_to_all, reduce_scatter, all_reduce } kind;
  Tensor whole;
  Tensor part = {};  // What an all-gather sends, or what an all-to-all receives.
  i64 offset = 0;

  const char* name() const {
    constexpr const char* names[] = {"all-gather", "all-to-all", "reduce-scatter", "all-reduce"};
    return names[kind];
  }
};

// This class serves a lone rank. Its two subclasses carry the bytes through MPI and through NCCL.
class Communicator {
 public:
  Communicator(Device& device, Group& group) : device_(device), group_(group) {}
  virtual ~Communicator() = default;

  int rank() const { return group_.rank(); }
  int size() const { return group_.size(); }
  virtual i64 bytes_sent() const { return sent_; }
  void set_step(i64 step) { group_.job.step = step; }  // A message about a time-out names the step.

  // The ranks that slice the weights among them. That is all of them, except with hybrid sharding (two_levels.h).
  virtual Communicator& shard_group() { return *this; }

  // Slice r of `whole` becomes rank r's `mine`, on every rank. `mine` may already be in its place there.
  void all_gather(const Tensor& whole, const Tensor& mine) { queue({Collective::all_gather, whole, mine}); }

  // Every rank sends each owner a piece of that owner's slice of `whole`: the n elements from `offset` on.
  // `received` is (N, n), and its row r is the piece that came from rank r.
  void all_to_all(const Tensor& received, const Tensor& whole, i64 offset) {
    queue({Collective::all_to_all, whole, received, offset});
  }

  // This rank's slice of `whole` becomes the sum of that slice over all ranks. The other slices are spoiled.
  void reduce_scatter(const Tensor& whole) { queue({Collective::reduce_scatter, whole}); }

  // `values` become their sums over all ranks.
  void all_reduce(const Tensor& values) { queue({Collective::all_reduce, values}); }

  // Waits for both streams, and returns the group for a collective between the hosts. The wait keeps all MPI
  // calls in the same order on every rank, since the communication stream may be making some too.
  Group& host() {
    device_.synchronize(Stream::compute);
    device_.synchronize(Stream::comm);
    return group_;
  }

  // Takes memory on every rank's device. If one rank is refused, all get that error.
  Allocation allocate_on_all(i64 bytes) {
    Allocation memory{nullptr, nullptr};
    host().agree([&] { memory = device_.allocate(bytes); });
    return memory;
  }

  // A lone rank's slice is the whole, so moving data is at most a copy, and summing it is nothing at all.
  virtual void carry(const Collective& c) {
    if (c.kind == Collective::all_gather) copy(c.whole, c.part);
    if (c.kind == Collective::all_to_all) copy(c.part, c.whole.slice(c.offset, c.part.size()));
  }

 protected:
  virtual void queue(const Collective& c) {
    // An all-reduce is a reduce-scatter followed by an all-gather, so it sends twice as much.
    const i64 bytes = (c.kind == Collective::all_to_all ? c.part : c.whole).bytes();
    sent_ += (c.kind == Collective::all_reduce ? 2 : 1) * sent_by_each(bytes, size());
    device_.observer({c.name(), Stream::comm}, [&] { carry(c); });
  }

  void copy(const Tensor& to, const Tensor& from) {
    if (to.data != from.data) device_.copy(to.data, from.data, from.bytes(), Stream::comm);
  }

  Device& device_;
  Group& group_;

 private:
  i64 sent_ = 0;
};

// `largest_bytes` bounds the size of a `whole`, because a GPU's data passes through that much pinned memory.
std::unique_ptr<Communicator> connect_with_mpi(Device& device, Group& group, i64 largest_bytes);

class CudaDevice;
std::unique_ptr<Communicator> connect_with_nccl(CudaDevice& device, Group& group, int gpu_index);
