// LayerNorm and RMSNorm, fused with the residual addition that comes before them. For each row x of (M, C):
//
//   forward    n = (x - mean) * scale, where scale = 1 / sqrt(variance + epsilon)      out = n * weight + bias
//   backward   g = d_out * weight      d_x += scale * (g - mean(g) - n * mean(g * n))
//              d_weight += the column sums of d_out * n      d_bias += the column sums of d_out
//
// The two means in d_x are there because each element also moves the row's mean and its variance. RMSNorm takes the
// row's mean as 0, so it has no mean(g). Both passes read each tensor from memory once.
#include "kernels/cuda/column_sums.cuh"

namespace gpu {
namespace {

// Gives every thread the sums of all the block's values. `by_warp` is shared memory, and threads may still be reading
// it when this returns, so two calls in a row need different arrays.
template <int n>
__device__ Pack<n> block_sum(Pack<n> mine, Pack<n>* by_warp) {
  for (int i = 0; i < n; ++i) mine[i] = warp_sum(mine[i]);
  if (my_lane() == 0) by_warp[my_warp()] = mine;
  __syncthreads();  // No thread may read a warp's share before it has been written.
  Pack<n> sum = {};
#pragma unroll 1
  for (unsigned warp = 0; warp < blockDim.x / warp_size; ++warp) sum += by_warp[warp];
  return sum;
}

template <int N>
__device__ Pack<N> normalise(Pack<N> x, float mean, float scale) {
  for (int i = 0; i < N; ++i) x[i] = (x[i] - mean) * scale;
  return x;
}

// A block has one row, and goes along it three times. Only the first time reaches memory: after that the row is in
// cache. Up to a width of 4096, each of these loops runs once.
template <class T, int N>
__global__ void __launch_bounds__(max_threads, 3) layernorm_kernel(Norm op) {
  __shared__ Pack<1> by_warp[2][max_threads / warp_size];
  const int row = blockIdx.x, C = op.in.cols, first = threadIdx.x * N, step = blockDim.x * N;

  // The residual addition and the mean. What is normalised is the sum as it is stored, so that recomputing the norm
  // from the stored sum gives the same bits.
  float total = 0;
#pragma unroll 1
  for (int c = first; c < C; c += step) {
    const Stored<T, N> in = load<T, N>(op.in, row, c);
    Pack<N> x = op.branch.data ? load<T, N>(op.branch, row, c) : Stored<T, N>{};
    x += in;
    if (op.branch.data) x = store<T>(op.sum, row, c, x);
    for (int i = 0; i < N; ++i) total += x[i];
  }
  const float mean = op.kind == NormKind::rms_norm ? 0 : block_sum<1>({total}, by_warp[0])[0] / C;

  // The variance. A thread reads back only what it wrote itself, so it need not wait for the others.
  const Tensor xs = op.branch.data ? op.sum : op.in;
  float squares = 0;
#pragma unroll 1
  for (int c = first; c < C; c += step) {
    const Pack<N> x = load<T, N>(xs, row, c);
    for (int i = 0; i < N; ++i) squares += (x[i] - mean) * (x[i] - mean);
  }
  const float scale = rsqrtf(block_sum<1>({squares}, by_warp[1])[0] / C + op.epsilon);
  if (threadIdx.x < 2) at<float>(op.stats, 0, i64{2} * row + threadIdx.x) = threadIdx.x == 0 ? mean : scale;

#pragma unroll 1
  for (int c = first; c < C; c += step) {
    const Pack<N> n = normalise<N>(load<T, N>(xs, row, c), mean, scale), weight = load<T, N>(op.weight, 0, c);
    Pack<N> out = op.bias.data ? load<T, N>(op.bias, 0, c) : Stored<T, N>{};
    for (int i = 0; i < N; ++i) out[i] += n[i] * weight[i];
    store<T>(op.out, row, c, out);
  }
}

// A pack's share of the row's sum(g) and sum(g * n).
template <int N>
__device__ Pack<2> row_terms(const Pack<N>& d_out, const Pack<N>& weight, const Pack<N>& n) {
  Pack<2> terms = {};
  for (int i = 0; i < N; ++i) terms += {d_out[i] * weight[i], d_out[i] * weight[i] * n[i]};
  return terms;
}

// A block has a group of rows, and a thread has one pack of columns (see column_sums.cuh). The four gradients of
// parameters in `op` have been replaced by the matrices for the groups' sums.
template <class T, int N>
__global__ void __launch_bounds__(max_threads, 1) layernorm_backward_kernel(NormBackward op) {
  __shared__ Pack<2> by_warp[2][max_threads / warp_size];
  const int C = op.x.cols, c = my_column<N>();
  const auto my_pack = [&](const Tensor& matrix, int row) {
    return c < C ? load<T, N>(matrix, row, c) : Stored<T, N>{};
  };
  const Stored<T, N> weights = my_pack(op.weight, 0);
  Pack<N> d_weight = {}, d_bias = {}, d_later_bias = {}, d_earlier_bias = {};
  int turn = 0;

  struct Row {
    Stored<T, N> d_out, x, d_x;
    float mean, scale;
  };
  const auto fetch = [&](int row) {
    const float* stats = &at<float>(op.stats, 0, i64{2} * row);
    return Row{my_pack(op.d_out, row), my_pack(op.x, row), op.overwrite ? Stored<T, N>{} : my_pack(op.d_x, row),
               stats[0], stats[1]};
  };
  // Two rows of bf16, or one of fp32, are what the registers have room for.
  walk<4 / sizeof(T)>(blockIdx.x, op.x.rows, gridDim.x, fetch, [&](int row, const Row& in) {
    // The row's two means. If the row is cut into strips, each block also reads the others' strips, from cache,
    // which is why d_x cannot be the same memory as d_out.
    const Pack<N> d_out = in.d_out, weight = weights, n = normalise<N>(in.x, in.mean, in.scale);
    Pack<2> sums = row_terms(d_out, weight, n);
#pragma unroll 1
    for (int other = threadIdx.x * N; gridDim.y > 1 && other < C; other += blockDim.x * N) {
      if (other == c) continue;
      sums += row_terms<N>(load<T, N>(op.d_out, row, other), load<T, N>(op.weight, 0, other),
                           normalise<N>(load<T, N>(op.x, row, other), in.mean, in.scale));
    }
    sums = block_sum(sums, by_warp[turn ^= 1]);
    const float mean_g = op.kind == NormKind::rms_norm ? 0 : sums[0] * (1.F / C), mean_gn = sums[1] * (1.F / C);

    // d_x, and this row's share of the column sums.
    Pack<N> d_x = in.d_x;
    d_later_bias += d_x;
    d_bias += d_out;
    for (int i = 0; i < N; ++i) {
      d_weight[i] += d_out[i] * n[i];
      d_x[i] += in.scale * (d_out[i] * weight[i] - mean_g - n[i] * mean_gn);
    }
    if (c < C) d_earlier_bias += store<T>(op.d_x, row, c, d_x);
  });

  if (c >= C) return;
  if (op.d_weight.data) store<float>(op.d_weight, blockIdx.x, c, d_weight);
  if (op.d_bias.data) store<float>(op.d_bias, blockIdx.x, c, d_bias);
  if (op.d_later_bias.data) store<float>(op.d_later_bias, blockIdx.x, c, d_later_bias);
  if (op.d_earlier_bias.data) store<float>(op.d_earlier_bias, blockIdx.x, c, d_earlier_bias);
}

}  // namespace

void run(const Context& context, const Norm& op) {
  with_packs(op.in, op.in.cols, [&]<class T, int N>(Stored<T, N>) {
    launch(context, layernorm_kernel<T, N>, {.x = op.in.rows, .threads = thread_per_pack(1, op.in.cols / N).threads},
           op);
  });
}

void run(const Context& context, NormBackward op) {
  with_packs(op.x, op.x.cols, [&]<class T, int N>(Stored<T, N>) {
    const Grid grid = in_groups(thread_per_pack(op.x.rows, op.x.cols / N));
    ColumnSums sums;
    for (Tensor* gradient : {&op.d_weight, &op.d_bias, &op.d_later_bias, &op.d_earlier_bias}) {
      *gradient = sums.partial_for(context, *gradient, grid.x);
    }
    launch(context, layernorm_backward_kernel<T, N>, grid, op);
    finish<T>(context, sums);
  });
}

}  // namespace gpu
