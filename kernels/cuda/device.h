// The CUDA backend, as the rest of the program sees it. This header needs no CUDA toolkit.
#pragma once

#include <string>

#include "kernels/cuda/card.h"
#include "kernels/device.h"

struct CUstream_st;

struct Gpu {
  int index = -1;        // CUDA's number for it, or -1 if no GPU can be used.
  std::string name;      // If none can be used, this is the cause and its remedy instead, without a full stop.
  std::string address;   // On the PCI bus. Two ranks of a host have the same address only if they share the GPU.
  bool present = false;  // The machine has an NVIDIA driver, even if no GPU can be used.
  i64 bytes = 0;         // All of its memory, whether free or not.
  CardKind kind = {};
};

// Deals the visible GPUs out to a host's ranks in turn. It opens none of them.
Gpu select_gpu(int local_rank);

class CudaDevice : public Device {
 public:
  virtual CUstream_st* comm_stream() const = 0;
  virtual i64 free_bytes() const = 0;

  // Empty if attention of this shape runs on cuDNN, forward and backward. Otherwise both run on our own, slower
  // kernels, and this gives the cause and its remedy, without a full stop.
  virtual std::string why_not_cudnn(const AttentionShape& shape, Type type) = 0;

  // Everything about the card and the libraries that picks a kernel. Ranks get the same bits only if they agree on it.
  virtual std::string libraries() const = 0;
};

std::unique_ptr<CudaDevice> make_cuda_device(const Gpu& gpu, bool own_attention);
