// LayerNorm, fused with the residual addition that comes before it.
#include "kernels/cpu/backend.h"

namespace cpu {
namespace {

template <class T>
void forward_row(const LayerNorm& op, i64 row) {
  const i64 C = op.out.cols;
  const T* x = op.in.as<T>() + row * C;
  if (op.branch) {
    const T* branch = op.branch.as<T>() + row * C;
    T* sum = op.sum.as<T>() + row * C;
#pragma omp simd
    for (i64 c = 0; c < C; ++c) sum[c] = narrow<T>(widen(x[c]) + widen(branch[c]));
    x = sum;
  }

  float total = 0, squares = 0;
#pragma omp simd reduction(+ : total)
  for (i64 c = 0; c < C; ++c) total += widen(x[c]);
  const float mean = total / C;
#pragma omp simd reduction(+ : squares)
  for (i64 c = 0; c < C; ++c) squares += (widen(x[c]) - mean) * (widen(x[c]) - mean);
  const float scale = 1 / std::sqrt(squares / C + layernorm_epsilon);
  op.stats.as<float>()[2 * row] = mean;
  op.stats.as<float>()[2 * row + 1] = scale;

  const T *weight = op.weight.as<T>(), *bias = op.bias.as<T>();
  T* out = op.out.as<T>() + row * C;
#pragma omp simd
  for (i64 c = 0; c < C; ++c) out[c] = narrow<T>((widen(x[c]) - mean) * scale * widen(weight[c]) + widen(bias[c]));
}

// With n the normalised x and g = d_out * weight: d_x += scale * (g - mean(g) - n * mean(g * n)).
template <class T>
void backward_row(const LayerNormBackward& op, i64 row) {
  const i64 C = op.x.cols;
  const T *x = op.x.as<T>() + row * C, *d_out = op.d_out.as<T>() + row * C, *weight = op.weight.as<T>();
  const float mean = op.stats.as<float>()[2 * row], scale = op.stats.as<float>()[2 * row + 1];

  float sum_g = 0, sum_gn = 0;
#pragma omp simd reduction(+ : sum_g, sum_gn)
  for (i64 c = 0; c < C; ++c) {
    const float g = widen(d_out[c]) * widen(weight[c]);
    sum_g += g;
    sum_gn += g * (widen(x[c]) - mean) * scale;
  }

  const float mean_g = sum_g / C, mean_gn = sum_gn / C;
  T* d_x = op.d_x.as<T>() + row * C;
#pragma omp simd
  for (i64 c = 0; c < C; ++c) {
    const float g = widen(d_out[c]) * widen(weight[c]);
    d_x[c] = narrow<T>(widen(d_x[c]) + scale * (g - mean_g - (widen(x[c]) - mean) * scale * mean_gn));
  }
}

}  // namespace

void run(Team& team, const LayerNorm& op) {
  with_type(op.out, [&]<class T>(T) { team.each(op.out.rows, [&](i64 row) { forward_row<T>(op, row); }); });
}

void run(Team& team, const LayerNormBackward& op) {
  with_type(op.x, [&]<class T>(T) {
    const i64 M = op.x.rows, C = op.x.cols;
    const T *x = op.x.as<T>(), *d_out = op.d_out.as<T>();
    const float* stats = op.stats.as<float>();
    team.each(M, [&](i64 row) { backward_row<T>(op, row); });
    add_column_sums(team, op.d_bias.as<T>(), M, C, [=](i64 row, i64 c) { return widen(d_out[row * C + c]); });
    add_column_sums(team, op.d_weight.as<T>(), M, C, [=](i64 row, i64 c) {
      return widen(d_out[row * C + c]) * (widen(x[row * C + c]) - stats[2 * row]) * stats[2 * row + 1];
    });
  });
}

}  // namespace cpu
