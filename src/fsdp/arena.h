// All that a rank keeps on its device is cut from one allocation. Each owner of memory takes its tensors from an
// Arena, and the same code runs twice. The first time the arena has no memory and only counts, which gives the size
// of the allocation and the figures of --plan. The second time it hands out real addresses.
#pragma once

#include "kernels/device.h"

// A rank's memory, by what it is used for.
struct Bytes {
  i64 weights = 0, gradients = 0, optimizer = 0, buffers = 0, activations = 0;
  i64 attention_scratch = 0;  // What cuDNN needs on a GPU, beyond the scratch of the other kernels.

  // The model's state, which lasts from step to step. This is the part that sharding divides.
  i64 state() const { return weights + gradients + optimizer; }
  i64 total() const { return state() + buffers + activations + attention_scratch; }
};

struct Arena {
  void* base = nullptr;
  Bytes used = {};

  // Returns the next (rows, cols) tensor, and counts it under a heading such as &Bytes::weights.
  Tensor take(i64 Bytes::*heading, Type type, i64 rows, i64 cols) {
    const Tensor tensor{base ? static_cast<std::byte*>(base) + used.total() : nullptr, type, rows, cols};
    used.*heading += round_up(tensor.bytes(), allocation_alignment);
    return tensor;
  }
};
