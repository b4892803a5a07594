// Attention's two passes as cuDNN graphs, compiled for one shape and one kind of card.
#pragma once

#include "kernels/cuda/cudnn_graph.h"

namespace gpu {

// The ids of the graphs' arguments.
namespace id {
enum : i64 { q = 1, k, v, out, logsumexp, d_q, d_k, d_v, d_out, delta, scale, minus_infinity, one, d_q_sums, mask };
}

// The passes are planned together, so that cuDNN runs either both or neither.
struct AttentionPlans {
  std::string refusal;  // Why cuDNN cannot run them, with a remedy. It is empty if it can.
  Graph forward = {};   // For the whole shape.
  Graph backward = {};  // For one part of it, as backward_form says.
  i64 backward_bytes = 0;
};

AttentionPlans plan_attention(const AttentionShape& shape, const CardKind& card, const Target& target);

}  // namespace gpu
