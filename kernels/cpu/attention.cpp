// Causal attention, without ever storing a (T, T) matrix. For one head, forward is
//
//   for each tile of 32 queries:
//     scores = k * transpose(q)        only the keys up to the tile's last query, which skips nearly half the work
//     p = exp((scores - largest) / sqrt(D))
//     out = transpose(p) * v / sum(p)
//
// The scores of a tile are (keys, queries), the transpose of the textbook's. A query then has a lane of a vector to
// itself, and its maximum and its sum are taken down a column, for all 32 queries at once.
//
// In bf16, p is rounded to bf16 before its product with v, as it is on a GPU, and so is its gradient in backward.
//
// Each conversation of a packed sequence is treated as a sequence of its own, so nothing is computed between them.
#include <vector>

#include "kernels/cpu/backend.h"
#include "kernels/cpu/gemm.h"

namespace cpu {
namespace {

// A short last tile is as wide as the others. Its spare lanes hold leftovers, which never reach a result.
constexpr i64 tile = 32;

// The rows of one sequence, or of one conversation within it.
struct Span {
  i64 first_row, length;
};

std::vector<Span> spans_of(const AttentionShape& s, const Tensor& positions) {
  std::vector<Span> spans;
  for (i64 row = 0; row < s.B * s.T; ++row) {
    if (position_of(positions, row, s.T) == 0) spans.push_back({row, 0});
    ++spans.back().length;
  }
  return spans;
}

// Where query head h of a span finds its q, k and v in qkv, and its result in out. Each is a (length, D) matrix.
struct Head {
  i64 q, k, v, out, logsumexp;

