// Sums down the columns of a matrix, for the gradients of biases and norms, without floating-point
// atomics: one kernel sums groups of rows, and the same kernel then sums the groups.
#pragma once

#include "kernels/cuda/pack.cuh"

namespace gpu {

// A Term says what is summed: add(sums, row, col, available) adds one pack to each of `count` sums.
template <class T>
struct Elements {
  static constexpr int count = 1;
  const T* matrix;
  i64 stride;
  __device__ void add(Pack* sums, i64 row, i64 col, i64 available) const {
    sums[0] += load(matrix + row * stride + col, available);
  }
};

// Block (x, y) sums a chunk of columns over the rows of group y. out is (Term::count, groups, cols).
template <class Term, class Out>
__global__ void __launch_bounds__(block_size) column_sums_kernel(Out* out, bool add, Term term, i64 rows, i64 cols) {
  __shared__ float by_warp[Term::count][warps_per_block][chunk_size];
  const i64 first = static_cast<i64>(blockIdx.x) * chunk_size, col = first + my_column();
  Pack sums[Term::count] = {};
  if (col < cols) {
#pragma unroll 4
    for (i64 row = blockIdx.y * warps_per_block + my_warp(); row < rows; row += gridDim.y * warps_per_block) {
      term.add(sums, row, col, cols - col);
    }
  }
  for (int s = 0; s < Term::count; ++s) {
    for (int i = 0; i < pack_size; ++i) by_warp[s][my_warp()][my_column() + i] = sums[s][i];
  }
  __syncthreads();  // From here a thread has one column, and reads every warp's share of it.

  static_assert(block_size == chunk_size);
  if (first + threadIdx.x >= cols) return;
  for (int s = 0; s < Term::count; ++s) {
    Out& result = out[(s * gridDim.y + blockIdx.y) * cols + first + threadIdx.x];
    float sum = 0;
    for (int warp = 0; warp < warps_per_block; ++warp) sum += by_warp[s][warp][threadIdx.x];
    result = narrow<Out>(add ? widen(result) + sum : sum);
  }
}

// outputs[s][col] += the sum over the rows of the term's s-th value.
template <class T, class Term>
void add_column_sums(const Context& context, T* const (&outputs)[Term::count], Term term, i64 rows, i64 cols) {
  const i64 groups = std::min(max_row_groups, ceil_div(rows, 8 * warps_per_block));
  const i64 chunks = ceil_div(cols, chunk_size);
  float* partial = context.scratch_floats(Term::count * groups * cols);
  launch(context, column_sums_kernel<Term, float>, {chunks, groups}, block_size, partial, false, term, rows, cols);
  for (int s = 0; s < Term::count; ++s) {
    launch(context, column_sums_kernel<Elements<float>, T>, {chunks}, block_size, outputs[s], true,
           Elements<float>{partial + s * groups * cols, cols}, groups, cols);
  }
}

}  // namespace gpu
