// Cases that reach the corners of the CUDA kernels: rows cut into strips, more rows than groups, and long runs of one
// token. All are held against float64.
#include "dev/tests/unit/ops/harness.h"

class CudaOpTest : public OpTest {};
using Sizes = std::vector<std::array<i64, 2>>;

// Two and three strips, the same in packs of one, and enough rows that groups differ in length.
TEST_P(CudaOpTest, LayerNormInStripsAndGroups) {
  for (const auto& size : Sizes{{19, 4104}, {3, 12288}, {3, 12287}, {27, 1027}, {1061, 520}}) {
    const i64 M = size[0], C = size[1];
    SCOPED_TRACE(cat(M, " ", C));
    const Buffer x = input(M, C, 1, 2), weight = input(1, C, 0.3, 1), bias = input(1, C), d_out = input(M, C);
    const Buffer out = output(M, C), stats = output(M, 2, Type::f32), d_x = input(M, C);
    const Buffer d_weight = input(1, C), d_bias = input(1, C), d_later = input(1, C), d_earlier = input(1, C);
    device->run(Norm{.out = out, .stats = stats, .in = x, .weight = weight, .bias = bias});
    device->run(NormBackward{d_x, d_weight, d_bias, d_out, x, stats, weight, d_later, d_earlier});

    const Values n = reference::layernorm(x.given, Values(C, 1), {});
    Values expected = d_x.given, products(M * C);
    for (i64 first = 0; first < M * C; first += C) {
      double mean_g = 0, mean_gn = 0;
      for (i64 i = first; i < first + C; ++i) {
        products[i] = d_out.given[i] * n[i];
        mean_g += d_out.given[i] * weight.given[i - first] / C;
        mean_gn += products[i] * weight.given[i - first] / C;
      }
      const auto [low, high] = std::minmax_element(&x.given[first], &x.given[first] + C);
      const double scale = (n[high - x.given.data()] - n[low - x.given.data()]) / (*high - *low);
      for (i64 i = first; i < first + C; ++i) {
        expected[i] += scale * (d_out.given[i] * weight.given[i - first] - mean_g - n[i] * mean_gn);
      }
    }
    EXPECT_TRUE(matches(out, reference::layernorm(x.given, weight.given, bias.given)));
    EXPECT_TRUE(matches(d_x, expected));
    EXPECT_TRUE(matches(d_weight, reference::add_rows(d_weight.given, products)));
    EXPECT_TRUE(matches(d_bias, reference::add_rows(d_bias.given, d_out.given)));
    EXPECT_TRUE(matches(d_later, reference::add_rows(d_later.given, d_x.given)));
    EXPECT_TRUE(matches(d_earlier, reference::add_rows(d_earlier.given, read(d_x))));
  }
}

// Recomputation normalises the stored sum without a branch, and must get what the first pass got.
TEST_P(CudaOpTest, LayerNormOfTheStoredSumGivesTheSameBits) {
  for (const i64 C : {301, 1600, 5120}) {
    const Buffer weight = input(1, C), sum = output(5, C), first = output(5, C), again = output(5, C);
    const Buffer stats = output(5, 2, Type::f32);
    device->run(Norm{first, stats, sum, input(5, C), input(5, C), weight});
    device->run(Norm{.out = again, .stats = stats, .in = sum, .weight = weight});
    EXPECT_EQ(read(first), read(again)) << C;
  }
}

// So many groups that the second stage loops, and a row of 49,152, which is the MLP of a width of 12,288.
TEST_P(CudaOpTest, ColumnSumsOfTallAndOfWideMatrices) {
  for (const auto& size : Sizes{{17003, 8}, {9, 49152}}) {
    const i64 M = size[0], F = size[1];
    const Buffer gradient = input(M, F), d_bias = input(1, F), d_linear_bias = input(1, F);
    device->run(LinearBackward{output(M, 1), input(F, 1), d_linear_bias, gradient, input(M, 1), input(F, 1)});
    device->run(GeluBackward{gradient, input(M, F), d_bias});
    EXPECT_TRUE(matches(d_linear_bias, reference::add_rows(d_linear_bias.given, gradient.given))) << M;
    EXPECT_TRUE(matches(d_bias, reference::add_rows(d_bias.given, read(gradient)))) << M;
  }
}

