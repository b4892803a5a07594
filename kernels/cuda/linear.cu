// Linear layers. The products are cuBLASLt's, and our own kernels do the little that is left around them.
//
//   forward    out (M, outputs) = in (M, inputs) * weight' + bias
//   backward   d_in = d_out * weight      d_weight += d_out' * in      d_bias += the column sums of d_out
#include "kernels/cuda/column_sums.cuh"
#include "kernels/cuda/matmul.h"

namespace gpu {
namespace {

template <class T>
__global__ void __launch_bounds__(max_threads) repeat_bias_kernel(Linear op) {
  if (my_column<1>() < op.out.cols) at<T>(op.out, blockIdx.x, my_column<1>()) = at<T>(op.bias, 0, my_column<1>());
}

}  // namespace

void run(const Context& context, const Linear& op) {
  const Product product{.out = op.out, .a = op.in, .b = op.weight, .transpose_b = true, .bias = op.bias};

  // cuBLASLt can apply GELU as it writes the product. That has been reported faster on an H100 and slower on RTX cards,
  // so only Hopper GPUs use it. Its tanh may be an approximation, which is good enough for bf16 only.
  if (op.gelu && op.bias && context.capability == 90 && op.out.type == Type::bf16 && op.out.cols % 8 == 0) {
    const Product fused{
        .out = op.gelu, .a = op.in, .b = op.weight, .transpose_b = true, .bias = op.bias, .before_gelu = op.out};
    if (context.matmul->try_run(context, fused)) return;
  }
  if (!op.bias) {
    context.matmul->run(context, product);
  } else if (!context.matmul->try_run(context, product)) {
    // cuBLASLt has no kernel with a bias for this shape, so start from the bias, and add the product to it.
    const Grid grid = thread_per_pack(op.out.rows, op.out.cols);
    with_type(op.out, [&]<class T>(T) { launch(context, repeat_bias_kernel<T>, grid, op); });
    context.matmul->run(context, {.out = op.out, .a = op.in, .b = op.weight, .transpose_b = true, .add = true});
  }
  if (op.gelu) run(context, Gelu{.out = op.gelu, .in = op.out});
}

void run(const Context& context, const LinearBackward& op) {
  context.matmul->run(context, {.out = op.d_in, .a = op.d_out, .b = op.weight});
  if (!op.d_weight) return;
  context.matmul->run(context,
                      {.out = op.d_weight, .a = op.d_out, .b = op.in, .transpose_a = true, .add = !op.overwrite});
  if (!op.d_bias) return;
  with_packs(op.d_out, op.d_out.cols, [&]<class T, int N>(Stored<T, N>) {
    const Grid grid = in_groups(thread_per_pack(op.d_out.rows, op.d_out.cols / N));
    ColumnSums sums;
    launch(context, sum_groups_kernel<float, T, N>, grid, sums.partial_for(context, op.d_bias, grid.x), op.d_out,
           false);
    finish<T>(context, sums);
  });
}

void run(const Context& context, const Multiply& op) {
  context.matmul->run(context, {op.out, op.a, op.b, op.transpose_a, op.transpose_b, op.add, op.scale});
}

}  // namespace gpu
