// The model's operations, forward and backward, against float64, at sizes that nothing divides and at sizes
// that take the 16-byte paths.
#include "dev/tests/unit/ops/harness.h"

using Sizes = std::vector<std::array<i64, 3>>;

// The row numbers, sorted by their token.
static std::vector<int> order_of(const std::vector<int>& tokens) {
  std::vector<int> order(tokens.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return tokens[a] < tokens[b]; });
  return order;
}

TEST_P(OpTest, Embedding) {
  for (const auto& size : Sizes{{1, 1, 1}, {3, 7, 13}, {11, 9, 264}, {2, 37, 301}, {1, 5, 4104}}) {
    const i64 B = size[0], T = size[1], C = size[2], V = 23;
    for (const bool has_positions : {false, true}) {
      SCOPED_TRACE(cat(B, " ", T, " ", C, " ", has_positions));
      const std::vector<int> tokens = random_tokens(B * T, V);
      Buffer table = input(V, C), positions = has_positions ? input(T + 2, C) : Buffer{};
      const Buffer out = output(B * T, C), d_out = input(B * T, C), d_table = input(V, C);
      const Buffer d_positions = has_positions ? input(T + 2, C) : Buffer{};

      device->run(Embedding{out, integers(tokens, B), table, positions});
      device->run(EmbeddingBackward{d_table, d_positions, d_out, integers(tokens, B), integers(order_of(tokens), B)});
      const auto forward = [&] { return reference::embedding(tokens, table.given, positions.given, T, C); };
      EXPECT_TRUE(matches(out, forward()));
      EXPECT_TRUE(is_gradient(d_table, table.given, d_out.given, forward));
      EXPECT_TRUE(!d_positions || is_gradient(d_positions, positions.given, d_out.given, forward));
    }
  }
}

// Token 2 fills hundreds of rows, others fill a few dozen or one, and the last fills none.
TEST_P(OpTest, EmbeddingBackwardOfAFrequentToken) {
  for (const i64 C : {13, 264}) {
    const i64 B = 3, T = 257, V = 9;
    std::vector<int> tokens = random_tokens(B * T, 20);
    for (int& token : tokens) token = token < 7 ? token : 2;
    tokens[100] = 7;
    const Buffer d_out = input(B * T, C), d_table = input(V, C);
    device->run(EmbeddingBackward{d_table, {}, d_out, integers(tokens, B), integers(order_of(tokens), B)});
    Values expected = d_table.given;
    for (i64 i = 0; i < B * T * C; ++i) expected[tokens[i / C] * C + i % C] += d_out.given[i];
    EXPECT_TRUE(matches(d_table, expected)) << C;
  }
}

// The third number says whether there is a branch to add.
const Sizes norm_sizes{{1, 3, 0}, {13, 21, 1}, {67, 264, 0}, {131, 301, 1}, {9, 1600, 1}, {5, 4099, 0}, {3, 5120, 1}};

TEST_P(OpTest, LayerNorm) {
  for (const auto& size : norm_sizes) {
    const i64 M = size[0], C = size[1];
    SCOPED_TRACE(cat(M, " ", C));
    Buffer weight = input(1, C, 0.3, 1), bias = input(1, C);
    const Buffer in = input(M, C, 1, 3), out = output(M, C), stats = output(M, 2, Type::f32);
    const Buffer branch = size[2] ? input(M, C) : Buffer{}, sum = size[2] ? output(M, C) : Buffer{};
    const Buffer d_out = input(M, C), d_x = input(M, C), d_weight = input(1, C), d_bias = input(1, C);

    device->run(Norm{out, stats, sum, in, branch, weight, bias});
    device->run(NormBackward{d_x, d_weight, d_bias, d_out, sum ? sum : in, stats, weight});
    Values x = read(sum ? sum : in);
    const auto forward = [&] { return reference::layernorm(x, weight.given, bias.given); };
    EXPECT_TRUE(!sum || matches(sum, reference::add(in.given, branch.given)));
    EXPECT_TRUE(matches(out, forward()));
    EXPECT_TRUE(is_gradient(d_x, x, d_out.given, forward));
    EXPECT_TRUE(is_gradient(d_weight, weight.given, d_out.given, forward));
    EXPECT_TRUE(is_gradient(d_bias, bias.given, d_out.given, forward));
  }
}