  Head(const AttentionShape& s, const Span& span, i64 h) {
    const i64 row = span.first_row;
    q = row * s.qkv_width() + h * s.D;
    k = row * s.qkv_width() + (s.H + h / (s.H / s.K)) * s.D;
    v = k + s.K * s.D;
    out = (row * s.H + h) * s.D;
    logsumexp = (row / s.T * s.H + h) * s.T + row % s.T;
  }
};

// The tile's last keys are at its queries' own positions. Key j of those is hidden from the queries before it.
void mask(float* diagonal, i64 queries) {
  for (int j = 1; j < queries; ++j) {
#pragma omp simd
    for (int i = 0; i < tile; ++i) diagonal[j * tile + i] = i < j ? -INFINITY : diagonal[j * tile + i];
  }
}

// Where values that were computed in fp32 go, to be a factor of the next product. In fp32 they stay where they are.
template <class Value>
Value* place_for_factor(float* computed, float* elsewhere) {
  return reinterpret_cast<Value*>(std::is_same_v<Value, float> ? computed : elsewhere);
}

template <class Value>
void forward_head(const Attention& op, const Span& span, i64 head) {
  const i64 T = span.length, D = op.shape.D, C = op.out.cols, W = op.qkv.cols;
  const i64 size = packed_size(T, D), scores_size = packed_size(T, tile), tile_size = packed_size(tile, D);
  const float scale = 1 / std::sqrt(static_cast<float>(D));
  const Head at(op.shape, span, head);
  const Value* qkv = op.qkv.as<Value>();
  const Multiplier<Value>& unit = best_multiplier(Value{});

  float* packed = scratch(2 * size + 3 * scores_size + 2 * tile_size);      // k and v, (T, D) each
  float *scores = packed + 2 * size, *p_spare = scores + scores_size;       // (keys, tile) each
  Value* p = place_for_factor<Value>(scores, p_spare + scores_size);        // (keys, tile)
  float *q_panels = scores + 3 * scores_size, *out = q_panels + tile_size;  // (D, tile) and (tile, D)
  const Factor<float> k = unit.pack_a(packed, {qkv + at.k, W}, T, D);
  const Panels v = unit.pack_b(packed + size, {qkv + at.v, W}, T, D);

  for (i64 first = 0; first < T; first += tile) {
    const i64 queries = std::min(tile, T - first), keys = first + queries;
    const Panels q = unit.pack_b(q_panels, {qkv + at.q + first * W, W, true}, D, queries);
    unit.gemm(scores, tile, k, q, {keys, queries, D});
    mask(scores + first * tile, queries);

    // The softmax. Subtracting the largest score changes no probability, and keeps exp from overflowing.
    float largest[tile], sums[tile] = {};
    std::copy_n(scores, tile, largest);
    for (i64 row = 0; row < keys * tile; row += tile) {
#pragma omp simd
      for (i64 i = 0; i < tile; ++i) largest[i] = larger(largest[i], scores[row + i]);
    }
    for (i64 row = 0; row < keys * tile; row += tile) {
#pragma omp simd
      for (i64 i = 0; i < tile; ++i) {
        const float odds = exp_nonpositive((scores[row + i] - largest[i]) * scale);
        sums[i] += odds;
        p[row + i] = narrow<Value>(odds);
      }
    }

    // Dividing by the sum comes last, where a query has D values and not one for each key.
    unit.gemm(out, D, unit.readable_a(p_spare, {p, tile, true}, queries, keys), v, {queries, D, keys});
    for (i64 i = 0; i < queries; ++i) {
      Value* result = op.out.as<Value>() + at.out + (first + i) * C;
      const float inverse = 1 / sums[i];
#pragma omp simd
      for (i64 d = 0; d < D; ++d) result[d] = narrow<Value>(out[i * D + d] * inverse);
      const auto log_sum = static_cast<float>(largest[i] * scale + portable::log(sums[i]));
      op.logsumexp.as<float>()[at.logsumexp + first + i] = log_sum;
    }
  }
}

// Backward takes the same tiles, and rebuilds each one's probabilities p (keys, queries) from the saved logsumexp:
//
//   d_p = v * transpose(d_out)
//   d_scores = p (d_p - delta) / sqrt(D)      the softmax's derivative, element by element
//   d_q = transpose(d_scores) * k,   d_k += d_scores * q,   d_v += p * d_out
//
// A query's delta is the sum of p d_p over its keys, which equals the much shorter dot product of d_out and out.
// All the query heads of a group add to the same d_k and d_v, so one task takes them, in rising order.
template <class Value>
void backward_group(const AttentionBackward& op, const Span& span, i64 group) {
  const i64 T = span.length, D = op.shape.D, C = op.out.cols, W = op.qkv.cols;
  const i64 size = packed_size(T, D), scores_size = packed_size(T, tile), tile_size = packed_size(tile, D);
  const i64 heads = op.shape.H / op.shape.K;
  const float scale = 1 / std::sqrt(static_cast<float>(D));
  const Head shared(op.shape, span, group * heads);
  const Value* qkv = op.qkv.as<Value>();
  const Multiplier<Value>& unit = best_multiplier(Value{});

  float* packed = scratch(5 * size + 5 * scores_size + tile_size);  // k, v and k again, (T, D) each
  float *d_k = packed + 3 * size, *d_v = d_k + size;                // (T, D) each
  float *scores = d_v + size, *d_p = scores + scores_size;          // (keys, tile) each, as are the next three
  Value* p = place_for_factor<Value>(scores, d_p + scores_size);
  Value* d_scores = place_for_factor<Value>(d_p, d_p + 2 * scores_size);
  float* a_spare = d_p + 3 * scores_size;
  float* spare = a_spare + scores_size;  // For one (tile, D) matrix at a time.
  const Factor<float> k = unit.pack_a(packed, {qkv + shared.k, W}, T, D);
  const Factor<float> v = unit.pack_a(packed + size, {qkv + shared.v, W}, T, D);
  const Panels k_panels = unit.pack_b(packed + 2 * size, {qkv + shared.k, W}, T, D);
  std::fill_n(d_k, 2 * size, 0.F);

  for (i64 head = group * heads; head < (group + 1) * heads; ++head) {
    const Head at(op.shape, span, head);
    for (i64 first = 0; first < T; first += tile) {
      const i64 queries = std::min(tile, T - first), keys = first + queries;
      const Value *q = qkv + at.q + first * W, *d_out = op.d_out.as<Value>() + at.out + first * C;
      const Value* out = op.out.as<Value>() + at.out + first * C;

      float logsumexp[tile] = {}, deltas[tile] = {};
      std::copy_n(op.logsumexp.as<float>() + at.logsumexp + first, queries, logsumexp);
      for (i64 i = 0; i < queries; ++i)
        deltas[i] = sum_of(D, [&](i64 d) { return widen(d_out[i * C + d]) * widen(out[i * C + d]); });

      unit.gemm(scores, tile, k, unit.pack_b(spare, {q, W, true}, D, queries), {keys, queries, D});
      mask(scores + first * tile, queries);
      unit.gemm(d_p, tile, v, unit.pack_b(spare, {d_out, C, true}, D, queries), {keys, queries, D});
      for (i64 row = 0; row < keys * tile; row += tile) {
#pragma omp simd
        for (i64 i = 0; i < tile; ++i) {
          const float probability = exp_nonpositive(scores[row + i] * scale - logsumexp[i]);
          p[row + i] = narrow<Value>(probability);
          d_scores[row + i] = narrow<Value>(probability * (d_p[row + i] - deltas[i]) * scale);
        }
      }

      unit.gemm(d_k, D, unit.readable_a(a_spare, {d_scores, tile}, keys, queries),
                unit.pack_b(spare, {q, W}, queries, D), {keys, D, queries, true});
      unit.gemm(d_v, D, unit.readable_a(a_spare, {p, tile}, keys, queries), unit.pack_b(spare, {d_out, C}, queries, D),
                {keys, D, queries, true});
      unit.gemm(spare, D, unit.readable_a(a_spare, {d_scores, tile, true}, queries, keys), k_panels,
                {queries, D, keys});
      convert(op.d_qkv.as<Value>() + at.q + first * W, W, spare, D, queries, D);
    }
  }
  convert(op.d_qkv.as<Value>() + shared.k, W, d_k, D, T, D);
  convert(op.d_qkv.as<Value>() + shared.v, W, d_v, D, T, D);
}

}  // namespace

void run(Team& team, const Attention& op) {
  const std::vector<Span> spans = spans_of(op.shape, op.positions);
  const i64 H = op.shape.H;
  with_type(op.qkv, [&]<class Value>(Value) {
    team.each(std::ssize(spans) * H, [&](i64 task) { forward_head<Value>(op, spans[task / H], task % H); });
  });
}

void run(Team& team, const AttentionBackward& op) {
  const std::vector<Span> spans = spans_of(op.shape, op.positions);
  const i64 K = op.shape.K;
  with_type(op.qkv, [&]<class Value>(Value) {
    team.each(std::ssize(spans) * K, [&](i64 task) { backward_group<Value>(op, spans[task / K], task % K); });
  });
}

}  // namespace cpu
