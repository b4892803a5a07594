// A matrix product at close to the processor's peak rate.
//
// A core can multiply and add two vectors a cycle, but only if the sums stay in registers. So c is computed in blocks
// that fill the registers, such as 6 rows by 4 vectors:
//
//   for k:
//     load the 4 vectors of b[k]                         4 loads
//     for each row: sums[row] += a[row, k] * b[k]        1 load and 4 multiply-adds
//
// Each element of c is summed in the order of k, in one lane of one register, wherever it lies in a block.
#include "kernels/cpu/gemm.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "kernels/cpu/arithmetic.h"
#include "kernels/cpu/device.h"

namespace cpu {
namespace {

// A block is as large as leaves a few registers for the factors. It is 6 rows by `wide_panels` panels, or `narrow_rows`
// by one panel where c has no more columns. The squarer a block is, the fewer loads it needs for each multiply-add.
#if defined(__AVX512F__)
constexpr i64 lanes = 16, wide_panels = 2, narrow_rows = 8;
#elif defined(__AVX__)
constexpr i64 lanes = 8, wide_panels = 1, narrow_rows = 6;
#else
constexpr i64 lanes = 4, wide_panels = 1, narrow_rows = 6;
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

// One block: `rows` rows of a times the first `panels` panels of b. The pragmas write the loops over the block out in
// full, which lets each of its sums have a register.
template <i64 rows, i64 panels>
void multiply_block(float* c, i64 c_stride, Factor<float> a, Panels b, Product p) {
  constexpr i64 across = 2 * panels;  // Vectors in a row of the block.
  const i64 row_step = a.transposed ? 1 : a.stride, k_step = a.transposed ? a.stride : 1;
  const Vector* vectors = reinterpret_cast<const Vector*>(b.data);
  Register sums[rows * across] = {};
  // Where sums[i] belongs in c.
  const auto out = [=](i64 i) -> Vector* { return reinterpret_cast<Vector*>(c + i / across * c_stride) + i % across; };

  // The block of c is needed only at the end. Asking for it now lets it arrive while the sums are computed.
#pragma GCC unroll 24
  for (i64 i = 0; i < rows * across; ++i) __builtin_prefetch(out(i));
#pragma GCC unroll 4
  for (i64 k = 0; k < p.k; ++k) {
#pragma GCC unroll 24
    for (i64 i = 0; i < rows * across; ++i) {
      const i64 row = i / across, panel = i % across / 2;
      sums[i] = multiply_add(a.data[row * row_step + k * k_step], vectors[2 * (panel * b.rows + k) + i % 2], sums[i]);
    }
  }
#pragma GCC unroll 24
  for (i64 i = 0; i < rows * across; ++i) *out(i) = p.add ? *out(i) + sums[i] : sums[i];
}

// A column of blocks. Its panels stay in the nearest cache while all the rows of a pass over them. Rows that are left
// over at the end go in lower blocks.
template <i64 rows, i64 panels>
void multiply_column(float* c, i64 c_stride, Factor<float> a, Panels b, Product p) {
  for (; p.m >= rows; p.m -= rows, c += rows * c_stride, a = a.from(rows, 0)) {
    if (p.n >= panel_width) {
      multiply_block<rows, panels>(c, c_stride, a, b, p);
      continue;
    }
    // The last panel reaches past the edge of c, so its block is computed on the side.
    float edge[rows * panel_width] = {};
    if (p.add) convert(edge, panel_width, c, c_stride, rows, p.n);
    multiply_block<rows, 1>(edge, panel_width, a, b, p);
    convert(c, c_stride, edge, panel_width, rows, p.n);
  }
  if constexpr (rows > 1) multiply_column<std::max<i64>(rows - 2, 1), panels>(c, c_stride, a, b, p);
}

// Transposes a square of lanes x lanes values into a panel. Interleaving the two halves of an array, as when shuffling
// cards, rotates the bits of each index by one place. After log2(lanes) shuffles, row and column have changed places.
// Unlike a plain transposing loop, a shuffle becomes vector instructions.
template <class T>
void transpose_square(float* to, const T* from, i64 from_stride) {
  constexpr i64 half = lanes * lanes / 2;
  alignas(64) float first[2 * half], second[2 * half];
  float *deck = first, *shuffled = second;
  convert(deck, lanes, from, from_stride, lanes, lanes);
#pragma GCC unroll 4
  for (i64 moved = 1; moved < lanes; moved *= 2, std::swap(deck, shuffled)) {
#pragma omp simd
    for (i64 i = 0; i < half; ++i) {
      shuffled[2 * i] = deck[i];
      shuffled[2 * i + 1] = deck[half + i];
    }
  }
  convert(to, panel_width, deck, lanes, lanes, lanes);
}

}  // namespace

template <class T>
Panels pack(float* to, Factor<T> b, i64 k, i64 n) {
  const auto pack_square = [&](i64 row, i64 col) {
    float* square = to + col / panel_width * panel_width * k + row * panel_width + col % panel_width;
    if (row + lanes > k || col + lanes > n) {
      for (i64 i = 0; i < std::min(lanes, k - row); ++i) {
        for (i64 j = 0; j < lanes; ++j)
          square[i * panel_width + j] = col + j < n ? widen(*b.from(row + i, col + j).data) : 0;
      }
    } else if (b.transposed) {
      transpose_square(square, b.from(row, col).data, b.stride);
    } else {
      convert(square, panel_width, b.from(row, col).data, b.stride, lanes, lanes);
    }
  };

  // The squares are taken in the order in which b is stored, so that the processor can fetch ahead.
  const i64 padded = round_up(n, panel_width);
  for (i64 outer = 0; outer < (b.transposed ? padded : k); outer += lanes) {
    for (i64 inner = 0; inner < (b.transposed ? k : padded); inner += lanes) {
      pack_square(b.transposed ? inner : outer, b.transposed ? outer : inner);
    }
  }
  return {to, k};
}
template Panels pack(float*, Factor<float>, i64, i64);
template Panels pack(float*, Factor<bf16>, i64, i64);

void gemm(float* c, i64 c_stride, Factor<float> a, Panels b, Product p) {
  // Wide blocks take as many of the columns of c as they can fill, and narrow ones take the rest.
  constexpr i64 wide = wide_panels * panel_width;
  const auto move_right = [&](i64 columns) { c += columns, b.data += columns * b.rows, p.n -= columns; };
  for (; p.n >= wide; move_right(wide)) multiply_column<6, wide_panels>(c, c_stride, a, b, p);
  for (; p.n > 0; move_right(panel_width)) multiply_column<narrow_rows, 1>(c, c_stride, a, b, p);
}

}  // namespace cpu

const char* cpu_matmul_library() {
  return cpu::lanes == 16 ? "512-bit vectors" : cpu::lanes == 8 ? "256-bit vectors" : "128-bit vectors";
}
