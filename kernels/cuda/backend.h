// The CUDA backend's operations, and the one way in which kernels are launched.
#pragma once

#include "kernels/cuda/check.h"
#include "kernels/cuda/workspace.h"
#include "kernels/ops.h"

namespace gpu {

class Matmul;
class CudnnAttention;

// Where an operation runs, and what it may use.
struct Context {
  cudaStream_t stream;
  Tensor workspace;
  Matmul* matmul;
  CudnnAttention* cudnn;  // Null if our own attention kernels are to run.

  float* scratch_floats(i64 count) const {
    if (count * size_of(Type::f32) > workspace.bytes()) throw Error("the GPU workspace was planned too small.");
    return workspace.as<float>();
  }
};

struct Grid {
  i64 x;  // Rows go here: y is limited to 65,535.
  i64 y = 1;
};

template <class... Parameters, class... Arguments>
void launch(const Context& context, void (*kernel)(Parameters...), Grid grid, int threads, Arguments... arguments) {
  if (grid.x > 0x7fffffff || grid.y > 0xffff) throw Error("a tensor is too large for one kernel launch.");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.x), static_cast<unsigned>(grid.y));
  config.blockDim = dim3(threads);
  config.stream = context.stream;
  CHECK(cudaLaunchKernelEx(&config, kernel, static_cast<Parameters>(arguments)...));
}

void run(const Context& context, const Embedding& op);
void run(const Context& context, const EmbeddingBackward& op);
void run(const Context& context, const LayerNorm& op);
void run(const Context& context, const LayerNormBackward& op);
void run(const Context& context, const Linear& op);
void run(const Context& context, const LinearBackward& op);
void run(const Context& context, const Gelu& op);
void run(const Context& context, const GeluBackward& op);
void run(const Context& context, const Attention& op);
void run(const Context& context, const AttentionBackward& op);
void run(const Context& context, const CrossEntropy& op);
void run(const Context& context, const AddGradients& op);
void run(const Context& context, const SumSquares& op);
void run(const Context& context, const ClipScale& op);
void run(const Context& context, const AdamW& op);

}  // namespace gpu
