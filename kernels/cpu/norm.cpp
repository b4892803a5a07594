// The gradient's norm, and the clipping that follows from it.
#include "kernels/cpu/backend.h"

namespace cpu {

void run(Team& team, const SumSquares& op) {
  with_type(op.values, [&]<class T>(T) {
    team.each(op.values.size() / chunk_size, [&](i64 chunk) {
      const T* values = op.values.as<T>() + chunk * chunk_size;
      float sum = 0;
#pragma omp simd reduction(+ : sum)
      for (i64 i = 0; i < chunk_size; ++i) sum += widen(values[i]) * widen(values[i]);
      add_exactly(*op.total, sum);
    });
  });
}

void run(Team&, const ClipScale& op) { *op.scale = op.totals->clip_scale(op.max_norm); }

}  // namespace cpu
