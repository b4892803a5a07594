// Token and position embeddings. Forward copies a row of each table to each row of (M, C). So backward adds to each row
// of a table the gradients of all the rows that used it.
#include "kernels/cuda/column_sums.cuh"

namespace gpu {
namespace {

constexpr int token_threads = 256;  // In a block that sums one token's rows.

template <class T, int N>
__global__ void __launch_bounds__(max_threads) embedding_kernel(Embedding op) {
  const int row = blockIdx.x, position = position_of(op.positions, row, op.tokens.cols), c = my_column<N>();
  if (c >= op.out.cols) return;
  const Stored<T, N> token = load<T, N>(op.token_table, at<int>(op.tokens, 0, row), c);
  Pack<N> out = op.position_table.data ? load<T, N>(op.position_table, position, c) : Stored<T, N>{};
  out += token;
  store<T>(op.out, row, c, out);
}

// The rows of one token are neighbours in `order`. There is a block for each place in `order` and each 32 packs of
// columns, but only the one at the start of a token's run has work: it sums the whole run. The commonest token is 4% of
// English text, so a run can be thousands of rows long, and the block's warps share them out.
template <class T, int N>
__global__ void __launch_bounds__(token_threads) token_gradient_kernel(EmbeddingBackward op) {
  const auto row_at = [&](int place) { return at<int>(op.order, 0, place); };
  const int start = blockIdx.x, token = at<int>(op.tokens, 0, row_at(start));
  const auto in_run = [&](int place) { return place < op.d_out.rows && at<int>(op.tokens, 0, row_at(place)) == token; };
  if (start > 0 && in_run(start - 1)) return;

  // Find the end of the run: double the step until it overshoots, then halve it.
  int last = start, step = 1;
  while (in_run(start + step)) step *= 2;
  for (step /= 2; step > 0; step /= 2) last += in_run(last + step) ? step : 0;

  const int c = (blockIdx.y * warp_size + my_lane()) * N, end = c < op.d_out.cols ? last + 1 : 0;
  Pack<N> sum = {};
  const auto fetch = [&](int place) { return load<T, N>(op.d_out, row_at(place), c); };
  walk<4>(start + my_warp(), end, token_threads / warp_size, fetch, [&](int, const Pack<N>& d) { sum += d; });
  sum = sum_over_warps<token_threads / warp_size>(sum);
  if (my_warp() > 0 || c >= op.d_out.cols) return;
  sum += load<T, N>(op.d_token_table, token, c);
  store<T>(op.d_token_table, token, c, sum);
}

}  // namespace

void run(const Context& context, const Embedding& op) {
  with_packs(op.out, op.out.cols, [&]<class T, int N>(Stored<T, N>) {
    launch(context, embedding_kernel<T, N>, thread_per_pack(op.out.rows, op.out.cols / N), op);
  });
}

void run(const Context& context, const EmbeddingBackward& op) {
  with_packs(op.d_out, op.d_out.cols, [&]<class T, int N>(Stored<T, N>) {
    const i64 packs = op.d_out.cols / N;
    const Grid grid{.x = op.d_out.rows, .y = ceil_div(packs, warp_size), .threads = token_threads};
    launch(context, token_gradient_kernel<T, N>, grid, op);
    if (!op.d_position_table) return;
    if (op.positions) {
      // In packed sequences, a position's rows are scattered as a token's are.
      const EmbeddingBackward by_position{
          .d_token_table = op.d_position_table, .d_out = op.d_out, .tokens = op.positions, .order = op.position_order};
      launch(context, token_gradient_kernel<T, N>, grid, by_position);
    } else {
      // With as many groups as positions, group t is position t of every sequence.
      const Grid positions = thread_per_pack(op.tokens.cols, packs);
      launch(context, sum_groups_kernel<T, T, N>, positions, op.d_position_table, op.d_out, true);
    }
  });
}

}  // namespace gpu
