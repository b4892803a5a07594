// The bf16 product on AMX.
//
// A core has eight tile registers, each of 16 rows by 16 words of 32 bits. A word is one fp32 sum, or a pair of bf16
// factors that are neighbours in k. One instruction does c (16, 16) += a (16, 32) * b (32, 16). Four registers hold a
// 32 x 32 block of c, and the other four take a square of a and a square of b at a time.
#include "kernels/cpu/bf16_units.h"

#ifdef WITH_BF16_UNITS
namespace cpu::squares {
namespace amx {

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

// ---- The product ----

class TileMultiplier final : public SquareMultiplier<Pairs::neighbours> {
  // The squares of a are used again for the next block.
  void multiply_block(float* c, i64 c_stride, const float* a, const float* b, Product p) const override {
    configure_this_thread();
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

  i64 slab_size() const override { return 400'000; }  // 800 KB of the core's 2 MB.
};

}  // namespace amx

const Multiplier<bf16>& amx_multiplier() {
  static const amx::TileMultiplier multiplier;
  return multiplier;
}

}  // namespace cpu::squares
#endif
