// Attention's values at a length where an index may overflow: at 65,536 tokens, one head has 2^32 scores. Such a fault
// would give the same wrong bits every time, so equal hashes cannot show it. LONG_SEQ_LEN sets the length.
//
// Float64 over all the rows would take hours. So only a few rows get a gradient from above. Their outputs, and the
// whole gradient of q, k and v, then take time that is linear in the length.
#include "dev/tests/unit/ops/harness.h"

namespace {

// Adds one query's share to `d_qkv`, and returns its output.
Values attend_from(i64 t, i64 head, const AttentionShape& shape, const Values& qkv, const double* d_out,
                   Values& d_qkv) {
  const i64 D = shape.D, key_head = head / (shape.H / shape.K);
  const i64 q = t * shape.qkv_width() + head * D;
  const auto k = [&](i64 u) { return u * shape.qkv_width() + (shape.H + key_head) * D; };
  const auto v = [&](i64 u) { return k(u) + shape.K * D; };
  const auto dot = [&](const double* a, const double* b) { return std::inner_product(a, a + D, b, 0.0); };

  Values weights(t + 1), out(D);
  for (i64 u = 0; u <= t; ++u) weights[u] = dot(&qkv[q], &qkv[k(u)]) / std::sqrt(D);
  const double logsumexp = reference::log_sum_exp(weights.data(), t + 1);
  for (i64 u = 0; u <= t; ++u) {
    weights[u] = std::exp(weights[u] - logsumexp);
    for (i64 d = 0; d < D; ++d) out[d] += weights[u] * qkv[v(u) + d];
  }

  const double delta = dot(d_out, out.data());
  for (i64 u = 0; u <= t; ++u) {
    const double d_score = weights[u] * (dot(d_out, &qkv[v(u)]) - delta) / std::sqrt(D);
    for (i64 d = 0; d < D; ++d) {
      d_qkv[q + d] += d_score * qkv[k(u) + d];
      d_qkv[k(u) + d] += d_score * qkv[q + d];
      d_qkv[v(u) + d] += weights[u] * d_out[d];
    }
  }
  return out;
}

// The norm of the difference over the norm of what was expected, in some columns of a matrix. Among so many elements,
// the worst single one would say more about luck in rounding than about the kernel.
double relative_distance(const Values& actual, const Values& expected, i64 width, i64 first, i64 count) {
  double difference = 0, norm = 0;
  for (i64 row = 0; row < std::ssize(expected); row += width) {
    for (i64 i = row + first; i < row + first + count; ++i) {
      difference += std::pow(actual[i] - expected[i], 2);
      norm += std::pow(expected[i], 2);
    }
  }
  return std::sqrt(difference / norm);
}

}  // namespace

// These are two of Llama 8B's eight groups of heads.
TEST_P(OpTest, LongAttentionValues) {
  const char* length = std::getenv("LONG_SEQ_LEN");
  const AttentionShape shape{.B = 1, .T = length ? std::stoi(length) : 70, .H = 8, .D = length ? 128 : 8, .K = 2};
  const i64 T = shape.T, C = shape.H * shape.D, KD = shape.K * shape.D, rows[] = {T / 3, T / 2 + 1, T - 1};
  if (GetParam().cuda) give_workspace(gpu::workspace_bytes(shape, type, false, select_gpu(0).kind));

  Values from_above(T * C);
  for (const i64 t : rows) std::ranges::copy(random_values(C), from_above.begin() + t * C);
  const Buffer qkv = input(T, shape.qkv_width()), d_out = holding(from_above, T, type);
  const Buffer out = output(T, C), logsumexp = output(shape.H, T, Type::f32), d_qkv = output(T, shape.qkv_width());
  device->run(Attention{out, logsumexp, qkv, shape});
  device->run(AttentionBackward{d_qkv, d_out, out, logsumexp, qkv, shape});

  const double limit = type == Type::bf16 ? 4.0 / 256 : 1e-5;
  Values expected_gradient(d_qkv.size());
  for (const i64 t : rows) {
    Values expected;
    for (i64 head = 0; head < shape.H; ++head) {
      const Values part =
          attend_from(t, head, shape, qkv.given, &from_above[t * C + head * shape.D], expected_gradient);
      expected.insert(expected.end(), part.begin(), part.end());
    }
    EXPECT_LE(relative_distance(read(out.row_range(t, 1)), expected, C, 0, C), limit) << "row " << t;
  }
  const Values gradient = read(d_qkv);
  for (const auto& [name, first, count] : {std::tuple{"q", i64{0}, C}, {"k", C, KD}, {"v", C + KD, KD}})
    EXPECT_LE(relative_distance(gradient, expected_gradient, shape.qkv_width(), first, count), limit) << name;
}
