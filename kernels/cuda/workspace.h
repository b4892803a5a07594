// How much scratch memory the CUDA kernels need. They run one after another, so they share one buffer.
// This is arithmetic alone, so that a machine without CUDA can plan a run for one with it.
#pragma once

#include <algorithm>

#include "kernels/ops.h"

namespace gpu {

// What cuBLASLt is offered. It is a constant because the choice of algorithm, hence the bits, depends on it.
constexpr i64 matmul_workspace = i64{32} << 20;

// Column sums are taken in at most this many groups of rows, whose partial sums are then added.
constexpr i64 max_row_groups = 256;

constexpr bool cudnn_supports(const AttentionShape& shape, Type type) {
  return type == Type::bf16 && shape.D % 8 == 0 && shape.D <= 256 && shape.T > 1;
}

// Attention's backward pass keeps rowsum(dO O) at the start of the workspace.
constexpr i64 delta_bytes(const AttentionShape& shape) { return round_up(4 * shape.B * shape.H * shape.T, 256); }

constexpr i64 workspace_bytes(const AttentionShape& shape, Type type, bool own_attention) {
  i64 attention = delta_bytes(shape);
  if (!own_attention && cudnn_supports(shape, type)) {
    // cuDNN's deterministic backward pass stores dS in bf16, in whole tiles.
    const i64 side = round_up(shape.T, 128);
    attention += 2 * shape.B * shape.H * side * side + 4 * shape.B * shape.H * side + (1 << 20);
  }
  const i64 column_sums = max_row_groups * 4 * shape.H * shape.D * size_of(Type::f32);
  return std::max({matmul_workspace, attention, column_sums});
}

}  // namespace gpu
