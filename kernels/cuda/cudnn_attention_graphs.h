// Causal attention spelled out in cuDNN's small operations. cuDNN recognises exactly these two patterns
// and replaces each with a fused kernel, so a tidier but different spelling would find no engine.
#pragma once

#include "kernels/cuda/cudnn_graph.h"
#include "kernels/ops.h"

namespace gpu {

enum class Argument : i64 { q = 1, k, v, out, log_sums, d_q, d_k, d_v, d_out, delta, scale, minus_infinity, one };

// One head-major view, (B, H, T, D), of a tensor whose rows are (parts, H, D).
inline Layout4 head_layout(const AttentionShape& s, i64 parts) {
  const i64 row = parts * s.H * s.D;
  return {{s.B, s.H, s.T, s.D}, {s.T * row, s.D, row, 1}};
}

// Where each argument of the graph lives.
using Bindings = std::vector<std::pair<Argument, void*>>;

Graph forward_graph(const AttentionShape& shape);
Graph backward_graph(const AttentionShape& shape);
Bindings bind_tensors(const Attention& op);
Bindings bind_tensors(const AttentionBackward& op, float* delta);

}  // namespace gpu
