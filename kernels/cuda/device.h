// The CUDA backend, as the rest of the program sees it. This header needs no CUDA toolkit.
#pragma once

#include <string>

#include "kernels/device.h"

struct CUstream_st;

struct Gpu {
  int index = -1;       // -1 if none can be used.
  std::string name;     // Or the reason why none can be used.
  std::string address;  // On the PCI bus: equal for two ranks of a host only if they share the GPU.
};

// Deals the visible GPUs out to a host's ranks in turn. It opens none of them.
Gpu select_gpu(int local_rank);

class CudaDevice : public Device {
 public:
  virtual CUstream_st* comm_stream() const = 0;
  virtual i64 free_bytes() const = 0;
  // Does attention of this shape run on cuDNN, forward and backward? Call it after set_workspace.
  virtual bool uses_cudnn(const AttentionShape& shape, Type type) = 0;
};

std::unique_ptr<CudaDevice> make_cuda_device(const Gpu& gpu, bool own_attention);
