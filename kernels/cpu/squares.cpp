// Packing in squares, and the loops around a block of the product: see bf16_units.h.
#include "kernels/cpu/arithmetic.h"
#include "kernels/cpu/bf16_units.h"

#ifdef WITH_BF16_UNITS
namespace cpu::squares {
namespace {

enum class Role { a, b };

// Which value of k stands at each place of a packed line.
template <Pairs pairs>
constexpr i64 k_at(i64 place) {
  constexpr i64 within_four[] = {2, 0, 3, 1};
  return pairs == Pairs::neighbours ? place : place / 4 * 4 + within_four[place % 4];
}

// Packs a whole square. Its "lines" are the rows of a or the columns of b, and each tile takes 16 of them.
template <Pairs pairs>
void pack_square(float* to, Factor<bf16> lines, Role role) {
  alignas(64) std::uint32_t words[square_words], spare[tile_words];
  if (lines.transposed) {
    // A pair comes from two stored rows, and interleaving those gives a row of each tile, laid out as b's.
    for (i64 i = 0; i < tile_side; ++i) {
      const bf16 *low = lines.from(0, k_at<pairs>(2 * i)).data, *high = lines.from(0, k_at<pairs>(2 * i + 1)).data;
      std::uint16_t halves[2 * side];
#pragma omp simd
      for (i64 j = 0; j < side; ++j) {
        halves[2 * j] = without_tiny(low[j]).bits;
        halves[2 * j + 1] = without_tiny(high[j]).bits;
      }
      std::memcpy(words + i * tile_side, halves, sizeof halves / 2);
      std::memcpy(words + tile_words + i * tile_side, halves + side, sizeof halves / 2);
    }
  } else {
    // A stored row is 16 pairs already, and so a row of a tile that is laid out as a's.
    for (i64 i = 0; i < side; ++i) {
      const bf16* line = lines.from(i, 0).data;
      std::uint16_t stored[side], halves[side];
#pragma omp simd
      for (i64 k = 0; k < side; ++k) stored[k] = without_tiny(line[k]).bits;
#pragma GCC unroll 32
      for (i64 place = 0; place < side; ++place) halves[place] = stored[k_at<pairs>(place)];
      std::memcpy(words + i * tile_side, halves, sizeof halves);
    }
  }
  // Each layout is the other's transpose.
  const bool is_laid_out = lines.transposed == (role == Role::b);
  for (i64 tile = 0; tile < square_words; tile += tile_words)
    std::memcpy(to + tile, is_laid_out ? words + tile : transpose_square<tile_side>(words + tile, spare), sizeof spare);
}

// The factor ends within this square, after `count` lines or `depth` values of k. The rest becomes zeros.
template <Pairs pairs>
void pack_edge(float* to, Factor<bf16> lines, Role role, i64 count, i64 depth) {
  const i64 rows = std::min(side, lines.transposed ? depth : count);
  const i64 cols = std::min(side, lines.transposed ? count : depth);
  alignas(64) bf16 padded[side * side] = {};
  for (i64 row = 0; row < rows; ++row) std::copy_n(lines.data + row * lines.stride, cols, padded + row * side);
  pack_square<pairs>(to, {padded, side, lines.transposed}, role);
}

// The squares of the same 32 lines lie one after another, in the order of k. They are read in the order in which the
// factor is stored. Returns the padded depth.
template <Pairs pairs>
i64 pack(float* to, Factor<bf16> lines, Role role, i64 count, i64 depth) {
  const i64 padded_depth = round_up(depth, side);
  for (i64 outer = 0; outer < (lines.transposed ? depth : count); outer += side) {
    for (i64 inner = 0; inner < (lines.transposed ? count : depth); inner += side) {
      const i64 line = lines.transposed ? inner : outer, k = lines.transposed ? outer : inner;
      // A square has one cache line of each of 32 stored rows, which are too many for the processor to follow. So this
      // asks for the square after the next. Asking past the factor's end does no harm.
      for (i64 row = 0; row < side; ++row)
        __builtin_prefetch(lines.from(line, k).data + row * lines.stride + 2 * side, 0, 2);
      float* square = to + (line * padded_depth + k * side) / 2;
      if (line + side <= count && k + side <= depth) {
        pack_square<pairs>(square, lines.from(line, k), role);
      } else {
        pack_edge<pairs>(square, lines.from(line, k), role, count - line, depth - k);
      }
    }
  }
  return padded_depth;
}

}  // namespace

template <Pairs pairs>
Factor<float> SquareMultiplier<pairs>::pack_a(float* to, Factor<bf16> a, i64 m, i64 k) const {
  return {.data = to, .stride = pack<pairs>(to, a, Role::a, m, k)};
}

template <Pairs pairs>
Panels SquareMultiplier<pairs>::pack_b(float* to, Factor<bf16> b, i64 k, i64 n) const {
  return {.data = to, .rows = pack<pairs>(to, {b.data, b.stride, !b.transposed}, Role::b, n, k)};
}

template <Pairs pairs>
void SquareMultiplier<pairs>::gemm(float* c, i64 c_stride, Factor<float> a, Panels b, Product p) const {
  for (i64 row = 0; row < p.m; row += side) {
    for (i64 col = 0; col < p.n; col += side) {
      const float *a_squares = a.data + row * a.stride / 2, *b_squares = b.data + col * b.rows / 2;
      const Product part{std::min(side, p.m - row), std::min(side, p.n - col), p.k, p.add};
      float* block = c + row * c_stride + col;
      if (part.m == side && part.n == side) {
        multiply_block(block, c_stride, a_squares, b_squares, part);
        continue;
      }
      // This block reaches past the edge of c, so it is computed on the side.
      alignas(64) float edge[side * side] = {};
      if (p.add) convert(edge, side, block, c_stride, part.m, part.n);
      multiply_block(edge, side, a_squares, b_squares, part);
      convert(block, c_stride, edge, side, part.m, part.n);
    }
  }
}

// These units are so fast that packing, and loading and storing c, would take most of the time in small parts. So a
// slab of b is deep. The bits do not depend on any of this.
template <Pairs pairs>
Blocking SquareMultiplier<pairs>::blocking(Product whole, bool a_is_transposed, int threads) const {
  const i64 depth = part_length(whole.k, 1536);
  Blocking blocking{.rows = part_length(whole.m, depth < whole.k ? 512 : 2048),
                    .cols = part_length(whole.n, std::min<i64>(512, slab_size() / depth)),
                    .slab_depth = depth,
                    .band_rows = a_is_transposed ? 4 * side : side};  // Then a stored row gives whole cache lines.
  // While there are few tiles, and the threads cannot share them evenly, their longer side is cut once more.
  for (;;) {
    const i64 down = ceil_div(whole.m, blocking.rows), across = ceil_div(whole.n, blocking.cols);
    const bool is_shared_well = down * across % threads == 0 || down * across >= i64{4} * threads;
    if (is_shared_well || std::max(blocking.rows, blocking.cols) <= 2 * side) return blocking;
    if (blocking.rows > blocking.cols) {
      blocking.rows = part_length(whole.m, blocking.rows - side);
    } else {
      blocking.cols = part_length(whole.n, blocking.cols - side);
    }
  }
}

template class SquareMultiplier<Pairs::neighbours>;
template class SquareMultiplier<Pairs::same_parity>;

}  // namespace cpu::squares
#endif