// Both kinds of norm, with no bias, an epsilon large enough to matter, and d_x added to or overwritten.
TEST_P(OpTest, NormOptions) {
  constexpr float epsilon = 0.25F;
  for (const auto& size : norm_sizes) {
    const i64 M = size[0], C = size[1];
    for (const auto& kind : {std::pair{true, false}, {true, true}, {false, true}}) {
      const bool rms = kind.first, overwrite = kind.second;
      const NormKind norm = rms ? NormKind::rms_norm : NormKind::layer_norm;
      SCOPED_TRACE(cat(M, " ", C, " ", rms, " ", overwrite));
      Buffer weight = input(1, C, 0.3, 1);
      const Buffer in = input(M, C, 1, 1), out = output(M, C), stats = output(M, 2, Type::f32);
      const Buffer branch = size[2] ? input(M, C) : Buffer{}, sum = size[2] ? output(M, C) : Buffer{};
      const Buffer d_out = input(M, C), d_x = overwrite ? output(M, C) : input(M, C), d_weight = input(1, C);

      device->run(Norm{out, stats, sum, in, branch, weight, {}, norm, epsilon});
      device->run(NormBackward{.d_x = d_x,
                               .d_weight = d_weight,
                               .d_out = d_out,
                               .x = sum ? sum : in,
                               .stats = stats,
                               .weight = weight,
                               .overwrite = overwrite,
                               .kind = norm});
      Values x = read(sum ? sum : in);
      const auto forward = [&] {
        return rms ? reference::rmsnorm(x, weight.given, epsilon) : reference::layernorm(x, weight.given, {}, epsilon);
      };
      EXPECT_TRUE(matches(out, forward()));
      EXPECT_TRUE(is_gradient(d_x, x, d_out.given, forward));
      EXPECT_TRUE(is_gradient(d_weight, weight.given, d_out.given, forward));
    }
  }
}

TEST_P(OpTest, LayerNormBackwardSumsTheResidualGradient) {
  // The third number's bits ask for the later bias, the earlier bias, and overwriting.
  for (const auto& size : Sizes{{1, 3, 3},
                                {13, 21, 1},
                                {67, 264, 2},
                                {131, 301, 3},
                                {2101, 24, 3},
                                {37, 768, 7},
                                {5, 4099, 3},
                                {3, 5120, 3}}) {
    const i64 M = size[0], C = size[1];
    const bool overwrite = size[2] & 4;
    SCOPED_TRACE(cat(M, " ", C));
    Buffer x = input(M, C), weight = input(1, C, 0.3, 1), bias = input(1, C);
    const Buffer stats = output(M, 2, Type::f32), d_out = input(M, C), d_x = overwrite ? output(M, C) : input(M, C);
    const Buffer d_weight = input(1, C), d_bias = input(1, C);
    const Buffer d_later = size[2] & 1 ? input(1, C) : Buffer{}, d_earlier = size[2] & 2 ? input(1, C) : Buffer{};

    device->run(Norm{.out = output(M, C), .stats = stats, .in = x, .weight = weight, .bias = bias});
    device->run(NormBackward{d_x, d_weight, d_bias, d_out, x, stats, weight, d_later, d_earlier, overwrite});
    const auto forward = [&] { return reference::layernorm(x.given, weight.given, bias.given); };
    EXPECT_TRUE(is_gradient(d_x, x.given, d_out.given, forward));
    EXPECT_TRUE(is_gradient(d_weight, weight.given, d_out.given, forward));
    EXPECT_TRUE(matches(d_bias, reference::add_rows(d_bias.given, d_out.given)));
    EXPECT_TRUE(!d_later || matches(d_later, reference::add_rows(d_later.given, d_x.given)));
    EXPECT_TRUE(!d_earlier || matches(d_earlier, reference::add_rows(d_earlier.given, read(d_x))));
  }
}

