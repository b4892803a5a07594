// The gradient's norm, and the clipping that follows from it.
#include <numeric>

#include "kernels/cpu/backend.h"

namespace cpu {

void run(Team& team, const SumSquares& op) {
  with_type(op.values, [&]<class T>(T) {
    team.each(op.values.size() / chunk_size, [&](i64 chunk) {
      const T* values = op.values.as<T>() + chunk * chunk_size;
      constexpr i64 lanes = 16;  // Spelled out, so that the order of the sum is not the compiler's choice.
      float sums[lanes] = {};
      for (i64 first = 0; first < chunk_size; first += lanes) {
#pragma omp simd
        for (i64 i = 0; i < lanes; ++i) sums[i] += widen(values[first + i]) * widen(values[first + i]);
      }
      add_exactly(*op.total, std::accumulate(sums, sums + lanes, 0.F));
    });
  });
}

void run(Team&, const ClipScale& op) { *op.scale = op.totals->clip_scale(op.max_norm); }

}  // namespace cpu
