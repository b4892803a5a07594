// The four collectives, on device memory. They are queued on the device's communication stream, and run
// one at a time. `whole` is N equal slices, slice r being rank r's.
#pragma once

#include "kernels/device.h"
#include "src/comm/group.h"

// What each rank sends when a whole of this size is gathered or scattered: all but its own slice.
constexpr i64 sent_by_each(i64 whole_bytes, i64 ranks) { return whole_bytes / ranks * (ranks - 1); }

// Who carries the bytes: MPI, NCCL, or for a lone rank the device itself.
class Transport {
 public:
  virtual ~Transport() = default;

  // Slice r of `whole` becomes rank r's `mine`, which may already be in its place there.
  virtual void all_gather(const Tensor& whole, const Tensor& mine) = 0;
  // Row r of `received`, (N, n), becomes the n elements at `offset` in this rank's slice of rank r's `whole`.
  virtual void all_to_all(const Tensor& received, const Tensor& whole, i64 offset) = 0;
  // This rank's slice of `whole` becomes its sum over the ranks. The other slices are spoiled.
  virtual void reduce_scatter(const Tensor& whole) = 0;
  virtual void all_reduce(const Tensor& values) = 0;
};

// For a group of one rank.
std::unique_ptr<Transport> make_local_transport(Device& device);

// `largest_bytes` bounds the size of a `whole`: a GPU's data passes through that much pinned memory.
std::unique_ptr<Transport> make_mpi_transport(Device& device, Group& group, i64 largest_bytes);

class CudaDevice;
std::unique_ptr<Transport> make_nccl_transport(CudaDevice& device, Group& group, int gpu_index);

class Communicator {
 public:
  Communicator(Device& device, Group& group, std::unique_ptr<Transport> transport)
      : device_(device), group_(group), transport_(std::move(transport)) {}

  int rank() const { return group_.rank(); }
  int size() const { return group_.size(); }
  i64 bytes_sent() const { return sent_; }

  void all_gather(const Tensor& whole, const Tensor& mine) { count(whole).all_gather(whole, mine); }
  void all_to_all(const Tensor& received, const Tensor& whole, i64 offset) {
    count(received).all_to_all(received, whole, offset);
  }
  void reduce_scatter(const Tensor& whole) { count(whole).reduce_scatter(whole); }
  void all_reduce(const Tensor& values) { count(values, 2).all_reduce(values); }

  void drain() {
    device_.synchronize(Stream::compute);
    device_.synchronize(Stream::comm);
  }

  // The hosts' own collectives. Emptying the streams first keeps all MPI calls in one order on every rank.
  Group& host() {
    drain();
    return group_;
  }

 private:
  Transport& count(const Tensor& whole, i64 times = 1) {
    sent_ += times * sent_by_each(whole.bytes(), size());
    return *transport_;
  }

  Device& device_;
  Group& group_;
  std::unique_ptr<Transport> transport_;
  i64 sent_ = 0;
};