TEST_P(OpTest, Linear) {
  for (const auto& size : Sizes{{1, 1, 1}, {7, 13, 19}, {24, 16, 32}, {531, 11, 7}, {5, 523, 9}, {3, 5, 1037}}) {
    const i64 M = size[0], inputs = size[1], outputs = size[2];
    for (const bool has_bias : {false, true}) {
      SCOPED_TRACE(cat(M, " ", inputs, " ", outputs, " ", has_bias));
      Buffer in = input(M, inputs), weight = input(outputs, inputs, 1 / std::sqrt(inputs)),
             bias = has_bias ? input(1, outputs) : Buffer{};
      const Buffer out = output(M, outputs), gelu = has_bias ? output(M, outputs) : Buffer{}, d_out = input(M, outputs);
      const Buffer d_in = output(M, inputs), d_weight = input(outputs, inputs),
                   d_bias = has_bias ? input(1, outputs) : Buffer{};

      device->run(Linear{out, gelu, in, weight, bias});
      device->run(LinearBackward{d_in, d_weight, d_bias, d_out, in, weight});
      const auto forward = [&] { return reference::linear(in.given, weight.given, bias.given, inputs); };
      EXPECT_TRUE(matches_added_product(read(out), forward(), bias.given));
      EXPECT_TRUE(!gelu || matches(gelu, reference::gelu(forward()), 3));  // It may start from the rounded `out`.
      EXPECT_TRUE(is_gradient(d_in, in.given, d_out.given, forward));
      const Slopes of_weight = slopes(d_weight, weight.given, d_out.given, forward);
      EXPECT_TRUE(matches_added_product(of_weight.actual, of_weight.expected, of_weight.before));
      EXPECT_TRUE(!d_bias || is_gradient(d_bias, bias.given, d_out.given, forward));
    }
  }
}

TEST_P(OpTest, LinearBackwardOverwritesOnlyTheWeightsGradient) {
  for (const auto& size : Sizes{{7, 13, 19}, {24, 16, 32}, {531, 11, 7}}) {
    const i64 M = size[0], inputs = size[1], outputs = size[2];
    SCOPED_TRACE(cat(M, " ", inputs, " ", outputs));
    Buffer in = input(M, inputs), weight = input(outputs, inputs);
    const Buffer d_out = input(M, outputs), d_in = output(M, inputs), d_weight = output(outputs, inputs),
                 d_bias = input(1, outputs);
    device->run(LinearBackward{d_in, d_weight, d_bias, d_out, in, weight, true});
    const auto forward = [&] { return reference::linear(in.given, weight.given, {}, inputs); };
    EXPECT_TRUE(is_gradient(d_in, in.given, d_out.given, forward));
    EXPECT_TRUE(is_gradient(d_weight, weight.given, d_out.given, forward));
    EXPECT_TRUE(matches(d_bias, reference::add_rows(d_bias.given, d_out.given)));
  }
}

// Every matrix is some columns of a wider one, and the output's other columns must stay as they were.
TEST_P(OpTest, Multiply) {
  for (const auto& size : Sizes{{1, 1, 1}, {7, 13, 3}, {24, 16, 32}, {531, 5, 19}, {3, 601, 16}, {17, 9, 523}}) {
    const i64 m = size[0], n = size[1], k = size[2], margin = k % 8 == 0 ? 8 : 3;
    for (const int kind : {0, 1, 2, 3, 4, 5}) {
      SCOPED_TRACE(cat(m, " ", n, " ", k, " ", kind));
      const bool transpose_a = kind % 3 == 1, transpose_b = kind % 3 == 2, add = kind >= 3;
      const float scale = add ? 1 : 1.75F;
      const auto wide = [&](i64 rows, i64 cols) { return input(rows, cols + 2 * margin); };
      const auto inner = [&](const Buffer& matrix) { return Columns(matrix, margin, matrix.cols - 2 * margin); };
      const auto at = [&](const Buffer& matrix, i64 row, i64 col, bool transposed) {
        return matrix.given[(transposed ? col * matrix.cols + row : row * matrix.cols + col) + margin];
      };
      const Buffer a = transpose_a ? wide(k, m) : wide(m, k), b = transpose_b ? wide(n, k) : wide(k, n),
                   out = wide(m, n);

      device->run(Multiply{inner(out), inner(a), inner(b), transpose_a, transpose_b, add, scale});
      Values expected = out.given;
      for (i64 i = 0; i < m * n; ++i) {
        double& sum = expected[i / n * out.cols + margin + i % n];
        if (!add) sum = 0;
        for (i64 j = 0; j < k; ++j) sum += scale * at(a, i / n, j, transpose_a) * at(b, j, i % n, transpose_b);
      }
      EXPECT_TRUE(matches_added_product(read(out), expected, add ? out.given : Values{}));
    }
  }
}

