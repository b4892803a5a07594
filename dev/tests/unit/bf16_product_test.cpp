// Every form of the bf16 product has the bits of one formula. dev/tests/run.sh runs these a second time with AMX's
// stand-in, so the machine's best multiplier is AMX in at least one of the two.
#include <gtest/gtest.h>

#include "dev/tests/scratch.h"
#include "kernels/cpu/backend.h"
#include "kernels/cpu/bf16_units.h"
#include "kernels/cpu/device.h"

namespace bf16_product {

// The formula of gemm.h, as a plain loop.
float dot_product(cpu::Factor<bf16> a, cpu::Factor<bf16> b, i64 depth) {
  const auto value = [](cpu::Factor<bf16> factor) {
    const float stored = widen(*factor.data);
    return std::fabs(stored) < 0x1p-56F ? 0 : stored;
  };
  float sum = 0;
  for (i64 first = 0; first < depth; first += 32) {
    float chains[2] = {};
    for (i64 k = first; k < std::min(first + 32, depth); ++k)
      chains[k % 2] = cpu::multiply_add(value(a.from(0, k)), value(b.from(k, 0)), chains[k % 2]);
    sum += chains[0] + chains[1];
  }
  return sum;
}

bool have_same_bits(float x, float y) {
  return same_bits<std::uint32_t>(x) == same_bits<std::uint32_t>(y) || (std::isnan(x) && std::isnan(y));
}

// Normal numbers, times powers of two from `lowest` to `highest`.
std::vector<bf16> draw(Random random, i64 count, int lowest, int highest) {
  std::vector<bf16> values(count);
  for (i64 i = 0; i < count; ++i) {
    const int power = lowest + static_cast<int>(random.at(i).at(0).bits % (highest - lowest + 1));
    values[i] = narrow<bf16>(std::ldexp(random.at(i).normal(), power));
  }
  return values;
}

void check_gemm(const cpu::Multiplier<bf16>& unit, cpu::Factor<bf16> a, cpu::Factor<bf16> b, cpu::Product p) {
  // Each row of c has a spare element, which must stay as it is.
  std::vector<float> c(p.m * (p.n + 1), 7), packed_a(cpu::packed_size(p.m, p.k), NAN),
      packed_b(cpu::packed_size(p.k, p.n), NAN);
  unit.gemm(c.data(), p.n + 1, unit.pack_a(packed_a.data(), a, p.m, p.k), unit.pack_b(packed_b.data(), b, p.k, p.n), p);
  for (i64 i = 0; i < std::ssize(c); ++i) {
    const i64 row = i / (p.n + 1), col = i % (p.n + 1);
    const float expected = col == p.n ? 7 : dot_product(a.from(row, 0), b.from(0, col), p.k);
    ASSERT_TRUE(have_same_bits(c[i], expected)) << c[i] << " for " << expected << " at " << row << ", " << col;
    ASSERT_NE(std::fpclassify(c[i]), FP_SUBNORMAL);
  }
}

std::vector<const cpu::Multiplier<bf16>*> forms() {
  std::vector all = {&cpu::vector_multiplier<bf16>(), &cpu::best_multiplier(bf16{})};
#ifdef WITH_BF16_UNITS
  if (__builtin_cpu_supports("avx512bf16")) all.push_back(&cpu::squares::dot_product_multiplier());
#endif
  return all;
}

TEST(Bf16Product, EveryFormHasTheFormulasBitsAtAnySize) {
  // Ordinary values, widely spread ones, those around the smallest that counts, subnormal ones, and those that
  // overflow.
  const std::pair<int, int> ranges[] = {{0, 0}, {-20, 20}, {-58, -54}, {-135, -50}, {58, 63}};
  for (u64 trial = 0; trial < 100; ++trial) {
    const Random random = Random{}.at(trial);
    const auto size = [&](u64 which) { return static_cast<i64>(1 + random.at(which).bits % 100); };
    const cpu::Product p{size(0), size(1), size(2)};
    const auto [lowest, highest] = ranges[trial % 5];
    constexpr i64 stride = 101;
    const std::vector<bf16> a = draw(random.at(3), 100 * stride, lowest, highest),
                            b = draw(random.at(4), 100 * stride, lowest, highest);
    SCOPED_TRACE(cat("trial ", trial, ": ", p.m, " x ", p.n, " x ", p.k));
    for (const auto* unit : forms())
      check_gemm(*unit, {a.data(), stride, trial % 2 == 1}, {b.data(), stride, trial / 2 % 2 == 1}, p);
  }
}

// These have several slabs, bands and tiles in every form.
TEST(Bf16Product, ALargeOneHasThoseBitsOnAnyNumberOfThreads) {
  for (const cpu::Product p : {cpu::Product{530, 33, 1600}, {135, 70, 1600}, {45, 530, 70}, {2100, 5, 9}}) {
    for (const int threads : {1, 2, 5}) {
      const bool transpose_a = threads == 2, transpose_b = threads == 5;
      std::vector<bf16> a = draw(Random{1}, p.m * p.k, -4, 4), b = draw(Random{2}, p.k * p.n, -4, 4);
      const std::vector<bf16> before = draw(Random{3}, p.m * p.n, 0, 8);
      std::vector<bf16> out = before;
      const auto matrix = [](std::vector<bf16>& values, i64 cols) {
        return Tensor{values.data(), Type::bf16, std::ssize(values) / cols, cols};
      };
      const Tensor left = matrix(a, transpose_a ? p.m : p.k), right = matrix(b, transpose_b ? p.k : p.n);
      cpu::Team team(threads);
      cpu::run(team, Multiply{matrix(out, p.n), left, right, transpose_a, transpose_b, true});

      for (i64 i = 0; i < p.m * p.n; i += 7) {
        const float sum = dot_product(cpu::Factor<bf16>{a.data(), left.cols, transpose_a}.from(i / p.n, 0),
                                      cpu::Factor<bf16>{b.data(), right.cols, transpose_b}.from(0, i % p.n), p.k);
        ASSERT_EQ(out[i].bits, narrow<bf16>(sum + widen(before[i])).bits) << p.m << " rows, " << threads << " threads";
      }
    }
  }
}

// What one TDPBF16PS gave on a Xeon. There are two cases of each kind.
enum Kind { ordinary, spread, tiny, subnormal, signed_zeros, overflowing };
struct Recorded {
  bf16 a[16 * 32];    // [row][k]
  bf16 b[16][16][2];  // [k / 2][column][k % 2]
  float before[16 * 16], after[16 * 16];
};

std::vector<Recorded> recorded_cases() {
  const std::string bytes = get("dev/tests/data/amx_results.bin");
  std::vector<Recorded> cases(12);
  EXPECT_EQ(bytes.size(), cases.size() * sizeof(Recorded));
  std::memcpy(cases.data(), bytes.data(), std::min(bytes.size(), cases.size() * sizeof(Recorded)));
  return cases;
}

// The tiny and the subnormal cases have factors that are zero once they are packed.
TEST(Bf16Product, VectorsGiveWhatAXeonGave) {
  if (!cpu_fuses()) GTEST_SKIP() << "this build has no fused multiply-add";
  const cpu::Multiplier<bf16>& unit = cpu::vector_multiplier<bf16>();
  std::vector<Recorded> cases = recorded_cases();
  for (int index = 0; index < 12; ++index) {
    if (index / 2 == tiny || index / 2 == subnormal) continue;
    Recorded& real = cases[index];
    std::vector<bf16> b(32 * 16);
    for (int i = 0; i < 32 * 16; ++i) b[i] = real.b[i / 32][i % 16][i / 16 % 2];
    std::vector<float> packed_a(cpu::packed_size(16, 32)), packed_b(cpu::packed_size(32, 16));
    unit.gemm(real.before, 16, unit.pack_a(packed_a.data(), {real.a, 32}, 16, 32),
              unit.pack_b(packed_b.data(), {b.data(), 16}, 32, 16), {16, 16, 32, true});
    EXPECT_TRUE(std::ranges::equal(real.before, real.after, have_same_bits)) << "case " << index;
  }
}

#ifdef WITH_BF16_UNITS
// The recorded factors are tiles already. They are not packed, so that the instruction meets their tiny values too.
TEST(Bf16Product, TheTilesGiveWhatAXeonGave) {
  if (!std::getenv("EXPECT_AMX")) GTEST_SKIP() << "the run with AMX's stand-in has this test";
  const CpuUnit unit = cpu_unit(Type::bf16);
  ASSERT_EQ(unit.name, "AMX") << unit.refusal;
  for (Recorded& real : recorded_cases()) {
    std::vector<float> a(cpu::packed_size(32, 32)), b(a.size());
    std::memcpy(a.data(), real.a, sizeof real.a);
    std::memcpy(b.data(), real.b, sizeof real.b);
    cpu::squares::amx_multiplier().gemm(real.before, 16, {a.data(), 32}, {b.data(), 32}, {16, 16, 32, true});
    EXPECT_TRUE(std::ranges::equal(real.before, real.after, have_same_bits));
  }
}
#endif

}  // namespace bf16_product
