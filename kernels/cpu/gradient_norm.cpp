// The norm of the gradient, and the clipping that follows from it. Each rank sums the squares of its own slice. A
// chunk's sum is ordinary fp32 in a fixed order, and everything above a chunk is added exactly.
#include "kernels/cpu/backend.h"

namespace cpu {

void run(Team& team, const SumSquares& op) {
  each_row(team, chunks_of(op.values), [&]<class T>(const T* chunk, i64) {
    add_exactly(*op.total, sum_of(chunk_size, [&](i64 i) { return widen(chunk[i]) * widen(chunk[i]); }));
  });
}

void run(Team&, const ClipScale& op) { *op.scale = op.totals->clip_scale(op.max_norm); }

}  // namespace cpu
