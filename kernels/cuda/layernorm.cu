// LayerNorm, fused with the residual addition that comes before it. A warp has a row, and walks along it
// several times: only the first walk reaches memory, and the others find the row in cache.
#include "kernels/cuda/column_sums.cuh"

namespace gpu {
namespace {

template <class T>
struct Affine {
  const T* weight;
  const T* bias;
};

template <class T>
__global__ void layernorm_kernel(T* out, float* stats, T* sum, const T* in, const T* branch, Affine<T> affine, i64 M,
                                 i64 C) {
  const i64 row = my_row();
  if (row >= M) return;

  float total = 0;
  for (i64 c = my_column(); c < C; c += chunk_size) {
    Pack x = load(in + row * C + c, C - c);
    if (branch) {
      x += load(branch + row * C + c, C - c);
      store(sum + row * C + c, x, C - c);
      // What is normalised is the stored sum, so that recomputing from it gives the same bits.
      for (int i = 0; i < pack_size; ++i) x[i] = widen(narrow<T>(x[i]));
    }
    for (int i = 0; i < pack_size; ++i) total += x[i];
  }
  const float mean = warp_sum(total) / C;

  const T* x_row = (branch ? sum : in) + row * C;  // Each lane reads back only what it wrote.
  float squares = 0;
  for (i64 c = my_column(); c < C; c += chunk_size) {
    const Pack x = load(x_row + c, C - c);
    for (int i = 0; i < pack_size; ++i) squares += c + i < C ? (x[i] - mean) * (x[i] - mean) : 0;
  }
  const float scale = 1 / sqrtf(warp_sum(squares) / C + layernorm_epsilon);
  if (my_lane() < 2) stats[2 * row + my_lane()] = my_lane() == 0 ? mean : scale;

  for (i64 c = my_column(); c < C; c += chunk_size) {
    Pack x = load(x_row + c, C - c);
    const Pack weight = load(affine.weight + c, C - c), bias = load(affine.bias + c, C - c);
    for (int i = 0; i < pack_size; ++i) x[i] = (x[i] - mean) * scale * weight[i] + bias[i];
    store(out + row * C + c, x, C - c);
  }
}

// What the backward pass reads. As a Term for column sums, it gives d_weight and d_bias.
template <class T>
struct Saved {
  static constexpr int count = 2;
  const T* d_out;
  const T* x;
  const float* stats;
  i64 C;

  __device__ Pack gradient(i64 row, i64 c) const { return load(d_out + row * C + c, C - c); }
  __device__ Pack normalised(i64 row, i64 c) const {
    Pack n = load(x + row * C + c, C - c);
    for (int i = 0; i < pack_size; ++i) n[i] = (n[i] - stats[2 * row]) * stats[2 * row + 1];
    return n;
  }
  __device__ void add(Pack* sums, i64 row, i64 c, i64) const {
    const Pack d = gradient(row, c), n = normalised(row, c);
    for (int i = 0; i < pack_size; ++i) sums[0][i] += d[i] * n[i];
    sums[1] += d;
  }
};

// With n the normalised x and g = d_out * weight: d_x += scale * (g - mean(g) - n * mean(g * n)).
template <class T>
__global__ void layernorm_backward_kernel(T* d_x, const T* weights, Saved<T> saved, i64 M) {
  const i64 row = my_row(), C = saved.C;
  if (row >= M) return;

  float sum_g = 0, sum_gn = 0;
  for (i64 c = my_column(); c < C; c += chunk_size) {
    const Pack d = saved.gradient(row, c), n = saved.normalised(row, c), weight = load(weights + c, C - c);
    for (int i = 0; i < pack_size; ++i) {
      sum_g += d[i] * weight[i];
      sum_gn += d[i] * weight[i] * n[i];
    }
  }
  const float mean_g = warp_sum(sum_g) / C, mean_gn = warp_sum(sum_gn) / C, scale = saved.stats[2 * row + 1];

  for (i64 c = my_column(); c < C; c += chunk_size) {
    const Pack d = saved.gradient(row, c), n = saved.normalised(row, c), weight = load(weights + c, C - c);
    Pack result = load(d_x + row * C + c, C - c);
    for (int i = 0; i < pack_size; ++i) result[i] += scale * (d[i] * weight[i] - mean_g - n[i] * mean_gn);
    store(d_x + row * C + c, result, C - c);
  }
}

}  // namespace

void run(const Context& context, const LayerNorm& op) {
  with_type(op.out, [&]<class T>(T) {
    launch(context, layernorm_kernel<T>, warp_per_row(op.out.rows), block_size, op.out.as<T>(), op.stats.as<float>(),
           op.sum.as<T>(), op.in.as<T>(), op.branch.as<T>(), Affine<T>{op.weight.as<T>(), op.bias.as<T>()}, op.out.rows,
           op.out.cols);
  });
}

void run(const Context& context, const LayerNormBackward& op) {
  with_type(op.x, [&]<class T>(T) {
    const i64 M = op.x.rows, C = op.x.cols;
    const Saved<T> saved{op.d_out.as<T>(), op.x.as<T>(), op.stats.as<float>(), C};
    launch(context, layernorm_backward_kernel<T>, warp_per_row(M), block_size, op.d_x.as<T>(), op.weight.as<T>(), saved,
           M);
    add_column_sums<T>(context, {op.d_weight.as<T>(), op.d_bias.as<T>()}, saved, M, C);
  });
}

}  // namespace gpu