TEST_P(OpTest, LinearInLargeTiles) {
  if (!device->is_host()) GTEST_SKIP() << "Only the CPU backend cuts products into tiles.";
  const i64 M = 531, inputs = 523, outputs = 1037;
  const Buffer in = input(M, inputs), weight = input(outputs, inputs, 1 / std::sqrt(inputs)), out = output(M, outputs);
  const Buffer bias = input(1, outputs), gelu = output(M, outputs);
  device->run(Linear{out, gelu, in, weight, bias});
  EXPECT_TRUE(matches(out, reference::linear(in.given, weight.given, bias.given, inputs)));
  EXPECT_TRUE(matches(gelu, reference::gelu(read(out))));

  // Finite differences would take too long here. Both gradients are themselves linear layers, on transposed matrices.
  const auto transposed = [](const Buffer& matrix) {
    Values values(matrix.size());
    for (i64 i = 0; i < matrix.size(); ++i) values[i % matrix.cols * matrix.rows + i / matrix.cols] = matrix.given[i];
    return values;
  };
  const Buffer d_out = input(M, outputs), d_in = output(M, inputs), d_weight = input(outputs, inputs);
  device->run(LinearBackward{d_in, d_weight, {}, d_out, in, weight});
  EXPECT_TRUE(matches(d_in, reference::linear(d_out.given, transposed(weight), {}, outputs)));
  EXPECT_TRUE(
      matches(d_weight, reference::add(d_weight.given, reference::linear(transposed(d_out), transposed(in), {}, M))));
}

// As when sampling, where one row of the activations meets the head.
TEST_P(OpTest, LinearOnAnUnalignedRow) {
  const Buffer in = input(3, 13), weight = input(128, 13), out = output(1, 128);
  device->run(Linear{.out = out, .in = in.row_range(1, 1), .weight = weight});
  EXPECT_TRUE(matches(out, reference::linear({&in.given[13], &in.given[26]}, weight.given, {}, 13)));
}

TEST_P(OpTest, Gelu) {
  for (const i64 size : {11, 1999, 40003}) {
    Values values = random_values(size, 3);
    std::copy_n(Values{0, -12, 12, -90, 90}.begin(), 5, values.begin());
    Buffer in = holding(values, 1, type), gradient = input(1, size);
    const Buffer out = output(1, size);
    device->run(Gelu{out, in});
    device->run(GeluBackward{gradient, in});
    const Values d_out = std::exchange(gradient.given, {});
    EXPECT_TRUE(matches(out, reference::gelu(in.given)));
    EXPECT_TRUE(is_gradient(gradient, in.given, d_out, [&] { return reference::gelu(in.given); }));
  }
}

TEST_P(OpTest, GeluBackwardSumsItsColumns) {
  for (const auto& size : Sizes{{1, 1}, {13, 21}, {67, 264}, {131, 301}, {2101, 8}, {3, 4099}, {5, 6400}}) {
    const i64 M = size[0], F = size[1];
    SCOPED_TRACE(cat(M, " ", F));
    Buffer in = input(M, F, 2), gradient = input(M, F);
    const Buffer d_bias = input(1, F);
    device->run(GeluBackward{gradient, in, d_bias});
    const Values d_out = std::exchange(gradient.given, {});
    EXPECT_TRUE(is_gradient(gradient, in.given, d_out, [&] { return reference::gelu(in.given); }));
    EXPECT_TRUE(matches(d_bias, reference::add_rows(d_bias.given, read(gradient))));
  }
}

TEST_P(OpTest, Swiglu) {
  for (const auto& size : Sizes{{1, 5}, {13, 21}, {7, 12}, {67, 264}, {3, 4099}, {2, 4864}}) {
    const i64 M = size[0], F = size[1];
    SCOPED_TRACE(cat(M, " ", F));
    Values values = random_values(M * 2 * F, 3);
    std::copy_n(Values{0, -12, 12, -90, 90}.begin(), 5, values.begin());
    Buffer in = holding(values, M, type);
    const Buffer out = output(M, F), d_out = input(M, F), d_in = output(M, 2 * F);
    device->run(Swiglu{out, in});
    device->run(SwigluBackward{d_in, d_out, in});
    const auto forward = [&] { return reference::swiglu(in.given, F); };
    EXPECT_TRUE(matches(out, forward()));
    EXPECT_TRUE(is_gradient(d_in, in.given, d_out.given, forward));
  }
}