// Token v occurs v times, so the search for a run's end meets every length up to 40, and the end of `order` itself.
TEST_P(CudaOpTest, TokenRunsOfEveryLength) {
  const i64 V = 41, C = 8;
  std::vector<int> tokens;
  for (int v = 0; v < V; ++v) tokens.insert(tokens.end(), v, v);
  std::vector<int> order(tokens.size());
  std::iota(order.begin(), order.end(), 0);
  const Buffer d_out = input(std::ssize(tokens), C), d_table = input(V, C);
  device->run(EmbeddingBackward{d_table, {}, d_out, integers(tokens, 1), integers(order, 1)});
  Values expected = d_table.given;
  for (i64 i = 0; i < d_out.size(); ++i) expected[tokens[i / C] * C + i % C] += d_out.given[i];
  EXPECT_TRUE(matches(d_table, expected));
}

// Qwen's vocabulary, and a row that is not padded to whole packs. Targets lie in whole packs and in the ragged end.
TEST_P(CudaOpTest, CrossEntropyOfLongAndOddRows) {
  for (const auto& size : Sizes{{151669, 151936}, {2999, 3001}}) {
    const i64 vocab = size[0], padded = size[1];
    const std::vector<int> targets{0, 1000, 2000, static_cast<int>(vocab - 1)};
    const Buffer logits = input(4, padded, 3);
    ExactSum* loss = on_device(ExactSum{});
    device->run(CrossEntropy{logits, loss, integers(targets, 1), vocab, 0.5});
    Values expected(4 * padded);
    for (i64 row = 0; row < 4; ++row) {
      const double* x = &logits.given[row * padded];
      const double log_sum = reference::log_sum_exp(x, vocab);
      for (i64 v = 0; v < vocab; ++v)
        expected[row * padded + v] = 0.5 * (std::exp(x[v] - log_sum) - (v == targets[row]));
    }
    EXPECT_TRUE(within({from_device(loss).value()}, {reference::cross_entropy(logits.given, targets, vocab)}, 1e-6));
    EXPECT_TRUE(matches(logits, expected)) << vocab;
  }
}

// Heads that straddle warps, several blocks to a row, and several rows to a group.
TEST_P(CudaOpTest, NormedRotaryInStripsAndGroups) {
  for (const AttentionShape& shape : {AttentionShape{3, 7, 5, 112, 1}, {1, 11, 64, 128, 8}}) {
    const i64 M = shape.B * shape.T, D = shape.D;
    Buffer in = input(M, shape.qkv_width(), 2), gradient = input(M, shape.qkv_width());
    Buffer q_weight = input(1, D, 0.3, 1), k_weight = input(1, D, 0.3, 1);
    const Buffer out = output(M, shape.qkv_width()), d_q_weight = input(1, D), d_k_weight = input(1, D);
    const Buffer rope_table = holding(reference::rope_table(shape.T, D, 100), shape.T, Type::f32);
    device->run(Rotary{out, in, rope_table, shape, q_weight, k_weight, 1e-6F});
    device->run(RotaryBackward{gradient, d_q_weight, d_k_weight, in, rope_table, shape, q_weight, k_weight, 1e-6F});
    const Values d_out = std::exchange(gradient.given, {});
    const auto forward = [&] {
      return reference::rotary(in.given, rope_table.given, shape, q_weight.given, k_weight.given, 1e-6F);
    };
    EXPECT_TRUE(matches(out, forward())) << D;
    EXPECT_TRUE(is_gradient(gradient, in.given, d_out, forward)) << D;
    EXPECT_TRUE(is_gradient(d_q_weight, q_weight.given, d_out, forward)) << D;
    EXPECT_TRUE(is_gradient(d_k_weight, k_weight.given, d_out, forward)) << D;
  }
}

// A small limit on what one call may store gives small shapes the forms of long sequences: some of the sequences, some
// key heads with their query heads, some or all with one query head each, and one head. On a Hopper card with a new
// cuDNN, the last two take the ordered engine. The odd length puts most parts' logsumexp at addresses that cuDNN would
// refuse.
TEST_P(CudaOpTest, AttentionInParts) {
  if (type != Type::bf16) return;
  for (const auto& [shape, heads_that_fit] : std::vector<std::pair<AttentionShape, i64>>{{{4, 7, 2, 8, 1}, 5},
                                                                                         {{2, 7, 8, 8, 4}, 5},
                                                                                         {{2, 7, 6, 16, 2}, 2},
                                                                                         {{2, 7, 12, 8, 4}, 2},
                                                                                         {{2, 7, 3, 8}, 1},
                                                                                         {{1, 128, 8, 128, 2}, 2},
                                                                                         {{1, 131, 4, 24, 2}, 0}}) {
    Gpu gpu = select_gpu(0);
    gpu.kind.most_stored_bytes = heads_that_fit * gpu::stored_bytes({1, shape.T, 1, shape.D});
    open(gpu);
    check_attention(shape);
  }
}

INSTANTIATE_TEST_SUITE_P(cuda, CudaOpTest, testing::Values(OpCase{true, Type::f32}, OpCase{true, Type::bf16}));
