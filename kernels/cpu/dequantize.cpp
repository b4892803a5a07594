// Widens weights from 4 bits. A block has only 16 different values, so those are computed first and then looked up.
#include "kernels/cpu/backend.h"
#include "kernels/nf4.h"

namespace cpu {

void run(Team& team, const Dequantize& op) {
  constexpr i64 blocks_in_task = 256;
  with_type(op.out, [&]<class T>(T) {
    team.each(ceil_div(op.out.rows, blocks_in_task), [&](i64 task) {
      for (i64 row = task * blocks_in_task; row < std::min(op.out.rows, (task + 1) * blocks_in_task); ++row) {
        const nf4::Block block = op.blocks.as<nf4::Block>()[row];
        T values[16], *out = op.out.row<T>(row);
#pragma omp simd
        for (int code = 0; code < 16; ++code) values[code] = narrow<T>(nf4::level(code) * block.scale);
        for (const std::uint8_t pair : block.codes) {
          *out++ = values[pair & 15];
          *out++ = values[pair >> 4];
        }
      }
    });
  });
}

}  // namespace cpu
