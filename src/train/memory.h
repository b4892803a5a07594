// Every byte that a rank puts on its device, in the order in which the owners take it from the arena.
// With a null base this only counts, which is how --plan and a real run come to agree exactly.
#pragma once

#include "kernels/cuda/workspace.h"
#include "src/model/model.h"
#include "src/train/totals.h"

// The GPU's kernels share one workspace. It is taken in two adjoining pieces, so that the plan can show cuDNN's.
inline Tensor take_workspace(Arena& arena, const TrainingConfig& config) {
  // A shorter pass can need more than a longer one, since attention cuts that into parts.
  const i64 own_bytes = gpu::own_workspace_bytes(config.attention_shape());
  i64 bytes = own_bytes;
  std::set<PassKind> kinds = gpu_pass_kinds(config);
  if (config.data.has_rows) kinds.insert({std::min<i64>(128, config.longest_pass()), false});  // After a failed read.
  for (const PassKind& pass : kinds) {
    const bool own = config.device.attention == AttentionKind::own;
    bytes = std::max(bytes, gpu::workspace_bytes(config.attention_shape(pass), config.sharding.weight_type(), own,
                                                 config.device.card));
  }
  const Tensor first = arena.take(&Bytes::activations, Type::byte, 1, own_bytes);
  arena.take(&Bytes::attention_scratch, Type::byte, 1, bytes - first.bytes());
  return {first.data, Type::byte, 1, bytes};
}

struct Memory {
  Memory(const TrainingConfig& config, const Layout& layout, void* base = nullptr)
      : arena{base},
        shards(arena, layout, config.sharding),
        totals(arena.take(&Bytes::buffers, Type::int64, 1, sizeof(StepTotals) / sizeof(i64))),
        clip_scale(arena.take(&Bytes::buffers, Type::f32, 1, 1)),
        activations(arena, config),
        batches(arena.take(&Bytes::activations, Type::int32, config.accumulation_rounds(layout.ranks),
                           Batch::most_integers(config))) {
    if (config.device.is_gpu()) workspace = take_workspace(arena, config);
  }

  Arena arena;
  Shards shards;
  Tensor totals;      // One StepTotals, seen as integers.
  Tensor clip_scale;  // One float.
  Activations activations;
  Tensor batches;    // This rank's data for a step: one Batch for each round.
  Tensor workspace;  // Scratch for the GPU's kernels.
};