const std::vector<AttentionShape> rotary_shapes{{1, 1, 1, 2},     {2, 7, 3, 6, 1},    {3, 5, 6, 10, 2}, {2, 37, 2, 16},
                                                {2, 9, 9, 64, 3}, {1, 3, 32, 128, 8}, {1, 5, 2, 266, 1}};

TEST_P(OpTest, Rotary) {
  for (const AttentionShape& shape : rotary_shapes) {
    SCOPED_TRACE(cat(shape.B, " ", shape.T, " ", shape.H, " ", shape.D, " ", shape.K));
    const i64 M = shape.B * shape.T;
    Buffer qkv = input(M, shape.qkv_width()), gradient = input(M, shape.qkv_width());
    const Buffer rope_table = holding(reference::rope_table(shape.T + 2, shape.D, 100), shape.T + 2, Type::f32);
    device->run(Rotary{qkv, qkv, rope_table, shape});
    device->run(RotaryBackward{.gradient = gradient, .rope_table = rope_table, .shape = shape});
    const Values d_out = std::exchange(gradient.given, {});
    const auto forward = [&] { return reference::rotary(qkv.given, rope_table.given, shape); };
    EXPECT_TRUE(matches(qkv, forward()));
    EXPECT_TRUE(is_gradient(gradient, qkv.given, d_out, forward));
  }
}

TEST_P(OpTest, RotaryWithHeadNorms) {
  constexpr float epsilon = 0.25F;  // Large enough to matter.
  for (const AttentionShape& shape : rotary_shapes) {
    SCOPED_TRACE(cat(shape.B, " ", shape.T, " ", shape.H, " ", shape.D, " ", shape.K));
    const i64 M = shape.B * shape.T, D = shape.D;
    Buffer in = input(M, shape.qkv_width(), 2), gradient = input(M, shape.qkv_width());
    Buffer q_weight = input(1, D, 0.3, 1), k_weight = input(1, D, 0.3, 1);
    const Buffer out = output(M, shape.qkv_width()), d_q_weight = input(1, D), d_k_weight = input(1, D);
    const Buffer rope_table = holding(reference::rope_table(shape.T, D, 100), shape.T, Type::f32);
    device->run(Rotary{out, in, rope_table, shape, q_weight, k_weight, epsilon});
    device->run(RotaryBackward{gradient, d_q_weight, d_k_weight, in, rope_table, shape, q_weight, k_weight, epsilon});
    const Values d_out = std::exchange(gradient.given, {});
    const auto forward = [&] {
      return reference::rotary(in.given, rope_table.given, shape, q_weight.given, k_weight.given, epsilon);
    };
    EXPECT_EQ(read(in), in.given);
    EXPECT_TRUE(matches(out, forward()));
    EXPECT_TRUE(is_gradient(gradient, in.given, d_out, forward));
    EXPECT_TRUE(is_gradient(d_q_weight, q_weight.given, d_out, forward));
    EXPECT_TRUE(is_gradient(d_k_weight, k_weight.given, d_out, forward));
  }
}

TEST_P(OpTest, Attention) {
  // The last four share each key and value head among 3 query heads, or among all of them.
  for (const AttentionShape& shape : std::vector<AttentionShape>{{1, 1, 1, 1},
                                                                 {2, 7, 3, 5},
                                                                 {1, 67, 1, 3},
                                                                 {2, 131, 2, 8},
                                                                 {1, 70, 2, 64},
                                                                 {1, 65, 1, 133},
                                                                 {2, 7, 6, 5, 2},
                                                                 {2, 9, 4, 3, 1},
                                                                 {2, 67, 6, 8, 2},
                                                                 {1, 70, 2, 64, 1}}) {
    check_attention(shape);
  }
}

// Two sequences of 256, whose conversations begin inside tiles and on their edges. One spans three tiles, and some are
// a single token, as padding is.
const std::vector<i64> conversation_lengths{3, 61, 1, 150, 41, 128, 1, 1, 33, 93};

std::vector<int> packed_positions() {
  std::vector<int> positions;
  for (const i64 length : conversation_lengths) {
    for (int t = 0; t < length; ++t) positions.push_back(t);
  }
  return positions;
}

// What `alone(rows, length)` gives for each conversation's own rows, laid end to end.
Values one_by_one(const Values& all, const std::function<Values(const Values&, i64)>& alone) {
  const i64 width = std::ssize(all) / 512;
  Values joined;
  auto first = all.begin();
  for (const i64 length : conversation_lengths) {
    const Values result = alone({first, first + length * width}, length);
    joined.insert(joined.end(), result.begin(), result.end());
    first += length * width;
  }
  return joined;
}

