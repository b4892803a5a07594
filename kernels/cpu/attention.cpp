// Causal attention. A task is one head of one sequence. It takes the queries a tile at a time and scores
// each tile against the keys up to its diagonal, so no (T, T) matrix exists and half the work is skipped.
#include "kernels/cpu/backend.h"

namespace cpu {
namespace {

constexpr i64 query_tile = 64;

// Where head `index` of B * H starts in a tensor with `row_width` elements a position.
i64 head_offset(const AttentionShape& shape, i64 index, i64 row_width) {
  return index / shape.H * shape.T * row_width + index % shape.H * shape.D;
}

// Turns raw scores into exp(score * scale - shift) where a query may look, and 0 where it may not.
float exponentiate(float* row, i64 visible, i64 keys, float scale, float shift) {
  float sum = 0;
  // The loop covers the masked scores too: a length that ends on a tile leaves no scalar remainder.
#pragma omp simd reduction(+ : sum)
  for (int j = 0; j < static_cast<int>(keys); ++j) {
    const float p = exp_nonpositive(row[j] * scale - shift);
    row[j] = j < static_cast<int>(visible) ? p : 0;
    sum += row[j];
  }
  return sum;
}

template <class Value>
void forward_head(Team& team, const Attention& op, i64 head) {
  const i64 T = op.shape.T, D = op.shape.D, C = op.shape.H * D;
  const float scale = 1 / std::sqrt(static_cast<float>(D));
  float* q = team.scratch(4 * T * D + query_tile * T);
  float *k = q + T * D, *v = k + T * D, *out = v + T * D, *p = out + T * D;
  const Value* qkv = op.qkv.as<Value>() + head_offset(op.shape, head, 3 * C);
  for (int part = 0; part < 3; ++part) convert(q + part * T * D, D, qkv + part * C, 3 * C, T, D);

  for (i64 first = 0; first < T; first += query_tile) {
    const i64 queries = std::min(query_tile, T - first), keys = first + queries;
    float inverse_sums[query_tile];
    gemm(p, keys, {q + first * D, D}, {k, D, true}, {queries, keys, D});
    for (i64 i = 0; i < queries; ++i) {
      const float largest = maximum(p + i * keys, first + i + 1) * scale;
      const float sum = exponentiate(p + i * keys, first + i + 1, keys, scale, largest);
      inverse_sums[i] = 1 / sum;
      op.log_sums.as<float>()[head * T + first + i] = largest + std::log(sum);
    }
    gemm(out + first * D, D, {p, keys}, {v, D}, {queries, D, keys});
    for (i64 i = 0; i < queries; ++i) {
      for (i64 d = 0; d < D; ++d) out[(first + i) * D + d] *= inverse_sums[i];
    }
  }
  convert(op.out.as<Value>() + head_offset(op.shape, head, C), C, out, D, T, D);
}

// With P the softmax: dV = P' dO, dS = P (dO V' - rowsum(dO O)) / sqrt(D), dQ = dS K, dK = dS' Q.
template <class Value>
void backward_head(Team& team, const AttentionBackward& op, i64 head) {
  const i64 T = op.shape.T, D = op.shape.D, C = op.shape.H * D;
  const float scale = 1 / std::sqrt(static_cast<float>(D));
  float* q = team.scratch(7 * T * D + 2 * query_tile * T);
  float *k = q + T * D, *v = k + T * D, *d_q = v + T * D, *d_k = d_q + T * D, *d_v = d_k + T * D;
  float *d_out = d_v + T * D, *p = d_out + T * D, *d_s = p + query_tile * T;
  const i64 packed = head_offset(op.shape, head, 3 * C), plain = head_offset(op.shape, head, C);
  for (int part = 0; part < 3; ++part)
    convert(q + part * T * D, D, op.qkv.as<Value>() + packed + part * C, 3 * C, T, D);
  convert(d_out, D, op.d_out.as<Value>() + plain, C, T, D);
  std::fill_n(d_k, 2 * T * D, 0.F);

  for (i64 first = 0; first < T; first += query_tile) {
    const i64 queries = std::min(query_tile, T - first), keys = first + queries;
    gemm(p, keys, {q + first * D, D}, {k, D, true}, {queries, keys, D});
    gemm(d_s, keys, {d_out + first * D, D}, {v, D, true}, {queries, keys, D});
    for (i64 i = 0; i < queries; ++i) {
      const i64 t = first + i;
      const Value* out = op.out.as<Value>() + plain + t * C;
      float delta = 0;
#pragma omp simd reduction(+ : delta)
      for (i64 d = 0; d < D; ++d) delta += d_out[t * D + d] * widen(out[d]);
      exponentiate(p + i * keys, t + 1, keys, scale, op.log_sums.as<float>()[head * T + t]);
#pragma omp simd
      for (i64 j = i * keys; j < (i + 1) * keys; ++j) d_s[j] = p[j] * (d_s[j] - delta) * scale;
    }
    gemm(d_q + first * D, D, {d_s, keys}, {k, D}, {queries, D, keys});
    gemm(d_k, D, {d_s, keys, true}, {q + first * D, D}, {keys, D, queries, true});
    gemm(d_v, D, {p, keys, true}, {d_out + first * D, D}, {keys, D, queries, true});
  }
  for (int part = 0; part < 3; ++part) {
    convert(op.d_qkv.as<Value>() + packed + part * C, 3 * C, d_q + part * T * D, D, T, D);
  }
}

}  // namespace

void run(Team& team, const Attention& op) {
  with_type(op.qkv, [&]<class Value>(Value) {
    team.each(op.shape.B * op.shape.H, [&](i64 head) { forward_head<Value>(team, op, head); });
  });
}

void run(Team& team, const AttentionBackward& op) {
  with_type(op.qkv, [&]<class Value>(Value) {
    team.each(op.shape.B * op.shape.H, [&](i64 head) { backward_head<Value>(team, op, head); });
  });
}

}  // namespace cpu
