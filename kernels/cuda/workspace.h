// How much scratch memory the CUDA kernels need. They run one after another, so they share one buffer.
// This is arithmetic alone, so that a machine without CUDA can plan a run for one with it.
#pragma once

#include "kernels/cuda/attention_form.h"

namespace gpu {

// What cuBLASLt is offered. It is a constant because the choice of algorithm, hence the bits, depends on it.
constexpr i64 matmul_workspace = i64{32} << 20;

// What all but cuDNN need. Our own attention keeps rowsum(dO O) there, and the sums of column_sums.cuh need less than
// the matrix products do.
constexpr i64 own_workspace_bytes(const AttentionShape& shape) {
  return std::max(matmul_workspace, round_up(4 * shape.B * shape.H * shape.T, 256));
}

inline i64 workspace_bytes(const AttentionShape& shape, Type type, bool own_attention, const CardKind& card) {
  const bool uses_cudnn = !own_attention && cudnn_supports(shape, type);
  return std::max(own_workspace_bytes(shape), uses_cudnn ? cudnn_scratch_bytes(shape, card) : 0);
}

}  // namespace gpu
