// Rotary positions, with Qwen3's RMSNorm of each head before them if there are weights.
//
// Element i of a head and element i + D / 2 are a point, which is turned by an angle that depends on the position. So a
// thread takes a pack from the first half of a head together with the matching pack from the second. The cosines and
// sines in `rope_table`, and the norm's weights, are split into halves in the same way.
//
// A turn is undone by the opposite turn, and that is also its backward pass.
#include "kernels/cuda/column_sums.cuh"

namespace gpu {
namespace {

// A thread's place in a row of qkv. A block has a whole number of heads, and `team` threads for each of them.
template <class T, int N>
struct Seat {
  int half, team, head;
  int i;  // Its first element within the head.

  __device__ explicit Seat(int D)
      : half(D / 2), team(half / N), head(my_column<1>() / team), i(my_column<1>() % team * N) {}

  // The thread's 2 N values of head `h` in a row: N from the first half, then N from the second.
  template <class Value = T>
  __device__ Pack<2 * N> read(const Tensor& matrix, i64 row, int h) const {
    const int c = h * 2 * half + i;
    const Pack<N> halves[] = {load<Value, N>(matrix, row, c), load<Value, N>(matrix, row, c + half)};
    Pack<2 * N> both;
    for (int k = 0; k < 2 * N; ++k) both[k] = halves[k / N][k % N];
    return both;
  }
  template <class Value = T>
  __device__ void write(const Tensor& matrix, i64 row, int h, const Pack<2 * N>& both) const {
    Pack<N> halves[2];
    for (int k = 0; k < 2 * N; ++k) halves[k / N][k % N] = both[k];
    for (int part = 0; part < 2; ++part) store<Value>(matrix, row, (h * 2 + part) * half + i, halves[part]);
  }

