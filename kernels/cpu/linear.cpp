// Linear layers: one matrix product forward and two backward.
//
// The output of a product is cut into tiles, and a tile is one task. The sum over k is never divided among threads.
// Within a tile it is taken a slab at a time, so that the packed slab of b stays in the core's own cache while all the
// tile's rows pass over it, a band at a time. The bias and GELU are applied to a band as soon as it is finished, while
// it is still in the cache.
#include "kernels/cpu/backend.h"
#include "kernels/cpu/gemm.h"

namespace cpu {
namespace {

// out (m, n) = scale * a * b + bias, or out += a * b. `gelu` receives GELU(out).
template <class T>
struct Matmul {
  T* out;
  Factor<T> a, b;
  Product product;
  const T* bias = nullptr;
  T* gelu = nullptr;
  i64 stride = product.n;  // Of `out`.
  float scale = 1;
};

// Turns the finished sums of `n` elements, from (row, col) on, into the output. In fp32 they are the output already.
template <class T>
void finish_row(const Matmul<T>& job, float* sums, i64 row, i64 col, i64 n) {
  constexpr bool in_place = std::is_same_v<T, float>;
  const i64 start = row * job.stride + col;
  if (job.product.add && !in_place) add_row(sums, job.out + start, n);
  for (i64 j = 0; job.scale != 1 && j < n; ++j) sums[j] *= job.scale;
  if (job.bias) add_row(sums, job.bias + col, n);
  if (!in_place) convert(job.out + start, 0, sums, 0, 1, n);
  if (job.gelu) gelu_row(job.gelu + start, job.out + start, n);
}

// The tile whose corner is at (row, col).
template <class T>
void multiply_tile(const Matmul<T>& job, const Blocking& blocking, i64 row, i64 col) {
  const Multiplier<T>& multiplier = best_multiplier(T{});
  const i64 m = std::min(blocking.rows, job.product.m - row), n = std::min(blocking.cols, job.product.n - col);
  const i64 depth = job.product.k, slab_depth = blocking.slab_depth, band_rows = blocking.band_rows;

  // An fp32 tile is summed in place. A bf16 tile is summed in fp32 on the side, and rounded once. If there is only one
  // slab, its bands take turns in the same few rows. Their padding spreads those rows over the cache.
  constexpr bool in_place = std::is_same_v<T, float>;
  const i64 sums_stride = in_place ? job.stride : round_up(n, 32) + 16;
  const i64 sums_rows = in_place || depth > slab_depth ? m : band_rows;
  const i64 slab_size = packed_size(slab_depth, n), band_size = packed_size(band_rows, slab_depth);
  float* panels = scratch(slab_size + band_size + (in_place ? 0 : sums_rows * sums_stride));
  float* spare = panels + slab_size;
  float* all_sums = in_place ? reinterpret_cast<float*>(job.out + row * job.stride + col) : spare + band_size;

  for (i64 first = 0; first < depth; first += slab_depth) {
    const i64 k = std::min(slab_depth, depth - first);
    const Panels b = multiplier.pack_b(panels, job.b.from(first, col), k, n);
    for (i64 band = 0; band < m; band += band_rows) {
      const i64 rows = std::min(band_rows, m - band);
      float* sums = all_sums + band % sums_rows * sums_stride;
      multiplier.gemm(sums, sums_stride, multiplier.readable_a(spare, job.a.from(row + band, first), rows, k), b,
                      {rows, n, k, first > 0 || (in_place && job.product.add)});
      if (first + k < depth) continue;
      for (i64 i = 0; i < rows; ++i) finish_row(job, sums + i * sums_stride, row + band + i, col, n);
    }
  }
}

template <class T>
void multiply(Team& team, const Matmul<T>& job) {
  const Blocking blocking = best_multiplier(T{}).blocking(job.product, job.a.transposed, team.threads());
  const i64 down = ceil_div(job.product.m, blocking.rows), across = ceil_div(job.product.n, blocking.cols);
  team.each(down * across, [&](i64 task) {
    multiply_tile(job, blocking, task / across * blocking.rows, task % across * blocking.cols);
  });
}

}  // namespace

void run(Team& team, const Linear& op) {
  with_type(op.out, [&]<class T>(T) {
    const i64 M = op.out.rows, inputs = op.in.cols, outputs = op.out.cols;
    multiply<T>(team, {.out = op.out.as<T>(),
                       .a = {op.in.as<T>(), inputs},
                       .b = {op.weight.as<T>(), inputs, true},
                       .product = {M, outputs, inputs},
                       .bias = op.bias.as<T>(),
                       .gelu = op.gelu.as<T>()});
  });
}

void run(Team& team, const LinearBackward& op) {
  with_type(op.d_out, [&]<class T>(T) {
    const i64 M = op.in.rows, inputs = op.in.cols, outputs = op.d_out.cols;
    const T *d_out = op.d_out.as<T>(), *in = op.in.as<T>(), *weight = op.weight.as<T>();

    // d_in (M, inputs) = d_out (M, outputs) * weight (outputs, inputs)
    multiply<T>(team, {op.d_in.as<T>(), {d_out, outputs}, {weight, inputs}, {M, inputs, outputs}});
    if (!op.d_weight) return;
    // d_weight (outputs, inputs) += transpose(d_out) (outputs, M) * in (M, inputs)
    multiply<T>(team, {op.d_weight.as<T>(), {d_out, outputs, true}, {in, inputs}, {outputs, inputs, M, !op.overwrite}});
    if (!op.d_bias) return;
    sum_over_rows(team, op.d_out, outputs, {op.d_bias},
                  [&](auto* row, i64, float* sum) { add_row(sum, row, outputs); });
  });
}

void run(Team& team, const Multiply& op) {
  with_type(op.out.top, [&]<class T>(T) {
    multiply<T>(team, {.out = op.out.top.as<T>(),
                       .a = {op.a.top.as<T>(), op.a.stride, op.transpose_a},
                       .b = {op.b.top.as<T>(), op.b.stride, op.transpose_b},
                       .product = {op.out.rows, op.out.cols, op.transpose_a ? op.a.rows : op.a.cols, op.add},
                       .stride = op.out.stride,
                       .scale = op.scale});
  });
}

}  // namespace cpu
