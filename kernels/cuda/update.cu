// From gradients to new weights, in the order of a step:
//
//   AddGradients   adds the micro-batches' gradients to their sum, in a fixed order
//   SumSquares     takes this rank's share of the gradient's norm
//   ClipScale      turns the whole norm into the factor that clips the gradient
//   AdamW          updates the moments and the weights, reading and writing each value once
//
// These work on a rank's slice of the parameters, seen as one long run of whole chunks. No result may depend on where a
// slice begins or ends, because that changes with the number of ranks.
#include "kernels/cuda/pack.cuh"

namespace gpu {
namespace {

// A thread for each pack of a run. Whole chunks are whole packs.
Grid thread_per_pack(const Tensor& run) { return {ceil_div(run.size(), Grid{}.threads * wide)}; }
__device__ i64 my_offset() { return (static_cast<i64>(blockIdx.x) * blockDim.x + threadIdx.x) * wide; }

// Floating-point addition gives other bits in another order, so a thread takes its pack through the parts one by one.
template <class Sum, class Part>
__global__ void add_gradients_kernel(AddGradients op) {
  const i64 first = my_offset();
  if (first >= op.sum.rows * op.sum.cols) return;
  Pack<wide> sum = op.from_zero ? Stored<Sum, wide>{} : load<Sum, wide>(op.sum, 0, first);
  const auto fetch = [&](int row) { return load<Part, wide>(op.parts, row, first); };
  walk<4>(0, op.parts.rows, 1, fetch, [&](int row, const Pack<wide>& part) {
    // In fp32 the rounding does nothing, and the compiler removes it together with its random numbers.
    const Random random = op.noise.random.at(op.first_part + row);
    for (int i = 0; i < wide; ++i) {
      sum[i] = widen(narrow_randomly<Sum>(sum[i] + part[i], random.at(op.noise.first + first + i)));
    }
  });
  store<Sum>(op.sum, 0, first, sum);
}

// The block has a thread for each bin of an ExactSum.
constexpr int warps = ExactSum::bin_count / warp_size;
static_assert(warp_size * wide == chunk_size, "a warp holds one chunk");

// The squares are summed in floating point only within a chunk, which no slice cuts, and the chunks' sums are added
// exactly, as integers. The block first collects its chunks in bins of its own, in shared memory, because atomic
// additions to the same few global bins would queue up.
template <class T>
__global__ void sum_squares_kernel(SumSquares op, i64 chunks) {
  __shared__ i64 bins[ExactSum::bin_count];
  bins[threadIdx.x] = 0;
  __syncthreads();  // No warp may add to a bin that another has yet to clear.

  const auto fetch = [&](int chunk) { return load<T, wide>(op.values, 0, chunk * chunk_size + my_lane() * wide); };
  walk<2>(blockIdx.x * warps + my_warp(), chunks, gridDim.x * warps, fetch, [&](int, const Pack<wide>& x) {
    float sum = 0;
    for (int i = 0; i < wide; ++i) sum += x[i] * x[i];
    sum = warp_sum(sum);
    if (my_lane() == 0) add_to_bin(bins, ExactSum::split(sum));
  });
  __syncthreads();  // A bin is complete only when every warp has finished.
  if (bins[threadIdx.x] != 0) add_to_bin(op.total->bins, {static_cast<int>(threadIdx.x), bins[threadIdx.x]});
}

__global__ void clip_scale_kernel(ClipScale op) { *op.scale = op.totals->clip_scale(op.max_norm); }

// The formula is AdamRule::apply, in ops.h.
// `exact` is the copy of the weights in which updates accumulate. It is fp32, unless bf16 weights have no master copy.
template <class Exact>
__global__ void adamw_kernel(AdamW op, Tensor exact) {
  const i64 first = my_offset();
  const float scale = *op.scale;
  if (first >= exact.rows * exact.cols || scale < 0) return;
  Pack<wide> weight = load<Exact, wide>(exact, 0, first), gradient = load<Exact, wide>(op.gradient, 0, first);
  Pack<wide> mean = load<float, wide>(op.mean, 0, first), variance = load<float, wide>(op.variance, 0, first);
  for (int i = 0; i < wide; ++i) {
    const float updated = op.rule.apply(weight[i], gradient[i] * scale, mean[i], variance[i], first < op.decayed);
    weight[i] = widen(narrow_randomly<Exact>(updated, op.noise.random.at(op.noise.first + first + i)));
  }
  store<Exact>(exact, 0, first, weight);
  store<float>(op.mean, 0, first, mean);
  store<float>(op.variance, 0, first, variance);
  if (!op.master.data) return;
  // The copy that the model computes with.
  for (int i = 0; i < wide; ++i)
    weight[i] = widen(narrow_randomly<bf16>(weight[i], op.noise.random.at(op.noise.first + first + i)));
  store<bf16>(op.weights, 0, first, weight);
}

}  // namespace

void run(const Context& context, const AddGradients& op) {
  with_type(op.sum, [&]<class Sum>(Sum) {
    with_type(op.parts,
              [&]<class Part>(Part) { launch(context, add_gradients_kernel<Sum, Part>, thread_per_pack(op.sum), op); });
  });
}

void run(const Context& context, const SumSquares& op) {
  const i64 chunks = op.values.size() / chunk_size;
  const Grid grid{.x = std::min<i64>(1024, ceil_div(chunks, warps)), .threads = ExactSum::bin_count};
  with_type(op.values, [&]<class T>(T) { launch(context, sum_squares_kernel<T>, grid, op, chunks); });
}

void run(const Context& context, const ClipScale& op) { launch(context, clip_scale_kernel, {.threads = 1}, op); }

void run(const Context& context, const AdamW& op) {
  const Tensor exact = op.master ? op.master : op.weights;
  with_type(exact,
            [&]<class Exact>(Exact) { launch(context, adamw_kernel<Exact>, thread_per_pack(exact), op, exact); });
}

}  // namespace gpu
