// Causal attention in tiles, for any head size and length. It runs where cuDNN's does not: in fp32, on shapes that
// cuDNN refuses, and in builds without it. It uses no tensor cores.
//
// As in FlashAttention, the (T, T) matrix of scores is never stored. A block owns 64 positions of one head and 64 of
// its D output columns, and walks over the tiles of other positions that the mask allows:
//
//   for each tile of 64 keys, up to the block's own positions:
//     S = Q K' / sqrt(D)      (64, 64), in registers
//     O += exp(S) V           (64, 64), divided by the row sums of exp(S) at the end
//
// Each output has one owner, who sums in a fixed order, so no atomics are needed. That is why backward is two kernels:
// one owns queries and gives dQ, the other owns keys and gives dK and dV. Both rebuild the softmax from logsumexp.
//
// In a packed sequence, the walk leaves out the tiles that hold only other conversations.
#include <cfloat>

#include "kernels/cuda/pack.cuh"

namespace gpu {
namespace {

// A tile is 64 x 64. The block's threads form a 16 x 16 square, so each holds a 4 x 4 Patch of a tile in registers:
// every 16th row and every 16th column, starting from its own place in the square.
constexpr int side = 64;
constexpr int span = 16;
constexpr int patch_side = side / span;
constexpr int block_size = span * span;
using Patch = float[patch_side][patch_side];

// The two factors of a product of tiles. Shared memory has 32 banks, and reads from one bank take turns. The extra
// column puts the elements of a tile's column in different banks.
struct Shared {
  float left[side][side + 1], right[side][side + 1];
};

__device__ int patch_row(int i) { return threadIdx.x / span + i * span; }
__device__ int patch_col(int j) { return threadIdx.x % span + j * span; }

// One head's (T, D) matrix inside a wider tensor.
template <class Value>
struct Matrix {
  Value* data;
  i64 stride;
  int T, D;
};

// The sequence, the head, the 64 positions and the 64 columns that this block owns.
template <class Value>
struct Place {
  AttentionShape shape;
  int sequence, head, first, column;
  float scale;

  // `heads` is H for a block that owns queries, and K for one that owns keys.
  __device__ Place(AttentionShape s, int heads)
      : shape(s),
        sequence(blockIdx.x / heads % s.B),
        head(blockIdx.x % heads),
        first(blockIdx.x / heads / s.B * side),
        column(blockIdx.y * side),
        scale(1 / sqrtf(static_cast<float>(s.D))) {}

  // Head `h` of this sequence, in a tensor with a row for each token. In qkv the query heads come first, and each key
  // head and value head serves H / K of them.
  __device__ Matrix<Value> of(const Tensor& tensor, i64 h) const {
    return {&at<Value>(tensor, sequence * shape.T, h * shape.D), tensor.cols, static_cast<int>(shape.T),
            static_cast<int>(shape.D)};
  }
  __device__ Matrix<Value> keys(const Tensor& qkv, int h) const { return of(qkv, shape.H + h * shape.K / shape.H); }
  __device__ Matrix<Value> values(const Tensor& qkv, int h) const {
    return of(qkv, shape.H + shape.K + h * shape.K / shape.H);
  }

  // The first key that query t sees. It never falls as t rises. Queries past the end count as the last one.
  __device__ int first_key(const Tensor& positions, int t) const {
    if (!shape.packed) return 0;
    const int query = t < shape.T ? t : static_cast<int>(shape.T) - 1;
    return query - position_of(positions, sequence * shape.T + query, shape.T);
  }

