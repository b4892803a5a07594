// The bf16 product with AVX-512's dot product. In each of 16 lanes, that instruction makes two fused multiply-adds:
// first for the high halves of a word of a and a word of b, and then for the low halves. With pairs of the same parity,
// the even words of a group therefore give gemm.h's even sum, and the odd words its odd sum.
#include "kernels/cpu/bf16_units.h"

#ifdef WITH_BF16_UNITS
#include <immintrin.h>

namespace cpu::squares {
namespace dot_product {

// Each element has its even sum, its odd sum and its total in registers. 4 rows by 2 vectors take 24 of the 32.
constexpr i64 rows = 4, count = 2 * rows;

[[gnu::target("avx512bf16"), gnu::always_inline]] inline void add_pair(__m512* sums, const float* a, const float* b,
                                                                       i64 pair) {
  const __m512 b_row[] = {_mm512_loadu_ps(b + pair * tile_side), _mm512_loadu_ps(b + tile_words + pair * tile_side)};
#pragma GCC unroll 8
  for (i64 i = 0; i < count; ++i) {
    const __m512 a_pair = _mm512_set1_ps(a[i / 2 * tile_side + pair]);
    sums[i] = _mm512_dpbf16_ps(sums[i], reinterpret_cast<__m512bh>(a_pair), reinterpret_cast<__m512bh>(b_row[i % 2]));
  }
}

[[gnu::target("avx512bf16")]] void multiply_rows(float* c, i64 c_stride, const float* a, const float* b, Product p) {
  const auto out = [=](i64 i) { return c + i / 2 * c_stride + i % 2 * tile_side; };
  __m512 totals[count];
#pragma GCC unroll 8
  for (i64 i = 0; i < count; ++i) totals[i] = p.add ? _mm512_loadu_ps(out(i)) : _mm512_setzero_ps();

  for (i64 k = 0; k < p.k; k += side, a += square_words, b += square_words) {
    __m512 even[count] = {}, odd[count] = {};
#pragma GCC unroll 8
    for (i64 pair = 0; pair < tile_side; pair += 2) {
      add_pair(even, a, b, pair);
      add_pair(odd, a, b, pair + 1);
    }
#pragma GCC unroll 8
    for (i64 i = 0; i < count; ++i) totals[i] += even[i] + odd[i];
  }
#pragma GCC unroll 8
  for (i64 i = 0; i < count; ++i) _mm512_storeu_ps(out(i), totals[i]);
}

class DotProductMultiplier final : public SquareMultiplier<Pairs::same_parity> {
  void multiply_block(float* c, i64 c_stride, const float* a, const float* b, Product p) const override {
    for (i64 row = 0; row < p.m; row += rows) multiply_rows(c + row * c_stride, c_stride, a + row * tile_side, b, p);
  }
  i64 slab_size() const override { return 200'000; }  // 400 KB of the core's 1 MB.
};

}  // namespace dot_product

const Multiplier<bf16>& dot_product_multiplier() {
  static const dot_product::DotProductMultiplier multiplier;
  return multiplier;
}

}  // namespace cpu::squares
#endif