TEST_P(OpTest, AttentionStopsBetweenConversations) {
  const AttentionShape shape{2, 256, 2, 8, 1, true};
  const Buffer positions = integers(packed_positions(), 2), d_out = input(512, 16);
  const Buffer out = output(512, 16), logsumexp = output(4, 256, Type::f32), d_qkv = output(512, 32);
  Buffer qkv = input(512, 32);
  const auto both_passes = [&](const Tensor& in) {
    device->run(Attention{out, logsumexp, in, shape, positions});
    device->run(AttentionBackward{d_qkv, d_out, out, logsumexp, in, shape, positions});
  };
  both_passes(qkv);
  const auto forward = [&] {
    return one_by_one(qkv.given, [](const Values& own, i64 T) { return reference::attention(own, {1, T, 2, 8, 1}); });
  };
  EXPECT_TRUE(matches(out, forward(), 4));
  EXPECT_TRUE(is_gradient(d_qkv, qkv.given, d_out.given, forward, 8));

  // With other values in the second conversation, rows 3 to 63, no bit of any other row changes.
  const auto others = [&](const Tensor& tensor) {
    Values values = read(tensor);
    values.erase(values.begin() + 3 * tensor.cols, values.begin() + 64 * tensor.cols);
    return values;
  };
  const Values all_before = read(out), out_before = others(out), gradient_before = others(d_qkv);
  Values changed = qkv.given;
  std::ranges::copy(random_values(61 * 32, 4), changed.begin() + 3 * 32);
  both_passes(holding(changed, 512, type));
  EXPECT_NE(read(out), all_before);
  EXPECT_EQ(others(out), out_before);
  EXPECT_EQ(others(d_qkv), gradient_before);
}

TEST_P(OpTest, RotaryPositionsStartAgainInEachConversation) {
  const AttentionShape shape{2, 256, 2, 6, 1, true};
  const Buffer positions = integers(packed_positions(), 2),
               rope_table = holding(reference::rope_table(150, 6, 100), 150, Type::f32);
  for (const bool normed : {false, true}) {
    Buffer in = input(512, 24), gradient = input(512, 24);
    const Buffer weight = normed ? input(1, 6, 0.3, 1) : Buffer{}, out = normed ? output(512, 24) : in;
    const Buffer d_q = normed ? input(1, 6) : Buffer{}, d_k = normed ? input(1, 6) : Buffer{};
    device->run(Rotary{out, in, rope_table, shape, weight, weight, 0.25F, positions});
    device->run(RotaryBackward{gradient, d_q, d_k, in, rope_table, shape, weight, weight, 0.25F, positions});
    const Values d_out = std::exchange(gradient.given, {});
    const auto forward = [&] {
      return one_by_one(in.given, [&](const Values& own, i64 T) {
        return reference::rotary(own, rope_table.given, {1, T, 2, 6, 1}, weight.given, weight.given, 0.25F);
      });
    };
    EXPECT_TRUE(matches(out, forward())) << normed;
    EXPECT_TRUE(is_gradient(gradient, in.given, d_out, forward)) << normed;
  }
}

TEST_P(OpTest, PositionEmbeddingsStartAgainInEachConversation) {
  constexpr i64 C = 5;
  const std::vector<int> tokens(512), positions = packed_positions();
  std::vector<int> order(512), position_order(512);
  std::iota(order.begin(), order.end(), 0);
  position_order = order;
  std::ranges::stable_sort(position_order, {}, [&](int row) { return positions[row]; });
  const Buffer token_table = input(1, C), table = input(150, C), d_table = input(150, C), d_out = input(512, C);
  const Buffer out = output(512, C), its_tokens = integers(tokens, 2), its_positions = integers(positions, 2);
  device->run(Embedding{out, its_tokens, token_table, table, its_positions});
  device->run(EmbeddingBackward{input(1, C), d_table, d_out, its_tokens, integers(order, 2), its_positions,
                                integers(position_order, 2)});
  Values expected(512 * C), expected_gradient = d_table.given;
  for (i64 i = 0; i < 512 * C; ++i) {
    expected[i] = token_table.given[i % C] + table.given[positions[i / C] * C + i % C];
    expected_gradient[positions[i / C] * C + i % C] += d_out.given[i];
  }
  EXPECT_TRUE(matches(out, expected));
  EXPECT_TRUE(matches(d_table, expected_gradient));
}

