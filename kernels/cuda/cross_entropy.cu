// Softmax, cross-entropy and its gradient. A block has a row of logits. It reads the row once for the
// maximum and the sum together, then once more, from cache, to overwrite it with the gradient.
#include "kernels/cuda/pack.cuh"

namespace gpu {
namespace {

constexpr int max_threads = 1024;

// The sum of exp(logit - largest) over some logits.
struct Partition {
  float largest, sum;

  __device__ Partition over_warp() const {
    const float all = warp_max(largest);
    return {all, warp_sum(sum * expf(largest - all))};
  }
};

// Finite, so that the difference between two empty partitions is not NaN.
constexpr float lowest = -3e38F;

template <class T>
__global__ void __launch_bounds__(max_threads) cross_entropy_kernel(T* all_logits, ExactSum* loss, const int* targets,
                                                                    int vocab, int padded, float gradient_scale) {
  __shared__ Partition by_warp[max_threads / warp_size];
  T* logits = all_logits + static_cast<i64>(blockIdx.x) * padded;
  const int first = threadIdx.x * pack_size, step = blockDim.x * pack_size;
  const int target = targets[blockIdx.x];
  const float target_logit = widen(logits[target]);

  Partition mine{lowest, 0};
  for (int v = first; v < vocab; v += step) {
    const Pack x = load(logits + v, vocab - v);
    float largest = mine.largest;
    for (int i = 0; i < pack_size; ++i) largest = v + i < vocab ? fmaxf(largest, x[i]) : largest;
    mine = {largest, mine.sum * expf(mine.largest - largest)};
    for (int i = 0; i < pack_size; ++i) mine.sum += v + i < vocab ? expf(x[i] - largest) : 0;
  }
  mine = mine.over_warp();
  if (my_lane() == 0) by_warp[my_warp()] = mine;
  __syncthreads();  // Every warp's share is in, and every thread has read the target's logit.
  const bool has_warp = my_lane() < static_cast<int>(blockDim.x) / warp_size;
  const Partition row = (has_warp ? by_warp[my_lane()] : Partition{lowest, 0}).over_warp();

  if (loss && threadIdx.x == 0) add_to_bin(loss->bins, ExactSum::split(logf(row.sum) + (row.largest - target_logit)));
  if (gradient_scale == 0) return;

  const float scale = gradient_scale / row.sum;
  for (int v = first; v < padded; v += step) {
    Pack x = load(logits + v, padded - v);
    for (int i = 0; i < pack_size; ++i) {
      x[i] = v + i < vocab ? expf(x[i] - row.largest) * scale - (v + i == target ? gradient_scale : 0) : 0;
    }
    store(logits + v, x, padded - v);
  }
}

}  // namespace

void run(const Context& context, const CrossEntropy& op) {
  // About four packs a thread. Large blocks keep few rows in flight, which is why the second read hits the cache.
  const i64 threads = std::min<i64>(max_threads, round_up(ceil_div(op.logits.cols, 4 * pack_size), warp_size));
  with_type(op.logits, [&]<class T>(T) {
    launch(context, cross_entropy_kernel<T>, {op.logits.rows}, static_cast<int>(threads), op.logits.as<T>(), op.loss,
           op.targets.as<int>(), op.vocab, op.logits.cols, op.gradient_scale);
  });
}

}  // namespace gpu
