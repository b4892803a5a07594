// Sums dK and dV over the query heads that share a key head, when each is in a different call of cuDNN. The heads come
// in order on one stream and each element has one owner, so the bits never vary. Only the whole sum is rounded to bf16.
#include "kernels/cuda/pack.cuh"

namespace gpu {
namespace {

// cuDNN takes only heads whose size is a multiple of 8, so no pack lies partly in dK and partly in dV.
__global__ void add_key_gradients_kernel(AddKeyGradients op) {
  const AttentionShape& s = op.shape;
  const i64 first = (static_cast<i64>(blockIdx.x) * blockDim.x + threadIdx.x) * wide;
  const i64 row = first / op.d_kv.cols, col = first % op.d_kv.cols;
  if (row >= s.T) return;

  const i64 group = s.H / s.K, place_in_group = op.head % group, key_head = op.head / group;
  Pack<wide> sum = load<bf16, wide>(op.d_kv, row, col);
  if (place_in_group > 0) sum += load<float, wide>(op.sums, row, col);
  if (place_in_group < group - 1) {
    store<float, wide>(op.sums, row, col, sum);
  } else {
    const i64 half = op.d_kv.cols / 2;
    const i64 head_in_row = col < half ? s.H + key_head : s.H + s.K + key_head;
    store<bf16, wide>(op.d_qkv, row, head_in_row * s.D + col % half, sum);
  }
}

}  // namespace

void run(const Context& context, const AddKeyGradients& op) {
  constexpr i64 threads = 256;
  launch(context, add_key_gradients_kernel, {.x = ceil_div(op.d_kv.size() / wide, threads), .threads = threads}, op);
}

}  // namespace gpu
