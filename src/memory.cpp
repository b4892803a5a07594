#include "src/memory.h"

#include "kernels/cuda/workspace.h"
#include "kernels/device.h"

namespace {

// Hands out consecutive pieces of an allocation, and counts each under a heading.
struct Arena {
  void* base;
  Bytes used = {};

  Tensor take(i64 Bytes::*heading, Type type, i64 rows, i64 cols) {
    const Tensor tensor{base ? static_cast<std::byte*>(base) + used.total() : nullptr, type, rows, cols};
    used.*heading += round_up(tensor.bytes(), allocation_alignment);
    return tensor;
  }
};

ShardMemory take_shards(Arena& arena, const Settings& settings, const Layout& layout) {
  ShardMemory shards;
  std::vector<i64> buffer_sizes = {0, 0};
  for (const Unit& unit : layout.units) {
    const auto take = [&](i64 Bytes::*heading, Type type, bool sliced) {
      return arena.take(heading, type, 1, sliced ? unit.size / layout.ranks : unit.size);
    };
    shards.units.push_back({
        .weights = take(&Bytes::weights, settings.weight_type(), settings.slices_weights()),
        .gradients = take(&Bytes::gradients, settings.gradient_type(), settings.slices_gradients()),
        .master = settings.has_master() ? take(&Bytes::optimizer, Type::f32, settings.slices_optimizer()) : Tensor{},
        .mean = take(&Bytes::optimizer, Type::f32, settings.slices_optimizer()),
        .variance = take(&Bytes::optimizer, Type::f32, settings.slices_optimizer()),
    });
    if (unit.resident) {
      buffer_sizes.push_back(unit.size);
    } else {
      buffer_sizes[0] = buffer_sizes[1] = std::max(buffer_sizes[0], unit.size);
    }
  }

  const auto take_buffer = [&](i64 size) { return arena.take(&Bytes::buffers, settings.weight_type(), 1, size); };
  for (const i64 size : buffer_sizes) {
    if (settings.slices_weights()) shards.weight_buffers.push_back(take_buffer(size));
    shards.gradient_buffers.push_back(take_buffer(size));
  }
  if (settings.reduce == Reduce::ordered) shards.received = take_buffer(buffer_sizes[0]);
  return shards;
}

Activations take_activations(Arena& arena, const Settings& settings, const AttentionShape& shape) {
  const i64 M = shape.B * shape.T, C = settings.shape.width;
  const auto take = [&](i64 rows, i64 cols) {
    return arena.take(&Bytes::activations, settings.weight_type(), rows, cols);
  };
  const auto take_f32 = [&](i64 rows, i64 cols) { return arena.take(&Bytes::activations, Type::f32, rows, cols); };

  Activations a{};
  a.shape = shape;
  for (i64 l = 0; l <= settings.shape.layers; ++l) a.residual.push_back(take(M, C));
  for (i64 l = 0; l < settings.shape.layers; ++l) {
    if (l > 0 && settings.recompute == Recompute::block) {
      a.saved.push_back(a.saved[0]);
      continue;
    }
    a.saved.push_back({.ln1 = take(M, C),
                       .ln1_stats = take_f32(M, 2),
                       .qkv = take(M, 3 * C),
                       .attended = take(M, C),
                       .log_sums = take_f32(shape.B * shape.H, shape.T),
                       .middle = take(M, C),
                       .ln2 = take(M, C),
                       .ln2_stats = take_f32(M, 2),
                       .up = take(M, 4 * C),
                       .gelu = take(M, 4 * C)});
  }
  a.branch = take(M, C);
  a.normed = take(M, C);
  a.normed_stats = take_f32(M, 2);
  // Enough rows for the head's products to run at full speed. All M could outweigh every other activation.
  a.logits = take(std::min<i64>(M, settings.device == DeviceKind::cuda ? 8192 : 512), settings.shape.padded_vocab());
  a.d_residual = take(M, C);
  a.d_narrow = take(M, C);
  a.d_wide = take(M, 4 * C);
  return a;
}

}  // namespace

Memory lay_out(const Settings& settings, const Layout& layout, void* base) {
  Arena arena{base};
  Memory memory{};
  memory.shards = take_shards(arena, settings, layout);
  memory.totals = arena.take(&Bytes::buffers, Type::int64, 1, sizeof(Totals) / sizeof(i64));
  memory.clip_scale = arena.take(&Bytes::buffers, Type::f32, 1, 1);

  const AttentionShape shape = settings.attention_shape();
  Arena same_place = arena;
  const i64 longest_sample = std::max<i64>(std::ssize(settings.prompt), 1) + std::max<i64>(settings.generate, 0);
  memory.sampling = take_activations(same_place, settings, {1, std::min(shape.T, longest_sample), shape.H, shape.D});
  memory.activations = take_activations(arena, settings, shape);
  memory.batches =
      arena.take(&Bytes::activations, Type::int32, settings.rounds(layout.ranks), Batch::arrays * shape.B * shape.T);
  if (settings.device == DeviceKind::cuda) {
    const i64 bytes = gpu::workspace_bytes(shape, settings.weight_type(), settings.attention == AttentionKind::own);
    memory.workspace = arena.take(&Bytes::activations, Type::byte, 1, bytes);
  }
  memory.bytes = arena.used;
  return memory;
}
