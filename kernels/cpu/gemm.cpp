// A matrix product at close to the peak rate of the processor's vector instructions. bf16 is widened as it is packed.
//
// A core can multiply and add two vectors a cycle, but only if the sums stay in registers. So c is computed in blocks
// that fill the registers, such as 6 rows by 4 vectors:
//
//   for k:
//     load the 4 vectors of b[k]                         4 loads
//     for each row: sums[row] += a[row, k] * b[k]        1 load and 4 multiply-adds
//
// Each element of c is summed in one lane of one register, in the order that gemm.h gives, wherever it lies in a block.
#include "kernels/cpu/gemm.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "kernels/cpu/arithmetic.h"
#include "kernels/cpu/device.h"
#include "kernels/error.h"

namespace cpu {
namespace {

// A block is as large as leaves a few registers for the factors. It is 6 rows by `wide_panels` panels, or `narrow_rows`
// by one panel where c has no more columns. The squarer a block is, the fewer loads it needs for each multiply-add.
// bf16 has two sums for each element, the even and the odd one, so its block is only `bf16_rows` by one panel.
#if defined(__AVX512F__)
constexpr i64 lanes = 16, wide_panels = 2, narrow_rows = 8, bf16_rows = 6;
#elif defined(__AVX__)
constexpr i64 lanes = 8, wide_panels = 1, narrow_rows = 6, bf16_rows = 3;
#else
constexpr i64 lanes = 4, wide_panels = 1, narrow_rows = 6, bf16_rows = 3;
#endif
constexpr i64 panel_width = 2 * lanes;

// GCC and Clang compile arithmetic on these types to the processor's vector instructions. A Vector may lie at any
// float. GCC forgets that if the type is deduced, and the code then crashes on odd sizes. So the type is always written
// out.
typedef float Register __attribute__((vector_size(lanes * sizeof(float))));
typedef float Vector __attribute__((vector_size(lanes * sizeof(float)), aligned(sizeof(float)), may_alias));

// multiply_add(a, b, sum) in each lane.
inline Register multiply_add(float a, Register b, Register sum) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(_mm512_set1_ps(a), b, sum);
#elif defined(__FMA__)
  return _mm256_fmadd_ps(_mm256_set1_ps(a), b, sum);
#elif defined(__aarch64__)
  return vfmaq_n_f32(sum, b, a);
#else
  return a * b + sum;
#endif
}

// In a low block, GCC would load a vector of b anew for each row, which costs a third of the speed. It cannot do that
// with the result of an assembly statement, even an empty one.
inline Register in_register(Register value) {
#ifdef __x86_64__
  asm("" : "+v"(value));
#endif
  return value;
}

// The sums of one block of c: `rows` rows of a times the first `panels` panels of b. The pragmas write the loops over
// the block out in full, which lets each of its sums have a register.
template <i64 rows, i64 panels>
struct BlockSums {
  static constexpr i64 across = 2 * panels, count = rows * across;  // Vectors in a row, and in all.
  Register sums[count] = {};

