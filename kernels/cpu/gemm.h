// The matrix product c = a * b on one thread, from which the linear layers and attention are built.
//
// It takes two steps. The factors are packed, which means copied into the order in which the product reads them, and
// then gemm() multiplies. The steps are separate because one packed factor can serve many products.
//
// c is always fp32. With fp32 factors, each element of c is summed in the order of k. With bf16 factors it is summed as
// AMX, the matrix unit of Intel's Xeons, does it. For each group of 32 values of k:
//
//   even = the group's 16 terms a[k] b[k] with even k, added in rising order by fused multiply-adds
//   odd  = the same for odd k
//   c += even + odd
//
// Vector instructions can follow that order at little cost. So bf16 gives the same bits with instructions that are made
// for it (bf16_units.h) and without them (gemm.cpp).
#pragma once

#include <utility>

#include "kernels/tensor.h"

namespace cpu {

constexpr i64 bf16_group = 32;

// A bf16 factor under 2^-56, which is 1.4e-17, counts as zero. AdamW's epsilon would hide such a gradient anyway.
//
// The reason is that processors disagree on numbers near 2^-126, below which fp32 is subnormal: AMX turns those into
// zero, and x86 and Arm draw that line differently. With 8 significant bits, the factors that are left are multiples of
// 2^-63. So all products and sums are multiples of 2^-126, and none is ever subnormal.
inline bf16 without_tiny(bf16 factor) {
  constexpr std::int16_t smallest = (127 - 56) << 7;  // The bits of 2^-56.
  const auto magnitude = static_cast<std::int16_t>(factor.bits & 0x7fff);
  return {magnitude < smallest ? std::uint16_t{0} : factor.bits};
}
inline float without_tiny(float factor) { return factor; }

// A factor of a product: row-major storage, read as it is or transposed.
template <class T>
struct Factor {
  const T* data;
  i64 stride;  // From one stored row to the next.
  bool transposed = false;

  // The part of the factor, as the product sees it, from (row, col) on.
  Factor from(i64 row, i64 col) const {
    return {data + (transposed ? col * stride + row : row * stride + col), stride, transposed};
  }
};

// A packed b. Its columns are cut into narrow panels, and each panel's rows lie one after another.
struct Panels {
  const float* data;
  i64 rows;
};

// The floats that a packed factor needs at most. Its edges may be padded with zeros.
constexpr i64 packed_size(i64 rows, i64 cols) { return round_up(rows, 32) * round_up(cols, 32); }

// c (m, n) = a (m, k) * b (k, n). With `add`, the product is added to c.
struct Product {
  i64 m, n, k;
  bool add = false;
};

// How a large product is cut so that its parts stay in the caches: see linear.cpp.
struct Blocking {
  i64 rows, cols;  // Of a tile of c.
  i64 slab_depth, band_rows;
};

// The length of the fewest equal parts of about `most` or less. Each begins at a multiple of 32, hence on a whole panel
// and a whole group.
constexpr i64 part_length(i64 length, i64 most) { return round_up(ceil_div(length, ceil_div(length, most)), 32); }

// The part of the processor that multiplies factors of type T. Only the multiplier that packed a factor can read it.
template <class T>
class Multiplier {
 public:
  virtual ~Multiplier() = default;

  virtual Factor<float> pack_a(float* to, Factor<T> a, i64 m, i64 k) const = 0;
  virtual Panels pack_b(float* to, Factor<T> b, i64 k, i64 n) const = 0;

  // It may use fewer rows of a than were packed, and fewer of b in whole groups. A product of bf16 is added only to the
  // results of other such products, since any other c might be subnormal.
  virtual void gemm(float* c, i64 c_stride, Factor<float> a, Panels b, Product product) const = 0;

  virtual Blocking blocking(Product whole, bool a_is_transposed, int threads) const = 0;

  // pack_a for a factor that is used once. An fp32 one is read where it lies, unless that means walking down the column
  // of a wide matrix, whose elements compete for the same few places in the cache.
  Factor<float> readable_a(float* spare, Factor<T> a, i64 m, i64 k) const {
    if constexpr (std::is_same_v<T, float>) {
      if (!a.transposed || a.stride <= 512) return a;
    }
    return pack_a(spare, a, m, k);
  }
};

// The one that every processor has.
template <class T>
const Multiplier<T>& vector_multiplier();

// The fastest one of this machine, for the type of the argument.
inline const Multiplier<float>& best_multiplier(float) { return vector_multiplier<float>(); }
const Multiplier<bf16>& best_multiplier(bf16);

// Transposes a square of side x side values, for packing. Interleaving the two halves of an array, as when shuffling
// cards, rotates the bits of each index by one place. After log2(side) shuffles, row and column have changed places.
// Unlike a plain transposing loop, a shuffle becomes vector instructions.
//
// The shuffles go back and forth between the two arrays, and this returns the one that has the result.
template <i64 side, class Value>
inline const Value* transpose_square(Value* deck, Value* shuffled) {
  constexpr i64 half = side * side / 2;
#pragma GCC unroll 4
  for (i64 moved = 1; moved < side; moved *= 2, std::swap(deck, shuffled)) {
#pragma omp simd
    for (i64 i = 0; i < half; ++i) {
      shuffled[2 * i] = deck[i];
      shuffled[2 * i + 1] = deck[half + i];
    }
  }
  return deck;
}

}  // namespace cpu