  // Gives each thread the means, over its head, of two quantities. Two calls in a row need different shared arrays.
  __device__ Pack<2> head_means(const Pack<2>& mine, Pack<2>* by_thread) const {
    by_thread[threadIdx.x] = mine;
    __syncthreads();  // No thread may read a share before it has been written.
    Pack<2> sum = {};
    for (int k = 0; k < team; ++k) sum += by_thread[threadIdx.x - i / N + k];
    return {sum[0] * (0.5F / half), sum[1] * (0.5F / half)};
  }
};

// `angles` holds n / 2 cosines and then n / 2 sines. `direction` is 1, or -1 to turn back.
template <int n>
__device__ Pack<n> turn(const Pack<n>& x, const Pack<n>& angles, float direction) {
  Pack<n> turned;
  for (int u = 0, v = n / 2; v < n; ++u, ++v) {
    turned[u] = x[u] * angles[u] - direction * x[v] * angles[v];
    turned[v] = x[v] * angles[u] + direction * x[u] * angles[v];
  }
  return turned;
}

// A block has some heads of one row. With weights the grid also covers the value heads, which are only copied.
template <class T, int N>
__global__ void __launch_bounds__(max_threads) rotary_kernel(Rotary op, float direction) {
  __shared__ Pack<2> by_thread[max_threads];
  const Seat<T, N> seat(op.shape.D);
  const int row = blockIdx.x, position = position_of(op.positions, row, op.shape.T);
  const bool is_value = seat.head >= op.shape.H + op.shape.K;
  Pack<2 * N> x = seat.read(op.in, row, seat.head);
  const Pack<2 * N> angles = seat.template read<float>(op.rope_table, position, 0);

  if (op.q_weight.data) {
    const Pack<2 * N> weight = seat.read(seat.head < op.shape.H ? op.q_weight : op.k_weight, 0, 0);
    float squares = 0;
    for (int k = 0; k < 2 * N; ++k) squares += x[k] * x[k];
    const float scale = rsqrtf(seat.head_means({squares}, by_thread)[0] + op.epsilon);
    for (int k = 0; k < 2 * N; ++k) x[k] *= is_value ? 1 : scale * weight[k];
  }
  seat.write(op.out, row, seat.head, is_value ? x : turn(x, angles, direction));
}

// Backward with weights: turn back, then RMSNorm's gradient as layernorm.cu gives it. A block has a group of rows (see
// column_sums.cuh). All query heads share one weight, so d_q_weight in `op` has been replaced by a matrix with a row
// for each group and head, and likewise d_k_weight.
template <class T, int N>
__global__ void __launch_bounds__(max_threads, 1) normed_rotary_backward_kernel(RotaryBackward op) {
  __shared__ Pack<2> by_thread[2][max_threads];
  const Seat<T, N> seat(op.shape.D);
  const bool is_query = seat.head < op.shape.H;
  const Pack<2 * N> weight = seat.read(is_query ? op.q_weight : op.k_weight, 0, 0);
  Pack<2 * N> d_weight = {};

  for (int row = blockIdx.x, parity = 0; row < op.gradient.rows; row += gridDim.x, parity ^= 1) {
    const Pack<2 * N> x = seat.read(op.in, row, seat.head);
    const Pack<2 * N> angles = seat.template read<float>(op.rope_table, position_of(op.positions, row, op.shape.T), 0);
    Pack<2 * N> d = turn(seat.read(op.gradient, row, seat.head), angles, -1);

    Pack<2> means = {};  // Of x^2, and of g x where g = d * weight.
    for (int k = 0; k < 2 * N; ++k) means += {x[k] * x[k], d[k] * weight[k] * x[k]};
    means = seat.head_means(means, by_thread[parity]);
    const float scale = rsqrtf(means[0] + op.epsilon), mean_gn = means[1] * scale;
    for (int k = 0; k < 2 * N; ++k) {
      d_weight[k] += d[k] * (x[k] * scale);
      d[k] = scale * (d[k] * weight[k] - x[k] * scale * mean_gn);
    }
    seat.write(op.gradient, row, seat.head, d);
  }
  const i64 slot = (is_query ? seat.head : seat.head - op.shape.H) * gridDim.x + blockIdx.x;
  if (op.d_q_weight.data) seat.template write<float>(is_query ? op.d_q_weight : op.d_k_weight, slot, 0, d_weight);
}

// Each block gets the same number of whole heads, and as many as fit.
Grid thread_per_seat(i64 rows, i64 heads, i64 team) {
  if (team > max_threads) throw Error("on a GPU, rotary positions need a smaller head size. Use more --heads.");
  i64 in_block = max_threads / team;
  while (heads % in_block != 0) --in_block;
  return {.x = rows, .y = heads / in_block, .threads = in_block * team};
}

void turn_heads(const Context& context, const Rotary& op, float direction) {
  const i64 heads = op.shape.H + (op.q_weight ? 2 : 1) * op.shape.K, half = op.shape.D / 2;
  with_packs(op.in, half, [&]<class T, int N>(Stored<T, N>) {
    launch(context, rotary_kernel<T, N>, thread_per_seat(op.in.rows, heads, half / N), op, direction);
  });
}

}  // namespace

void run(const Context& context, const Rotary& op) { turn_heads(context, op, 1); }

void run(const Context& context, RotaryBackward op) {
  if (!op.q_weight) {
    return turn_heads(context,
                      {.out = op.gradient,
                       .in = op.gradient,
                       .rope_table = op.rope_table,
                       .shape = op.shape,
                       .positions = op.positions},
                      -1);
  }
  with_packs(op.in, op.shape.D / 2, [&]<class T, int N>(Stored<T, N>) {
    const Grid grid = in_groups(thread_per_seat(op.in.rows, op.shape.H + op.shape.K, op.shape.D / 2 / N));
    ColumnSums sums;
    op.d_q_weight = sums.partial_for(context, op.d_q_weight, op.shape.H * grid.x);
    op.d_k_weight = sums.partial_for(context, op.d_k_weight, op.shape.K * grid.x);
    launch(context, normed_rotary_backward_kernel<T, N>, grid, op);
    finish<T>(context, sums);
  });
}

}  // namespace gpu
