// Weights in 4 bits. dev/tests/python/test_quantize.py holds their values to bitsandbytes'.
#include "dev/tests/unit/ops/harness.h"
#include "kernels/nf4.h"

TEST_P(OpTest, DequantizeGivesEachWeightItsNearestLevel) {
  constexpr i64 count = 333;
  const Values drawn = random_values(count * nf4::block_size);
  std::vector<float> weights(drawn.begin(), drawn.end());
  std::fill_n(weights.begin(), nf4::block_size, 0);  // As in padding.

  std::vector<nf4::Block> blocks;
  Values expected;
  for (i64 first = 0; first < std::ssize(weights); first += nf4::block_size) {
    blocks.push_back(nf4::quantize(&weights[first]));
    float scale = 0;
    for (i64 i = 0; i < nf4::block_size; ++i) scale = std::max(scale, std::fabs(weights[first + i]));
    for (i64 i = 0; i < nf4::block_size; ++i) {
      float nearest = INFINITY;
      for (int code = 0; code < 16; ++code) {
        const float value = nf4::level(code) * scale;
        if (std::fabs(value - weights[first + i]) < std::fabs(nearest - weights[first + i])) nearest = value;
      }
      expected.push_back(type == Type::bf16 ? widen(narrow<bf16>(nearest)) : nearest);
    }
  }
  const Buffer packed = output(1, count * sizeof(nf4::Block), Type::byte), out = output(count, nf4::block_size);
  device->upload(packed, blocks.data());
  device->run(Dequantize{out, packed});
  EXPECT_EQ(read(out), expected);
}
