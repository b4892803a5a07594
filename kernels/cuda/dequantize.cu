// Widens weights from 4 bits. Each thread reads one word of codes, and writes its 8 weights as one pack.
#include "kernels/cuda/pack.cuh"
#include "kernels/nf4.h"

namespace gpu {
namespace {

constexpr int packs_in_block = nf4::block_size / wide;

template <class T>
__global__ void __launch_bounds__(max_threads) dequantize_kernel(Dequantize op) {
  // Threads look up different levels at once. Shared memory serves that in one go, and constant memory would not.
  __shared__ float levels[16];
#pragma unroll
  for (int code = 0; code < 16; ++code) {
    if (static_cast<int>(threadIdx.x) == code) levels[code] = nf4::level(code);
  }
  __syncthreads();

  const i64 pack = static_cast<i64>(blockIdx.x) * blockDim.x + threadIdx.x, row = pack / packs_in_block;
  if (row >= op.out.rows) return;
  const nf4::Block& block = static_cast<const nf4::Block*>(op.blocks.data)[row];
  const unsigned codes = reinterpret_cast<const unsigned*>(block.codes)[pack % packs_in_block];
  Pack<wide> values;
  for (int i = 0; i < wide; ++i) values[i] = levels[codes >> (4 * i) & 15] * block.scale;
  store<T>(op.out, row, pack % packs_in_block * wide, values);
}

}  // namespace

void run(const Context& context, const Dequantize& op) {
  with_type(op.out, [&]<class T>(T) {
    launch(context, dequantize_kernel<T>, {.x = ceil_div(op.out.size() / wide, max_threads), .threads = max_threads},
           op);
  });
}

}  // namespace gpu
