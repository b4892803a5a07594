// One single-threaded fp32 matrix product: oneDNN's, or plain loops in a build without it.
#include "kernels/cpu/backend.h"
#include "kernels/cpu/device.h"

#ifdef WITH_ONEDNN
#include <dnnl.h>

#include "kernels/error.h"

const char* cpu_matmul_library() { return "oneDNN"; }

void cpu::gemm(float* c, i64 c_stride, Factor<float> a, Factor<float> b, Product product) {
  const dnnl_status_t status =
      dnnl_sgemm(a.transposed ? 'T' : 'N', b.transposed ? 'T' : 'N', product.m, product.n, product.k, 1, a.data,
                 a.stride, b.data, b.stride, product.add ? 1 : 0, c, c_stride);
  if (status != dnnl_success) throw Error("oneDNN could not multiply two matrices (status ", status, ").");
}

#else

const char* cpu_matmul_library() { return "plain loops"; }

void cpu::gemm(float* c, i64 c_stride, Factor<float> a, Factor<float> b, Product product) {
  // A block of b is copied into rows that are contiguous, so the innermost loop vectorises however b is stored.
  constexpr i64 side = 64;
  const i64 step = a.transposed ? a.stride : 1;  // With a.from() in the loop over k, g++ makes scalar code.
  float block[side][side];
  for (i64 col = 0; col < product.n; col += side) {
    const i64 cols = std::min(side, product.n - col);
    for (i64 depth = 0; depth < product.k; depth += side) {
      const i64 depths = std::min(side, product.k - depth);
      for (i64 k = 0; k < depths; ++k) {
        for (i64 j = 0; j < side; ++j) block[k][j] = j < cols ? *b.from(depth + k, col + j).data : 0;
      }
      for (i64 row = 0; row < product.m; ++row) {
        const float* factors = a.from(row, depth).data;
        float sums[side] = {};
        for (i64 k = 0; k < depths; ++k) {
          const float factor = factors[k * step];
#pragma omp simd
          for (i64 j = 0; j < side; ++j) sums[j] += factor * block[k][j];
        }
        float* out = c + row * c_stride + col;
        for (i64 j = 0; j < cols; ++j) out[j] = product.add || depth > 0 ? out[j] + sums[j] : sums[j];
      }
    }
  }
}

#endif
