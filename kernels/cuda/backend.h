// The CUDA backend's operations: a `run` for each struct of ops.h, which queues kernels on a stream and returns at
// once.
#pragma once

#include "kernels/cuda/check.h"
#include "kernels/cuda/workspace.h"
#include "kernels/ops.h"

namespace gpu {

class Matmul;

// Where an operation runs, and what it may use.
struct Context {
  cudaStream_t stream;
  Tensor workspace;  // Scratch memory. Whatever an operation leaves in it, the next one may overwrite.
  Matmul* matmul;
  int capability;  // The GPU's compute capability, as in 90 for 9.0.

  // The start of the workspace, as `count` floats.
  Tensor scratch(i64 count) const {
    if (count * size_of(Type::f32) > workspace.bytes()) throw Error("the GPU workspace was planned too small.");
    return {workspace.data, Type::f32, 1, count};
  }
};

// A kernel is launched as x by y blocks, each of `threads` threads.
struct Grid {
  i64 x = 1;  // Rows go here, because y is limited to 65,535.
  i64 y = 1;
  i64 threads = 256;
};

// Queues a kernel, as kernel<<<grid, threads, 0, stream>>>(arguments) would. Unlike that syntax this is plain C++, so
// the emulator in dev/emulator can compile the same files with the host compiler. Most kernels take their operation's
// struct as it is, so they use the names and shapes that ops.h gives.
template <class... Parameters, class... Arguments>
void launch(const Context& context, void (*kernel)(Parameters...), Grid grid, const Arguments&... arguments) {
  if (grid.x > 0x7fffffff || grid.y > 0xffff) throw Error("a tensor is too large for one kernel launch.");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.x), static_cast<unsigned>(grid.y));
  config.blockDim = dim3(static_cast<unsigned>(grid.threads));
  config.stream = context.stream;
  const cudaError_t launched = cudaLaunchKernelEx(&config, kernel, arguments...);
  if (launched == cudaErrorNoKernelImageForDevice || launched == cudaErrorUnsupportedPtxVersion) {
    throw Error("this build has no kernels that this GPU and driver can run. Run make CUDA_ARCH=-arch=native here.");
  }
  CHECK(launched);
}

void run(const Context& context, const Embedding& op);
void run(const Context& context, const EmbeddingBackward& op);
void run(const Context& context, const Norm& op);
void run(const Context& context, NormBackward op);
void run(const Context& context, const Linear& op);
void run(const Context& context, const LinearBackward& op);
void run(const Context& context, const Multiply& op);
void run(const Context& context, const Gelu& op);
void run(const Context& context, const GeluBackward& op);
void run(const Context& context, const Swiglu& op);
void run(const Context& context, const SwigluBackward& op);
void run(const Context& context, const Rotary& op);
void run(const Context& context, RotaryBackward op);
void run(const Context& context, const Attention& op);
void run(const Context& context, const AttentionBackward& op);
void run(const Context& context, const CrossEntropy& op);
void run(const Context& context, const AddGradients& op);
void run(const Context& context, const SumSquares& op);
void run(const Context& context, const ClipScale& op);
void run(const Context& context, const AdamW& op);
void run(const Context& context, const Dequantize& op);

// For n neighbouring key heads, adds the dK and dV of one query head each to those of the earlier query heads in its
// group. See attention_form.h.
struct AddKeyGradients {
  Tensor d_qkv;  // (T, qkv_width): one sequence. The group's last head stores the sums here.
  Tensor sums;   // (T, 2 n D) fp32
  Tensor d_kv;   // (T, 2 n D) bf16: the n heads' dK, and then their dV
  AttentionShape shape;
  i64 head;  // The first of the n query heads.
};
void run(const Context& context, const AddKeyGradients& op);

// What cuDNN adds to the scores of packed sequences. It hides the keys before a query's own conversation.
struct ConversationMask {
  Tensor mask;       // (M, T) bf16. T is a multiple of 8.
  Tensor positions;  // (B, T) int32
};
void run(const Context& context, const ConversationMask& op);

}  // namespace gpu
