// The bf16 product on AMX.
//
// A core has eight tile registers, each of 16 rows by 16 words of 32 bits. A word is one fp32 sum, or a pair of bf16
// factors that are neighbours in k. One instruction does c (16, 16) += a (16, 32) * b (32, 16), where
//
//   word j of row i of a's tile is a[i, 2 j] and a[i, 2 j + 1]
//   word j of row i of b's tile is b[2 i, j] and b[2 i + 1, j]
//
// Four registers hold a 32 x 32 block of c, and the other four take two tiles of a and two of b at a time. So both
// factors are packed in squares of 32 x 32 values, which are two tiles each.
#include "kernels/cpu/amx.h"

#include "kernels/cpu/arithmetic.h"

#ifdef WITH_AMX
namespace cpu {
namespace amx {

constexpr i64 side = bf16_group, tile_side = 16, tile_words = tile_side * tile_side, square_words = 2 * tile_words;

// ---- The instructions. "memory" tells the compiler that they read or write what it does not see. ----

template <int tile>
void zero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(tile));
}

template <int tile>
void load(const float* from, i64 stride = tile_side) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(from), "r"(stride), "i"(tile) : "memory");
}

// The same for data that is not needed again soon, and so should not push other data out of the nearest cache.
template <int tile>
void load_in_passing(const float* from) {
  asm volatile("tileloaddt1 (%0,%1,4), %%tmm%c2" ::"r"(from), "r"(tile_side), "i"(tile) : "memory");
}

template <int tile>
void store(float* to, i64 stride) {  // NOLINT(readability-non-const-parameter): the assembly writes there.
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(to), "r"(stride), "i"(tile) : "memory");
}

template <int c, int a, int b>
void multiply_add() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(c), "i"(a), "i"(b));
}

