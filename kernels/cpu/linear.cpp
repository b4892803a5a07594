// Linear layers: one matrix product forward and two backward.
//
// The output of a product is cut into tiles, and a tile is one task. The sum over k is never divided among threads.
// Within a tile it is taken a slab at a time, so that the packed slab of b stays in the core's own cache while all the
// tile's rows pass over it. The bias and GELU are applied to a tile as soon as it is finished, while it is still in the
// cache.
#include "kernels/cpu/backend.h"
#include "kernels/cpu/gemm.h"

namespace cpu {
namespace {

// A slab of b is then at most 256 KB, and a band of a 24 KB.
constexpr i64 longest_side = 512, slab_depth = 128, band_rows = 48;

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

// gemm() reads a where it lies, if it can. It cannot read bf16, and the column of a wide matrix is slow to walk,
// because its elements compete for the same few places in the cache. Such a band of rows is copied to `spare`.
template <class T>
Factor<float> readable(float* spare, Factor<T> a, i64 m, i64 k) {
  if constexpr (std::is_same_v<T, float>) {
    if (!a.transposed || a.stride <= longest_side) return a;
  }
  if (a.transposed) std::swap(m, k);
  convert(spare, k, a.data, a.stride, m, k);
  return {spare, k, a.transposed};
}

// The (m, n) tile whose corner is at (row, col).
template <class T>
void multiply_tile(const Matmul<T>& job, i64 row, i64 col, i64 m, i64 n) {
  const i64 stride = job.stride, depth = job.product.k, corner = row * stride + col;

  // An fp32 tile is summed in place. A bf16 tile is summed in fp32 on the side, and rounded once.
  constexpr bool in_place = std::is_same_v<T, float>;
  float* panels = scratch((longest_side + band_rows) * slab_depth + (in_place ? 0 : m * n));
  float* spare = panels + longest_side * slab_depth;
  float* sums = in_place ? reinterpret_cast<float*>(job.out + corner) : spare + band_rows * slab_depth;
  const i64 sums_stride = in_place ? stride : n;
  if (job.product.add && !in_place) convert(sums, n, job.out + corner, stride, m, n);

  for (i64 first = 0; first < depth; first += slab_depth) {
    const i64 k = std::min(slab_depth, depth - first);
    const Panels b = pack(panels, job.b.from(first, col), k, n);
    for (i64 band = 0; band < m; band += band_rows) {
      const i64 rows = std::min(band_rows, m - band);
      gemm(sums + band * sums_stride, sums_stride, readable(spare, job.a.from(row + band, first), rows, k), b,
           {rows, n, k, first > 0 || job.product.add});
    }
  }

  for (i64 i = 0; i < m; ++i) {
    const i64 start = corner + i * stride;
    for (i64 j = 0; job.scale != 1 && j < n; ++j) sums[i * sums_stride + j] *= job.scale;
    if (job.bias) add_row(sums + i * sums_stride, job.bias + col, n);
    if (!in_place) convert(job.out + start, 0, sums + i * n, 0, 1, n);
    if (job.gelu) gelu_row(job.gelu + start, job.out + start, n);
  }
}

// Larger tiles copy their factors less often, but a small product must still feed several threads.
// Tiles are of about equal size, and start on a whole panel.
i64 tile_side(i64 length, const Product& whole) {
  i64 most = whole.m * whole.n * whole.k >= i64{1} << 28 ? longest_side : longest_side / 2;
  if (std::min({whole.m, whole.n, whole.k}) <= 64) most = 96;  // A thin one, as in LoRA, has little to copy.
  return round_up(ceil_div(length, ceil_div(length, most)), 32);
}

template <class T>
void multiply(Team& team, const Matmul<T>& job) {
  const i64 m = job.product.m, n = job.product.n, rows = tile_side(m, job.product), cols = tile_side(n, job.product);
  const i64 across = ceil_div(n, cols);
  team.each(ceil_div(m, rows) * across, [&](i64 task) {
    const i64 row = task / across * rows, col = task % across * cols;
    multiply_tile(job, row, col, std::min(rows, m - row), std::min(cols, n - col));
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
