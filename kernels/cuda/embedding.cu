// Token and position embeddings.
#include "kernels/cuda/column_sums.cuh"

namespace gpu {
namespace {

template <class T>
__global__ void embedding_kernel(T* out, const int* tokens, const T* token_table, const T* position_table, i64 M,
                                 i64 length, i64 C) {
  const i64 row = my_row();
  if (row >= M) return;
  for (i64 c = my_column(); c < C; c += chunk_size) {
    Pack sum = load(token_table + tokens[row] * C + c, C - c);
    sum += load(position_table + row % length * C + c, C - c);
    store(out + row * C + c, sum, C - c);
  }
}

// Equal tokens are neighbours in `order`. The warp at the start of such a run sums all of it, for one chunk
// of columns. Letting each row add itself with atomics would give other bits on every run.
template <class T>
__global__ void token_gradient_kernel(T* d_table, const T* d_out, const int* tokens, const int* order, i64 M, i64 C) {
  const i64 start = my_row(), c = blockIdx.y * chunk_size + my_column();
  if (start >= M || c >= C) return;
  const int token = tokens[order[start]];
  if (start > 0 && tokens[order[start - 1]] == token) return;

  // Finding the end first, by bisection, leaves a loop whose loads need not wait for each other.
  i64 last = start;
  for (i64 beyond = M; beyond - last > 1;) {
    const i64 middle = (last + beyond) / 2;
    (tokens[order[middle]] == token ? last : beyond) = middle;
  }
  Pack sum = load(d_table + token * C + c, C - c);
#pragma unroll 4
  for (i64 i = start; i <= last; ++i) sum += load(d_out + order[i] * C + c, C - c);
  store(d_table + token * C + c, sum, C - c);
}

}  // namespace

void run(const Context& context, const Embedding& op) {
  with_type(op.out, [&]<class T>(T) {
    launch(context, embedding_kernel<T>, warp_per_row(op.out.rows), block_size, op.out.as<T>(), op.tokens.as<int>(),
           op.token_table.as<T>(), op.position_table.as<T>(), op.out.rows, op.tokens.cols, op.out.cols);
  });
}

void run(const Context& context, const EmbeddingBackward& op) {
  with_type(op.d_out, [&]<class T>(T) {
    const i64 M = op.d_out.rows, C = op.d_out.cols;
    // Seen as (B, T * C), the positions' gradient is a sum over the rows, and wide enough to need no groups.
    const i64 sequence = op.tokens.cols * C;
    launch(context, column_sums_kernel<Elements<T>, T>, {ceil_div(sequence, chunk_size)}, block_size,
           op.d_position_table.as<T>(), true, Elements<T>{op.d_out.as<T>(), sequence}, op.tokens.rows, sequence);
    launch(context, token_gradient_kernel<T>, {warp_per_row(M).x, ceil_div(C, chunk_size)}, block_size,
           op.d_token_table.as<T>(), op.d_out.as<T>(), op.tokens.as<int>(), op.order.as<int>(), M, C);
  });
}

}  // namespace gpu