TEST_P(OpTest, AttentionSurvivesHugeScores) {
  const AttentionShape shape{1, 70, 1, 4};
  const Buffer qkv = input(70, 12, 30), out = output(70, 4), logsumexp = output(1, 70, Type::f32);
  device->run(Attention{out, logsumexp, qkv, shape});
  // A score of 3000 has an fp32 rounding error of 2e-4, and exp turns that into a relative one.
  EXPECT_TRUE(within(read(out), reference::attention(qkv.given, shape), type == Type::bf16 ? 1.0 / 256 : 1e-3));
}

TEST_P(OpTest, CrossEntropy) {
  for (const auto& size : Sizes{{1, 1, 128}, {5, 11, 128}, {3, 256, 256}, {7, 3001, 3072}, {2, 50257, 50304}}) {
    const i64 rows = size[0], vocab = size[1], padded = size[2];
    SCOPED_TRACE(cat(rows, " ", vocab));
    std::vector<int> targets = random_tokens(rows, vocab);
    targets.back() = static_cast<int>(vocab - 1);
    Values values = random_values(rows * padded, 3, 100), expected(rows * padded);
    for (i64 i = 0; i < rows * padded; ++i) values[i] = i % padded < vocab ? values[i] : 1000;  // Must be ignored.
    for (i64 row = 0; row < rows; ++row) {
      const double log_sum = reference::log_sum_exp(&values[row * padded], vocab);
      for (i64 v = 0; v < vocab; ++v)
        expected[row * padded + v] = 0.25 * (std::exp(values[row * padded + v] - log_sum) - (v == targets[row]));
    }

    const Buffer logits = holding(values, rows, type);
    ExactSum* loss = on_device(ExactSum{});
    device->run(CrossEntropy{logits, loss, integers(targets, 1), vocab, 0});
    EXPECT_EQ(read(logits), values);
    EXPECT_TRUE(within({from_device(loss).value()}, {reference::cross_entropy(values, targets, vocab)}, 1e-6));
    device->run(CrossEntropy{logits, nullptr, integers(targets, 1), vocab, 0.25});
    EXPECT_TRUE(matches(logits, expected));
  }
}

TEST_P(OpTest, CrossEntropyIgnoresNegativeTargets) {
  const i64 vocab = 301, padded = 384;
  const std::vector<int> targets{-1, 7, -100, 300, -1};
  Values values = random_values(5 * padded, 3), expected(5 * padded);
  values[2 * padded + 5] = INFINITY;  // Whatever an ignored row holds, it must not reach the loss.
  for (const i64 row : {1, 3}) {
    const double log_sum = reference::log_sum_exp(&values[row * padded], vocab);
    for (i64 v = 0; v < vocab; ++v)
      expected[row * padded + v] = 0.25 * (std::exp(values[row * padded + v] - log_sum) - (v == targets[row]));
  }

  const Buffer logits = holding(values, 5, type);
  ExactSum* loss = on_device(ExactSum{});
  device->run(CrossEntropy{logits, loss, integers(targets, 1), vocab, 0});
  EXPECT_EQ(read(logits), values);
  device->run(CrossEntropy{logits, loss, integers(targets, 1), vocab, 0.25});
  EXPECT_TRUE(within({from_device(loss).value()}, {2 * reference::cross_entropy(values, targets, vocab)}, 1e-6));
  EXPECT_TRUE(matches(logits, expected));
  for (const i64 row : {0, 2, 4}) EXPECT_EQ(read(logits.row_range(row, 1)), Values(padded));
}

TEST_P(OpTest, CrossEntropyReportsNaN) {
  Values values = random_values(128);
  values[77] = NAN;
  ExactSum* loss = on_device(ExactSum{});
  device->run(CrossEntropy{holding(values, 1, type), loss, integers({3}, 1), 100, 1});
  EXPECT_FALSE(from_device(loss).finite());
}

INSTANTIATE_TEST_SUITE_P(cpu, OpTest, testing::Values(OpCase{false, Type::f32}, OpCase{false, Type::bf16}));
INSTANTIATE_TEST_SUITE_P(cuda, OpTest, testing::Values(OpCase{true, Type::f32}, OpCase{true, Type::bf16}));
