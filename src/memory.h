// Every byte that a rank puts on its device. One function, lay_out, decides them all. It runs once without
// memory, to count, which is also what --plan prints; and once more to carve up the one allocation.
#pragma once

#include "src/layout.h"
#include "src/settings.h"

struct Bytes {
  i64 weights = 0, gradients = 0, optimizer = 0, buffers = 0, activations = 0;

  i64 lasting() const { return weights + gradients + optimizer; }
  i64 total() const { return lasting() + buffers + activations; }
};

// What lasts from step to step. Each tensor is the whole unit or this rank's slice, as the stage says.
struct UnitState {
  Tensor weights;
  Tensor gradients;       // Summed over the step's micro-batches.
  Tensor master;          // An fp32 copy of bf16 weights, or none.
  Tensor mean, variance;  // AdamW's moments.
};

struct ShardMemory {
  std::vector<UnitState> units;
  // Room for one whole unit each. Units take turns in the first two; each resident unit has one after those.
  std::vector<Tensor> weight_buffers;    // Only where the weights are sliced.
  std::vector<Tensor> gradient_buffers;  // For one micro-batch's gradient.
  Tensor received;                       // The all-to-all has no in-place form.
};

// What a block's forward pass leaves for its backward pass. All are (M, C) unless marked.
struct Saved {
  Tensor ln1, ln1_stats;
  Tensor qkv;  // (M, 3 C)
  Tensor attended, log_sums;
  Tensor middle;  // The residual stream between attention and the MLP.
  Tensor ln2, ln2_stats;
  Tensor up, gelu;  // (M, 4 C)
};

struct Activations {
  AttentionShape shape;
  std::vector<Tensor> residual;  // The input of each block, then that of the final norm.
  std::vector<Saved> saved;      // For each block; with --recompute block, all are the same memory.
  Tensor branch;                 // An attention or MLP output, until the next norm adds it to the stream.
  Tensor normed, normed_stats;   // After the final norm.
  Tensor logits;                 // (some rows, V)
  Tensor d_residual, d_narrow;   // (M, C)
  Tensor d_wide;                 // (M, 4 C)
};

// A micro-batch is three int32 arrays of B * T.
struct Batch {
  static constexpr i64 arrays = 3;
  Batch(const Tensor& all, i64 B, i64 T)
      : tokens(all.view(0, B, T)), targets(all.view(B * T, B, T)), order(all.view(2 * B * T, B, T)) {}
  Tensor tokens, targets, order;
};

struct Memory {
  Bytes bytes;
  ShardMemory shards;
  Activations activations;
  Activations sampling;  // For one sequence, in the same memory as `activations`.
  Tensor batches;        // (rounds, Batch::arrays * M): this rank's data for a step
  Tensor totals;         // One Totals, as int64
  Tensor clip_scale;     // One float
  Tensor workspace;
};

// With a null base, only `bytes` means anything.
Memory lay_out(const Settings& settings, const Layout& layout, void* base = nullptr);
