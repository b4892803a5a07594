// NF4, the 4-bit format of QLoRA, with the values that bitsandbytes gives it. A first reading can skip this file.
//
// Weights are cut into blocks of 64. A block has a scale, which is its largest magnitude, and each weight is the scale
// times one of 16 levels. The levels lie closer together near zero, as normally distributed weights do.
#pragma once

#include "kernels/numerics.h"

namespace nf4 {

constexpr i64 block_size = 64;

// It takes 4.5 bits a weight.
struct Block {
  float scale;
  std::uint8_t codes[block_size / 2];  // Two numbers of levels in each, of which the earlier is in the low half.
};

HOST_DEVICE inline float level(int code) {
  constexpr float levels[] = {-1.0F,
                              -0.6961928009986877F,
                              -0.5250730514526367F,
                              -0.39491748809814453F,
                              -0.28444138169288635F,
                              -0.18477343022823334F,
                              -0.09105003625154495F,
                              0.0F,
                              0.07958029955625534F,
                              0.16093020141124725F,
                              0.24611230194568634F,
                              0.33791524171829224F,
                              0.44070982933044434F,
                              0.5626170039176941F,
                              0.7229568362236023F,
                              1.0F};
  return levels[code];
}

// Each value takes the nearest level, whose number is that of the midpoints below it.
inline Block quantize(const float* values) {
  float scale = 0;
#pragma omp simd reduction(max : scale)
  for (i64 i = 0; i < block_size; ++i) scale = std::max(scale, std::fabs(values[i]));
  const float inverse = 1 / std::max(scale, 1e-38F);
  int codes[block_size] = {};
  for (int below = 0; below < 15; ++below) {
    const float midpoint = (level(below) + level(below + 1)) / 2;
#pragma omp simd
    for (i64 i = 0; i < block_size; ++i) codes[i] += values[i] * inverse > midpoint ? 1 : 0;
  }
  Block block{.scale = scale, .codes = {}};
  for (i64 i = 0; i < block_size / 2; ++i)
    block.codes[i] = static_cast<std::uint8_t>(codes[2 * i] | codes[2 * i + 1] << 4);
  return block;
}

}  // namespace nf4
