// cuDNN's fused attention. Whether it takes an operation depends on the shape and the type alone.
#pragma once

#include "kernels/cuda/backend.h"

namespace gpu {

class CudnnAttention {
 public:
  virtual ~CudnnAttention() = default;

  // These return false, having done nothing, if our own kernels must do the work.
  virtual bool try_run(const Context& context, const Attention& op) = 0;
  virtual bool try_run(const Context& context, const AttentionBackward& op) = 0;
  virtual bool takes(const Context& context, const AttentionShape& shape, Type type) = 0;
};

// Null if cuDNN cannot start.
std::unique_ptr<CudnnAttention> make_cudnn_attention(cudaStream_t stream);

}  // namespace gpu
