// The operations of the update: the ordered sum, the norm, clipping and AdamW.
#include "dev/tests/unit/ops/harness.h"

constexpr i64 length = 9 * chunk_size;

TEST_P(OpTest, AddGradientsAddsInOrder) {
  const Buffer parts = input(5, length, 1000);
  for (const bool from_zero : {false, true}) {
    const Buffer sum = from_zero ? output(1, length, Type::f32) : holding(random_values(length, 0.001), 1, Type::f32);
    Values expected = from_zero ? Values(length) : sum.given;
    for (i64 i = 0; i < 5 * length; ++i)
      expected[i % length] = static_cast<float>(expected[i % length]) + static_cast<float>(parts.given[i]);
    device->run(AddGradients{sum, parts, from_zero, 0, {}});
    EXPECT_EQ(read(sum), expected);
  }
}

TEST_P(OpTest, AddGradientsInBf16IgnoresGroupingAndSlicing) {
  const Buffer parts = input(4, length), at_once = output(1, length, Type::bf16),
               in_pieces = output(1, length, Type::bf16);
  device->run(AddGradients{at_once, parts, true, 3, {{9}, 0}});
  for (i64 row = 0; row < 4; ++row) {
    for (i64 first = 0; first < length; first += 3 * chunk_size) {
      device->run(AddGradients{in_pieces.slice(first, 3 * chunk_size),
                               parts.slice(row * length + first, 3 * chunk_size),
                               row == 0,
                               3 + row,
                               {{9}, first}});
    }
  }
  EXPECT_EQ(read(in_pieces), read(at_once));
}

TEST_P(OpTest, RandomRoundingIsRightOnAverage) {
  // Next to 256 a bf16 step is 2, so rounding to nearest would lose every one of the halves.
  const Buffer sum = holding(Values(length, 256), 1, Type::bf16);
  device->run(AddGradients{sum, holding(Values(8 * length, 0.5), 8, type), false, 0, {{9}, 0}});
  const Values result = read(sum);
  EXPECT_NEAR(std::accumulate(result.begin(), result.end(), 0.0) / length, 260, 0.2);  // Four standard errors.
}

TEST_P(OpTest, SumSquaresIsExactlyAdditive) {
  const i64 size = 37 * chunk_size;
  const Buffer values = input(1, size);
  ExactSum *at_once = on_device(ExactSum{}), *in_pieces = on_device(ExactSum{});
  device->run(SumSquares{at_once, values});
  device->run(SumSquares{in_pieces, values.slice(length, size - length)});
  device->run(SumSquares{in_pieces, values.slice(0, length)});
  EXPECT_EQ(from_device(in_pieces).value(), from_device(at_once).value());
  EXPECT_TRUE(within({from_device(at_once).value()},
                     {std::inner_product(values.given.begin(), values.given.end(), values.given.begin(), 0.0)}, 1e-7));

  Values spoiled = values.given;
  spoiled[size - 1] = INFINITY;
  device->run(SumSquares{at_once, holding(spoiled, 1, type)});
  EXPECT_FALSE(from_device(at_once).finite());
}

TEST_P(OpTest, SumSquaresOfMoreChunksThanWarps) {
  const i64 size = 8201 * chunk_size;
  ExactSum* total = on_device(ExactSum{});
  device->run(SumSquares{total, holding(Values(size, 2), 1, type)});
  EXPECT_EQ(from_device(total).value(), 4.0 * size);
}

TEST_P(OpTest, ClipScale) {
  const auto scale_for = [&](float squares, float loss, i64 failures, float limit) {
    Totals totals{{}, {}, failures};
    totals.squares.bins[ExactSum::split(squares).bin] = ExactSum::split(squares).mantissa;
    totals.loss.bins[ExactSum::split(loss).bin] = ExactSum::split(loss).mantissa;
    float* scale = on_device(NAN);
    device->run(ClipScale{scale, on_device(totals), limit});
    return from_device(scale);
  };
  EXPECT_EQ(scale_for(16, 1, 0, 1), 0.25F);
  EXPECT_EQ(scale_for(16, 1, 0, 5), 1);
  EXPECT_EQ(scale_for(16, 1, 0, 0), 1);
  EXPECT_EQ(scale_for(0, 1, 0, 1), 1);
  EXPECT_LT(scale_for(NAN, 1, 0, 0), 0);
  EXPECT_LT(scale_for(16, INFINITY, 0, 1), 0);
  EXPECT_LT(scale_for(16, 1, 1, 1), 0);
}

TEST_P(OpTest, AdamW) {
  for (const bool has_master : {false, type == Type::bf16}) {
    Values squares = random_values(length);
    for (double& value : squares) value *= value;
    const Buffer weights = input(1, length), master = has_master ? holding(weights.given, 1, Type::f32) : Buffer{};
    const Buffer gradient = holding(random_values(length), 1, has_master ? Type::f32 : type);
    const Buffer mean = holding(random_values(length), 1, Type::f32), variance = holding(squares, 1, Type::f32);
    const double c1 = 1 / (1 - std::pow(0.9, 3)), c2 = 1 / (1 - std::pow(0.95, 3));
    AdamW op{weights,        master,
             mean,           variance,
             gradient,       on_device(-1.F),
             4 * chunk_size, {0.1F, 0.5F, 0.1F, 0.05F, static_cast<float>(c1), static_cast<float>(c2)},
             {{9}, 0}};

    device->run(op);
    EXPECT_EQ(read(weights), weights.given) << "a negative scale skips the update";
    EXPECT_EQ(read(mean), mean.given);

    op.scale = on_device(0.5F);
    device->run(op);
    Values w = weights.given, m = mean.given, v = variance.given;
    for (i64 i = 0; i < length; ++i) {
      const double g = 0.5 * gradient.given[i];
      m[i] = 0.9 * m[i] + 0.1 * g;
      v[i] = 0.95 * v[i] + 0.05 * g * g;
      w[i] -= 0.1 * (m[i] * c1 / (std::sqrt(v[i] * c2) + 1e-8) + (i < 4 * chunk_size ? 0.5 * w[i] : 0));
    }
    if (has_master) {
      EXPECT_TRUE(matches(master, w));
      Values rounded = read(master);
      for (i64 i = 0; i < length; ++i)
        rounded[i] = widen(narrow_randomly<bf16>(static_cast<float>(rounded[i]), op.noise.random.at(i)));
      EXPECT_EQ(read(weights), rounded);
    } else {
      EXPECT_TRUE(matches(weights, w, 2));  // Random rounding may take the farther neighbour.
    }
    EXPECT_TRUE(matches(mean, m));
    EXPECT_TRUE(matches(variance, v));
  }
}