  // Where position t of query head h is in logsumexp and in delta, which are (B, H, T).
  __device__ i64 index(int h, int t) const { return (sequence * shape.H + h) * shape.T + t; }
};

// The whole block copies the tile at (row, col) to shared memory. What lies outside the matrix reads as 0.
template <class Value>
__device__ void load_tile(float (&tile)[side][side + 1], Matrix<Value> from, int row, int col) {
  const int c = threadIdx.x % side;
#pragma unroll 8
  for (int step = 0; step < side; step += block_size / side) {
    const int r = step + threadIdx.x / side;
    tile[r][c] = row + r < from.T && col + c < from.D ? widen(from.data[(row + r) * from.stride + col + c]) : 0;
  }
}

template <class Value>
__device__ void store_patch(Matrix<Value> to, const Place<Value>& place, const Patch& patch) {
  for (int i = 0; i < patch_side; ++i) {
    for (int j = 0; j < patch_side; ++j) {
      const int r = place.first + patch_row(i), c = place.column + patch_col(j);
      if (r < to.T && c < to.D) to.data[r * to.stride + c] = narrow<Value>(patch[i][j]);
    }
  }
}

// sums += left * right, or left * transpose(right), once all threads have filled the two tiles.
template <bool transposed>
__device__ void multiply_tiles(Patch& sums, const Shared& shared, int depth) {
  __syncthreads();  // No thread may read a tile that others are still filling.
#pragma unroll 4
  for (int k = 0; k < depth; ++k) {
    for (int i = 0; i < patch_side; ++i) {
      for (int j = 0; j < patch_side; ++j) {
        sums[i][j] +=
            shared.left[patch_row(i)][k] * (transposed ? shared.right[patch_col(j)][k] : shared.right[k][patch_col(j)]);
      }
    }
  }
  __syncthreads();  // No thread may refill a tile that others are still reading.
}

// dots += the dot products of 64 rows of x with 64 rows of y.
template <class Value>
__device__ void add_dots(Patch& dots, Shared& shared, Matrix<Value> x, int x_row, Matrix<Value> y, int y_row) {
  for (int col = 0; col < x.D; col += side) {
    load_tile(shared.left, x, x_row, col);
    load_tile(shared.right, y, y_row, col);
    multiply_tiles<true>(dots, shared, x.D - col < side ? x.D - col : side);
  }
}

// sums += weights * the tile of y at (y_row, column).
template <class Value>
__device__ void add_weighted_rows(Patch& sums, Shared& shared, const Patch& weights, Matrix<Value> y, int y_row,
                                  int column) {
  for (int i = 0; i < patch_side; ++i) {
    for (int j = 0; j < patch_side; ++j) shared.left[patch_row(i)][patch_col(j)] = weights[i][j];
  }
  load_tile(shared.right, y, y_row, column);
  multiply_tiles<false>(sums, shared, y.T - y_row < side ? y.T - y_row : side);
}

// exp would overflow unless each row's largest score is subtracted first, and that is not known until the last tile.
// So the softmax is taken "online": when a tile raises a row's maximum, what was summed so far is scaled down to match.
template <class Value>
__global__ void __launch_bounds__(block_size, 2) forward_kernel(Attention op) {
  __shared__ Shared shared;
  const Place<Value> place(op.shape, op.shape.H);
  const int h = place.head;
  const Matrix<Value> q = place.of(op.qkv, h), k = place.keys(op.qkv, h), v = place.values(op.qkv, h);
  Patch attended = {};
  float largest[patch_side], sum[patch_side] = {};
  // A query may see nothing of the first tiles. With a maximum of -infinity, subtracting that would give NaN.
  for (float& value : largest) value = -FLT_MAX;

  for (int keys = place.first_key(op.positions, place.first) / side * side; keys <= place.first; keys += side) {
    Patch p = {};
    add_dots(p, shared, q, place.first, k, keys);
    for (int i = 0; i < patch_side; ++i) {
      const int query = place.first + patch_row(i), first_key = place.first_key(op.positions, query);
      float raised = largest[i];
      for (int j = 0; j < patch_side; ++j) {
        const int key = keys + patch_col(j);
        p[i][j] = first_key <= key && key <= query ? p[i][j] * place.scale : -INFINITY;
        raised = fmaxf(raised, p[i][j]);
      }
      raised = warp_max<span>(raised);
      const float shrink = expf(largest[i] - raised);
      largest[i] = raised;
      sum[i] *= shrink;
      for (int j = 0; j < patch_side; ++j) {
        p[i][j] = expf(p[i][j] - raised);
        sum[i] += p[i][j];
        attended[i][j] *= shrink;
      }
    }
    add_weighted_rows(attended, shared, p, v, keys, place.column);
  }

  for (int i = 0; i < patch_side; ++i) {
    const float total = warp_sum<span>(sum[i]);
    for (int j = 0; j < patch_side; ++j) attended[i][j] /= total;
    const int t = place.first + patch_row(i);
    // Every thread that shares row t has the same total, so only the owner of column 0 stores it.
    if (t >= q.T || place.column + patch_col(0) > 0) continue;
    at<float>(op.logsumexp, 0, place.index(h, t)) = largest[i] + logf(total);
  }
  store_patch(place.of(op.out, h), place, attended);
}

// delta = rowsum(dO O), which the softmax's gradient needs. Each row of the block's square takes a position at a time.
template <class Value>
__global__ void __launch_bounds__(block_size) delta_kernel(AttentionBackward op, Tensor delta) {
  const Place<Value> place(op.shape, op.shape.H);
  const Matrix<Value> o = place.of(op.out, place.head), d_o = place.of(op.d_out, place.head);
  for (int i = 0; i < patch_side; ++i) {
    const int t = place.first + patch_row(i);
    float sum = 0;
    for (int d = patch_col(0); t < o.T && d < o.D; d += span) {
      sum += widen(d_o.data[t * d_o.stride + d]) * widen(o.data[t * o.stride + d]);
    }
    sum = warp_sum<span>(sum);
    if (t < o.T && patch_col(0) == 0) at<float>(delta, 0, place.index(place.head, t)) = sum;
  }
}

// With P the softmax: dS = P (dO V' - delta) / sqrt(D), dQ = dS K, dK = dS' Q, dV = P' dO.
// A block that owns keys computes the transposes of P and dS, by swapping the factors. Its head served H / K query
// heads, so it sums over those too, one after another.
template <class Value, bool owns_keys>
__global__ void __launch_bounds__(block_size) backward_kernel(AttentionBackward op, Tensor delta) {
  __shared__ Shared shared;
  const Place<Value> place(op.shape, owns_keys ? op.shape.K : op.shape.H);
  const int group = owns_keys ? op.shape.H / op.shape.K : 1, first_head = place.head * group;
  const Matrix<Value> k = place.keys(op.qkv, first_head), v = place.values(op.qkv, first_head);
  // A key is seen by the queries from its own position on, and a query sees the keys up to its own.
  const int begin = owns_keys ? place.first : place.first_key(op.positions, place.first) / side * side;
  const int end = owns_keys ? k.T : place.first + 1;
  Patch d_own = {}, d_v = {};

  for (int h = first_head; h < first_head + group; ++h) {
    const Matrix<Value> q = place.of(op.qkv, h), d_o = place.of(op.d_out, h);
    for (int other = begin; other < end; other += side) {
      if (owns_keys && place.first_key(op.positions, other) >= place.first + side) break;
      Patch p = {}, d_s = {};
      add_dots(p, shared, owns_keys ? k : q, place.first, owns_keys ? q : k, other);
      add_dots(d_s, shared, owns_keys ? v : d_o, place.first, owns_keys ? d_o : v, other);
      for (int i = 0; i < patch_side; ++i) {
        for (int j = 0; j < patch_side; ++j) {
          const int mine = place.first + patch_row(i), theirs = other + patch_col(j);
          const int query = owns_keys ? theirs : mine, key = owns_keys ? mine : theirs;
          const bool visible = place.first_key(op.positions, query) <= key && key <= query && query < q.T;
          const i64 index = place.index(h, query);
          p[i][j] = visible ? expf(p[i][j] * place.scale - at<float>(op.logsumexp, 0, index)) : 0;
          d_s[i][j] = visible ? p[i][j] * (d_s[i][j] - at<float>(delta, 0, index)) * place.scale : 0;
        }
      }
      add_weighted_rows(d_own, shared, d_s, owns_keys ? q : k, other, place.column);
      if (owns_keys) add_weighted_rows(d_v, shared, p, d_o, other, place.column);
    }
  }
  store_patch(owns_keys ? place.keys(op.d_qkv, first_head) : place.of(op.d_qkv, first_head), place, d_own);
  if (owns_keys) store_patch(place.values(op.d_qkv, first_head), place, d_v);
}

Grid block_per_tile(const AttentionShape& shape, i64 heads) {
  return {.x = shape.B * heads * ceil_div(shape.T, side), .y = ceil_div(shape.D, side), .threads = block_size};
}

}  // namespace

void run(const Context& context, const Attention& op) {
  const Grid grid = block_per_tile(op.shape, op.shape.H);
  with_type(op.qkv, [&]<class Value>(Value) { launch(context, forward_kernel<Value>, grid, op); });
}

void run(const Context& context, const AttentionBackward& op) {
  const Grid queries = block_per_tile(op.shape, op.shape.H), keys = block_per_tile(op.shape, op.shape.K);
  const Tensor delta = context.scratch(op.shape.B * op.shape.H * op.shape.T);
  with_type(op.qkv, [&]<class Value>(Value) {
    launch(context, delta_kernel<Value>, {.x = queries.x, .threads = block_size}, op, delta);
    launch(context, backward_kernel<Value, false>, queries, op, delta);
    launch(context, backward_kernel<Value, true>, keys, op, delta);
  });
}

}  // namespace gpu
