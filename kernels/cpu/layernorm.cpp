// LayerNorm and RMSNorm, fused with the residual addition that comes before them.
//
// A row is walked several times: for its mean, for its variance, and for the result. It is only a few kilobytes, so
// all walks but the first find it in the nearest cache, and memory is read once.
#include "kernels/cpu/backend.h"

namespace cpu {

void run(Team& team, const Norm& op) {
  each_row(team, op.out, [&]<class T>(T* out, i64 row) {
    const i64 C = op.out.cols;
    const T* x = op.in.row<T>(row);
    if (op.branch) {
      const T* branch = op.branch.row<T>(row);
      T* sum = op.sum.row<T>(row);
#pragma omp simd
      for (i64 c = 0; c < C; ++c) sum[c] = narrow<T>(widen(x[c]) + widen(branch[c]));
      x = sum;
    }

    const float mean = op.kind == NormKind::rms_norm ? 0 : sum_of(C, [&](i64 c) { return widen(x[c]); }) / C;
    const float variance = sum_of(C, [&](i64 c) { return (widen(x[c]) - mean) * (widen(x[c]) - mean); }) / C;
    const float scale = 1 / std::sqrt(variance + op.epsilon);
    op.stats.row<float>(row)[0] = mean;
    op.stats.row<float>(row)[1] = scale;

    const T *weight = op.weight.as<T>(), *bias = op.bias.as<T>();
#pragma omp simd
    for (i64 c = 0; c < C; ++c) {
      out[c] = narrow<T>((widen(x[c]) - mean) * scale * widen(weight[c]) + (bias ? widen(bias[c]) : 0));
    }
  });
}

// Let n = (x - mean) * scale be the normalised row, and g = d_out * weight its gradient. Then
//   d_x += scale * (g - mean(g) - n * mean(g * n))
// The second term is there because every x moves the mean, so RMSNorm lacks it. The third is there because every x
// moves the scale. `sums` is (4, C), for the four gradients that are sums over the rows.
void run(Team& team, const NormBackward& op) {
  const i64 C = op.x.cols;
  const auto summed = {op.d_weight, op.d_bias, op.d_later_bias, op.d_earlier_bias};
  sum_over_rows(team, op.d_x, C, summed, [&]<class T>(T* d_x, i64 row, float* sums) {
    const T *x = op.x.row<T>(row), *d_out = op.d_out.row<T>(row), *weight = op.weight.as<T>();
    const float mean = op.stats.row<float>(row)[0], scale = op.stats.row<float>(row)[1];

    const auto n = [=](i64 c) { return (widen(x[c]) - mean) * scale; };
    const auto g = [=](i64 c) { return widen(d_out[c]) * widen(weight[c]); };
    const float mean_g = op.kind == NormKind::rms_norm ? 0 : sum_of(C, g) / C;
    const float mean_gn = sum_of(C, [&](i64 c) { return g(c) * n(c); }) / C;

    if (op.overwrite) std::fill_n(d_x, C, T{});
    float *d_weight = sums, *d_bias = sums + C, *d_later_bias = sums + 2 * C, *d_earlier_bias = sums + 3 * C;
#pragma omp simd
    for (i64 c = 0; c < C; ++c) {
      const float before = widen(d_x[c]);
      d_x[c] = narrow<T>(before + scale * (g(c) - mean_g - n(c) * mean_gn));
      d_weight[c] += widen(d_out[c]) * n(c);
      d_bias[c] += widen(d_out[c]);
      d_later_bias[c] += before;
      d_earlier_bias[c] += widen(d_x[c]);
    }
  });
}

}  // namespace cpu
