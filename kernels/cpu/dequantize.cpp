// Widens weights from 4 bits. A byte holds two codes, so one look-up gives the levels of two weights.
#include <array>

#include "kernels/cpu/backend.h"
#include "kernels/nf4.h"

namespace cpu {

void run(Team& team, const Dequantize& op) {
  std::array<float, 2> level_pairs[256];
  for (int byte = 0; byte < 256; ++byte) level_pairs[byte] = {nf4::level(byte & 15), nf4::level(byte >> 4)};

  // A task first looks all of its levels up, and then scales them with vector instructions.
  constexpr i64 blocks_in_task = 64, size = nf4::block_size;
  with_type(op.out, [&]<class T>(T) {
    team.each(ceil_div(op.out.rows, blocks_in_task), [&](i64 task) {
      const i64 first = task * blocks_in_task, count = std::min(blocks_in_task, op.out.rows - first);
      const nf4::Block* blocks = op.blocks.as<nf4::Block>() + first;
      float levels[blocks_in_task][size];
      for (i64 b = 0; b < count; ++b) {
        for (i64 i = 0; i < size / 2; ++i) std::memcpy(&levels[b][2 * i], &level_pairs[blocks[b].codes[i]], 8);
      }
      for (i64 b = 0; b < count; ++b) {
        T* out = op.out.row<T>(first + b);
#pragma omp simd
        for (i64 i = 0; i < size; ++i) out[i] = narrow<T>(levels[b][i] * blocks[b].scale);
      }
    });
  });
}

}  // namespace cpu
