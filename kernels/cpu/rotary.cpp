// Rotary positions: each query and key head is turned, pair by pair, by angles that grow with the position.
// A turn is undone by the opposite turn, and that is also its backward pass. Qwen3 puts an RMSNorm before the turn.
#include "kernels/cpu/backend.h"

namespace cpu {
namespace {

// Turns one head of D elements, forwards (direction 1) or back (-1). `to` may be `from`.
template <class To, class From>
void rotate(To* to, const From* from, const float* rope_table, i64 D, float direction) {
  const i64 half = D / 2;
#pragma omp simd
  for (i64 i = 0; i < half; ++i) {
    const float u = widen(from[i]), v = widen(from[half + i]), cos = rope_table[i],
                sin = direction * rope_table[half + i];
    to[i] = narrow<To>(u * cos - v * sin);
    to[half + i] = narrow<To>(v * cos + u * sin);
  }
}

// What RMSNorm multiplies a head by, before its weight.
template <class T>
float norm_scale(const T* x, i64 D, float epsilon) {
  return 1 / std::sqrt(sum_of(D, [&](i64 i) { return widen(x[i]) * widen(x[i]); }) / D + epsilon);
}

}  // namespace

void run(Team& team, const Rotary& op) {
  const i64 H = op.shape.H, K = op.shape.K, D = op.shape.D;
  each_row(team, op.out, [&]<class T>(T* out, i64 row) {
    const float* rope_table = op.rope_table.row<float>(position_of(op.positions, row, op.shape.T));
    const T* x = op.in.row<T>(row);
    float* normed = scratch(D);
    for (i64 head = 0; head < H + K; ++head, x += D, out += D) {
      if (!op.q_weight) {
        rotate(out, x, rope_table, D, 1);
        continue;
      }
      const T* weight = (head < H ? op.q_weight : op.k_weight).as<T>();
      const float scale = norm_scale(x, D, op.epsilon);
#pragma omp simd
      for (i64 i = 0; i < D; ++i) normed[i] = widen(x[i]) * scale * widen(weight[i]);
      rotate(out, normed, rope_table, D, 1);
    }
    if (op.q_weight) std::copy_n(x, K * D, out);  // The value heads.
  });
}

// layernorm.cpp explains the norm's gradient. `sums` is (2, D): those for q_weight, then those for k_weight.
void run(Team& team, const RotaryBackward& op) {
  const i64 H = op.shape.H, K = op.shape.K, D = op.shape.D;
  sum_over_rows(team, op.gradient, D, {op.d_q_weight, op.d_k_weight}, [&]<class T>(T* gradient, i64 row, float* sums) {
    const float* rope_table = op.rope_table.row<float>(position_of(op.positions, row, op.shape.T));
    float* d_normed = scratch(D);
    for (i64 head = 0; head < H + K; ++head, gradient += D) {
      if (!op.q_weight) {
        rotate(gradient, gradient, rope_table, D, -1);
        continue;
      }
      rotate(d_normed, gradient, rope_table, D, -1);
      const T *x = op.in.row<T>(row) + head * D, *weight = (head < H ? op.q_weight : op.k_weight).as<T>();
      float* d_weight = sums + (head < H ? 0 : D);
      const float scale = norm_scale(x, D, op.epsilon);
      const float mean_gn = sum_of(D, [&](i64 i) { return d_normed[i] * widen(weight[i]) * widen(x[i]); }) * scale / D;
#pragma omp simd
      for (i64 i = 0; i < D; ++i) {
        const float n = widen(x[i]) * scale;
        gradient[i] = narrow<T>(scale * (d_normed[i] * widen(weight[i]) - n * mean_gn));
        d_weight[i] += d_normed[i] * n;
      }
    }
  });
}

}  // namespace cpu