// Each thread must give its registers their shape, once.
void configure_this_thread() {
  static constexpr struct alignas(64) {
    std::uint8_t palette = 1, reserved[15] = {};
    std::uint16_t bytes_in_a_row[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } shapes;
  thread_local bool is_configured = false;
  if (!std::exchange(is_configured, true)) asm volatile("ldtilecfg (%0)" ::"r"(&shapes) : "memory");
}

// ---- Packing ----

enum class Role { a, b };

// Packs a whole square. Its "lines" are the rows of a or the columns of b, and each tile takes 16 of them.
void pack_square(float* to, Factor<bf16> lines, Role role) {
  alignas(64) std::uint32_t words[square_words], spare[tile_words];
  if (lines.transposed) {
    // A pair comes from two stored rows, and interleaving those gives a row of each tile, laid out as b's.
    for (i64 i = 0; i < tile_side; ++i) {
      const bf16 *even = lines.from(0, 2 * i).data, *odd = lines.from(0, 2 * i + 1).data;
      std::uint16_t pairs[2 * side];
#pragma omp simd
      for (i64 j = 0; j < side; ++j) {
        pairs[2 * j] = without_tiny(even[j]).bits;
        pairs[2 * j + 1] = without_tiny(odd[j]).bits;
      }
      std::memcpy(words + i * tile_side, pairs, sizeof pairs / 2);
      std::memcpy(words + tile_words + i * tile_side, pairs + side, sizeof pairs / 2);
    }
  } else {
    // A stored row is 16 pairs already, and so a row of a tile that is laid out as a's.
    for (i64 i = 0; i < side; ++i) {
      const bf16* line = lines.from(i, 0).data;
      std::uint16_t pairs[side];
#pragma omp simd
      for (i64 k = 0; k < side; ++k) pairs[k] = without_tiny(line[k]).bits;
      std::memcpy(words + i * tile_side, pairs, sizeof pairs);
    }
  }
  // Each layout is the other's transpose.
  const bool is_laid_out = lines.transposed == (role == Role::b);
  for (i64 tile = 0; tile < square_words; tile += tile_words)
    std::memcpy(to + tile, is_laid_out ? words + tile : transpose_square<tile_side>(words + tile, spare), sizeof spare);
}

// The factor ends within this square, after `count` lines or `depth` values of k. The rest becomes zeros.
void pack_edge(float* to, Factor<bf16> lines, Role role, i64 count, i64 depth) {
  const i64 rows = std::min(side, lines.transposed ? depth : count);
  const i64 cols = std::min(side, lines.transposed ? count : depth);
  alignas(64) bf16 padded[side * side] = {};
  for (i64 row = 0; row < rows; ++row) std::copy_n(lines.data + row * lines.stride, cols, padded + row * side);
  pack_square(to, {padded, side, lines.transposed}, role);
}

// The squares of the same 32 lines lie one after another, in the order of k. They are read in the order in which the
// factor is stored, so that the processor can fetch ahead. Returns the padded depth.
i64 pack(float* to, Factor<bf16> lines, Role role, i64 count, i64 depth) {
  const i64 padded_depth = round_up(depth, side);
  for (i64 outer = 0; outer < (lines.transposed ? depth : count); outer += side) {
    for (i64 inner = 0; inner < (lines.transposed ? count : depth); inner += side) {
      const i64 line = lines.transposed ? inner : outer, k = lines.transposed ? outer : inner;
      float* square = to + (line * padded_depth + k * side) / 2;
      if (line + side <= count && k + side <= depth) {
        pack_square(square, lines.from(line, k), role);
      } else {
        pack_edge(square, lines.from(line, k), role, count - line, depth - k);
      }
    }
  }
  return padded_depth;
}

// ---- The product ----

// A 32 x 32 block of c, from one run of squares of each factor. Those of a are used again for the next block.
void multiply_block(float* c, i64 c_stride, const float* a, const float* b, Product p) {
  float* lower = c + tile_side * c_stride;
  if (p.add) {
    load<0>(c, c_stride);
    load<1>(c + tile_side, c_stride);
    load<2>(lower, c_stride);
    load<3>(lower + tile_side, c_stride);
  } else {
    zero<0>();
    zero<1>();
    zero<2>();
    zero<3>();
  }
  for (i64 k = 0; k < p.k; k += side, a += square_words, b += square_words) {
    load<4>(a);
    load_in_passing<6>(b);
    multiply_add<0, 4, 6>();
    load_in_passing<7>(b + tile_words);
    multiply_add<1, 4, 7>();
    load<5>(a + tile_words);
    multiply_add<2, 5, 6>();
    multiply_add<3, 5, 7>();
  }
  store<0>(c, c_stride);
  store<1>(c + tile_side, c_stride);
  store<2>(lower, c_stride);
  store<3>(lower + tile_side, c_stride);
}

class TileMultiplier final : public Multiplier<bf16> {
 public:
  Factor<float> pack_a(float* to, Factor<bf16> a, i64 m, i64 k) const override {
    return {.data = to, .stride = pack(to, a, Role::a, m, k)};
  }
  Panels pack_b(float* to, Factor<bf16> b, i64 k, i64 n) const override {
    return {.data = to, .rows = pack(to, {b.data, b.stride, !b.transposed}, Role::b, n, k)};
  }

  void gemm(float* c, i64 c_stride, Factor<float> a, Panels b, Product p) const override {
    configure_this_thread();
    for (i64 row = 0; row < p.m; row += side) {
      for (i64 col = 0; col < p.n; col += side) {
        const float *a_squares = a.data + row * a.stride / 2, *b_squares = b.data + col * b.rows / 2;
        const i64 rows = std::min(side, p.m - row), cols = std::min(side, p.n - col);
        float* block = c + row * c_stride + col;
        if (rows == side && cols == side) {
          multiply_block(block, c_stride, a_squares, b_squares, p);
          continue;
        }
        // This block reaches past the edge of c, so it is computed on the side.
        alignas(64) float edge[side * side] = {};
        if (p.add) convert(edge, side, block, c_stride, rows, cols);
        multiply_block(edge, side, a_squares, b_squares, p);
        convert(block, c_stride, edge, side, rows, cols);
      }
    }
  }

  // AMX multiplies so fast that packing, and loading and storing c, would take most of the time in small parts. So a
  // slab of b is deep, and fills 800 KB of the core's 2 MB of cache. The bits do not depend on any of this.
  Blocking blocking(Product whole, bool a_is_transposed, int threads) const override {
    const i64 depth = part_length(whole.k, 1536);
    Blocking blocking{.rows = part_length(whole.m, depth < whole.k ? 512 : 2048),
                      .cols = part_length(whole.n, std::min<i64>(512, 400'000 / depth)),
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
};

}  // namespace amx

const Multiplier<bf16>& amx_multiplier() {
  static const amx::TileMultiplier multiplier;
  return multiplier;
}

}  // namespace cpu
#endif
