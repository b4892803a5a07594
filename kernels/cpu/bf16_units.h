// Two kinds of x86 instructions that multiply bf16 without widening it: AMX, on Intel's Xeons from Sapphire Rapids on,
// and AVX-512's dot product, on AMD's Zen 4 and later. They make bf16 faster and change no bit, so a first reading can
// skip them.
//
// Both read words of 32 bits that hold a pair of factors from two values of k. So they share a packing, in squares of
// 32 x 32 values. A square is two tiles of 16 x 16 words:
//
//   word j of row i of a's tile is pair j of a's row i
//   word j of row i of b's tile is pair i of b's column j
#pragma once

#include "kernels/cpu/gemm.h"

// They need no compiler flag, so any build for x86 with FMA has them.
#if defined(__x86_64__) && defined(__linux__) && (defined(__AVX512F__) || defined(__FMA__))
#define WITH_BF16_UNITS

namespace cpu::squares {

constexpr i64 side = bf16_group, tile_side = 16, tile_words = tile_side * tile_side, square_words = 2 * tile_words;

// Which values of k make a pair, the low half first.
enum class Pairs {
  neighbours,   // (0, 1), (2, 3), (4, 5), (6, 7), ...
  same_parity,  // (2, 0), (3, 1), (6, 4), (7, 5), ...
};

template <Pairs pairs>
class SquareMultiplier : public Multiplier<bf16> {
 public:
  Factor<float> pack_a(float* to, Factor<bf16> a, i64 m, i64 k) const final;
  Panels pack_b(float* to, Factor<bf16> b, i64 k, i64 n) const final;
  void gemm(float* c, i64 c_stride, Factor<float> a, Panels b, Product p) const final;
  Blocking blocking(Product whole, bool a_is_transposed, int threads) const final;

 private:
  // A 32 x 32 block of c, from one run of squares of each factor. Only its first p.m rows are needed.
  virtual void multiply_block(float* c, i64 c_stride, const float* a, const float* b, Product p) const = 0;
  // The most values of b that stay in the core's own cache, beside what else it needs.
  virtual i64 slab_size() const = 0;
};

// A product on either ends the process unless the machine offers that unit, as best_multiplier sees to.
const Multiplier<bf16>& amx_multiplier();
const Multiplier<bf16>& dot_product_multiplier();

}  // namespace cpu::squares
#endif