  [[gnu::always_inline]] void add_term(Factor<float> a, Panels b, i64 k) {
    const i64 row_step = a.transposed ? 1 : a.stride, k_step = a.transposed ? a.stride : 1;
    const Vector* vectors = reinterpret_cast<const Vector*>(b.data);
    Register b_row[across];
#pragma GCC unroll 4
    for (i64 j = 0; j < across; ++j) b_row[j] = in_register(vectors[2 * (j / 2 * b.rows + k) + j % 2]);
#pragma GCC unroll 24
    for (i64 i = 0; i < count; ++i)
      sums[i] = multiply_add(a.data[i / across * row_step + k * k_step], b_row[i % across], sums[i]);
  }
};

template <class T, i64 rows, i64 panels>
[[gnu::always_inline]] inline void multiply_block(float* c, i64 c_stride, Factor<float> a, Panels b, Product p) {
  using Sums = BlockSums<rows, panels>;
  // Where sums[i] belongs in c.
  const auto out = [=](i64 i) -> Vector* {
    return reinterpret_cast<Vector*>(c + i / Sums::across * c_stride) + i % Sums::across;
  };

  // The block of c is needed only after the sums. Asking for it now lets it arrive while they are computed.
#pragma GCC unroll 24
  for (i64 i = 0; i < Sums::count; ++i) __builtin_prefetch(out(i));

  if constexpr (std::is_same_v<T, float>) {
    Sums all;
#pragma GCC unroll 4
    for (i64 k = 0; k < p.k; ++k) all.add_term(a, b, k);
#pragma GCC unroll 24
    for (i64 i = 0; i < Sums::count; ++i) *out(i) = p.add ? *out(i) + all.sums[i] : all.sums[i];
  } else {
    for (i64 first = 0; first < p.k; first += bf16_group, p.add = true) {
      const i64 end = std::min(first + bf16_group, p.k);
      Sums even, odd;
#pragma GCC unroll 1
      for (i64 k = first; k + 1 < end; k += 2) {
        even.add_term(a, b, k);
        odd.add_term(a, b, k + 1);
      }
      if (end % 2 == 1) even.add_term(a, b, end - 1);
#pragma GCC unroll 24
      for (i64 i = 0; i < Sums::count; ++i) {
        const Register group = even.sums[i] + odd.sums[i];
        *out(i) = p.add ? *out(i) + group : group;
      }
    }
  }
}

// A column of blocks. Its panels stay in the nearest cache while all the rows of a pass over them. Rows that are left
// over at the end go in lower blocks.
template <class T, i64 rows, i64 panels>
void multiply_column(float* c, i64 c_stride, Factor<float> a, Panels b, Product p) {
  for (; p.m >= rows; p.m -= rows, c += rows * c_stride, a = a.from(rows, 0)) {
    if (p.n >= panel_width) {
      multiply_block<T, rows, panels>(c, c_stride, a, b, p);
      continue;
    }
    // The last panel reaches past the edge of c, so its block is computed on the side.
    float edge[rows * panel_width] = {};
    if (p.add) convert(edge, panel_width, c, c_stride, rows, p.n);
    multiply_block<T, rows, 1>(edge, panel_width, a, b, p);
    convert(c, c_stride, edge, panel_width, rows, p.n);
  }
  if constexpr (rows > 1) multiply_column<T, (rows > 3 ? rows - 2 : rows - 1), panels>(c, c_stride, a, b, p);
}

// Copies a (rows, cols) block of a factor as fp32. Its rows are too short for the processor to fetch ahead by itself,
// so this asks for the block below, which is usually copied soon. Asking past the factor's end does no harm.
template <class T>
void widen_factor(float* to, i64 to_stride, const T* from, i64 from_stride, i64 rows, i64 cols) {
  for (i64 row = 0; row < rows; ++row) {
    for (i64 col = 0; col < cols; col += 64 / sizeof(T))
      __builtin_prefetch(from + (row + rows) * from_stride + col, 0, 2);
#pragma omp simd
    for (i64 col = 0; col < cols; ++col) to[row * to_stride + col] = widen(without_tiny(from[row * from_stride + col]));
  }
}

// Copies a square of lanes x lanes values into its panel. b ends after `rows` and `cols`, which may be within it.
template <class T>
void pack_into_panel(float* to, Factor<T> b, i64 rows, i64 cols) {
  if (rows < lanes || cols < lanes) {
    for (i64 i = 0; i < std::min(lanes, rows); ++i) {
      for (i64 j = 0; j < lanes; ++j) to[i * panel_width + j] = j < cols ? widen(without_tiny(*b.from(i, j).data)) : 0;
    }
  } else if (b.transposed) {
    alignas(64) float square[lanes * lanes], spare[lanes * lanes];
    widen_factor(square, lanes, b.data, b.stride, lanes, lanes);
    convert(to, panel_width, transpose_square<lanes>(square, spare), lanes, lanes, lanes);
  } else {
    widen_factor(to, panel_width, b.data, b.stride, lanes, lanes);
  }
}

template <class T>
class VectorMultiplier final : public Multiplier<T> {
 public:
  Factor<float> pack_a(float* to, Factor<T> a, i64 m, i64 k) const override {
    if (a.transposed) std::swap(m, k);
    widen_factor(to, k, a.data, a.stride, m, k);
    return {to, k, a.transposed};
  }

  // The squares are taken in the order in which b is stored, so that the processor can fetch ahead.
  Panels pack_b(float* to, Factor<T> b, i64 k, i64 n) const override {
    const i64 padded = round_up(n, panel_width);
    for (i64 outer = 0; outer < (b.transposed ? padded : k); outer += lanes) {
      for (i64 inner = 0; inner < (b.transposed ? k : padded); inner += lanes) {
        const i64 row = b.transposed ? inner : outer, col = b.transposed ? outer : inner;
        float* panel = to + col / panel_width * panel_width * k;
        pack_into_panel(panel + row * panel_width + col % panel_width, b.from(row, col), k - row, n - col);
      }
    }
    return {to, k};
  }

  // Wide blocks take as many of the columns of c as they can fill, and narrow ones take the rest.
  void gemm(float* c, i64 c_stride, Factor<float> a, Panels b, Product p) const override {
    constexpr i64 wide = wide_panels * panel_width;
    const auto move_right = [&](i64 columns) { c += columns, b.data += columns * b.rows, p.n -= columns; };
    if constexpr (std::is_same_v<T, float>) {
      for (; p.n >= wide; move_right(wide)) multiply_column<T, 6, wide_panels>(c, c_stride, a, b, p);
      for (; p.n > 0; move_right(panel_width)) multiply_column<T, narrow_rows, 1>(c, c_stride, a, b, p);
    } else {
      for (; p.n > 0; move_right(panel_width)) multiply_column<T, bf16_rows, 1>(c, c_stride, a, b, p);
    }
  }

  // Larger tiles copy their factors less often, but a small product must still feed several threads. A slab of b is at
  // most 256 KB, and a band of a 24 KB. In fp32 each slab is summed by itself, so its depth is part of the arithmetic.
  Blocking blocking(Product whole, bool, int) const override {
    i64 side = whole.m * whole.n * whole.k >= i64{1} << 28 ? 512 : 256;
    if (std::min({whole.m, whole.n, whole.k}) <= 64) side = 96;  // A thin one, as in LoRA, has little to copy.
    return {.rows = part_length(whole.m, side), .cols = part_length(whole.n, side), .slab_depth = 128, .band_rows = 48};
  }
};

}  // namespace

template <class T>
const Multiplier<T>& vector_multiplier() {
  static const VectorMultiplier<T> multiplier;
  return multiplier;
}
template const Multiplier<float>& vector_multiplier();
template const Multiplier<bf16>& vector_multiplier();

}  // namespace cpu

std::string cpu_vectors() { return cat(32 * cpu::lanes, "-bit vectors"); }
