// The mask that keeps packed conversations apart in cuDNN's attention. Of cuDNN's ways to pack, only a mask that is
// added to the scores has a deterministic backward pass on every card.
#include "kernels/cuda/pack.cuh"

namespace gpu {
namespace {

// exp of a score this far below the largest is exactly 0. It is finite because a query may see nothing of the first
// tiles, and a running softmax would then compute infinity minus infinity.
constexpr float hidden = -65536;

__global__ void __launch_bounds__(max_threads) conversation_mask_kernel(ConversationMask op) {
  const i64 row = blockIdx.x, T = op.mask.cols;
  const int c = my_column<wide>();
  if (c >= T) return;
  const i64 first_key = row % T - position_of(op.positions, row, T);
  Pack<wide> added;
  for (int i = 0; i < wide; ++i) added[i] = c + i < first_key ? hidden : 0;
  store<bf16, wide>(op.mask, row, c, added);
}

}  // namespace

void run(const Context& context, const ConversationMask& op) {
  launch(context, conversation_mask_kernel, thread_per_pack(op.mask.rows, op.mask.cols / wide), op);
}

}  // namespace gpu
