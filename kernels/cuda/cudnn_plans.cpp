// Causal attention spelled out in cuDNN's small operations. cuDNN recognises exactly these two patterns and replaces
// each with fused kernels, so a tidier but different spelling would find no engine.
//
//   forward    S = mask(Q K' scale)    P = softmax(S)    O = P V    logsumexp = log(rowsum(exp(S)))
//   backward   P = exp(S - logsumexp)   delta = rowsum(dO O)         dS = P (dO V' - delta) scale
//              dV = P' dO              dK = dS' Q                   dQ = dS K
#include "kernels/cuda/cudnn_plans.h"

namespace gpu {
namespace {

constexpr cudnnDataType_t bfloat = CUDNN_DATA_BFLOAT16;

// cuDNN wants (B, heads, T, D) tensors. Strides give it that view, with no copy, of `heads` heads that lie `apart`
// in a matrix that has a row of `width` for each token.
Layout4 head_layout(const AttentionShape& s, i64 heads, i64 width, i64 apart = 1) {
  return {{s.B, heads, s.T, s.D}, {s.T * width, apart * s.D, width, 1}};
}

struct AttentionGraph : Graph {
  // The graph covers the sequences and heads of `s`, inside tensors that hold those of `whole`.
  AttentionGraph(const AttentionShape& s, const AttentionShape& whole, i64 queries_apart = 1)
      : queries(head_layout(s, s.H, whole.qkv_width(), queries_apart)),
        keys(head_layout(s, s.K, whole.qkv_width())),
        outputs(head_layout(s, s.H, whole.H * whole.D, queries_apart)),
        per_row(Layout4::dense({s.B, s.H, s.T, 1})),
        square(Layout4::dense({s.B, s.H, s.T, s.T})),
        packed(s.packed) {}

  Node values(i64 id, const Layout4& layout) { return argument(id, layout, bfloat); }
  Node row_values(i64 id) { return argument(id, per_row, CUDNN_DATA_FLOAT); }
  Node reduce_rows(cudnnReduceTensorOp_t kind, const Node& in) { return reduce(temporary(per_row), kind, in); }
  Node transpose(const Node& matrix) { return reshape(temporary(square.transposed(), bfloat), matrix); }

  // dK or dV = a * b, which has a head for each query head. If those share key heads, each group is then summed.
  void key_gradient(const Node& out, const Node& a, const Node& b) {
    if (keys.dims == queries.dims) {
      matmul(out, a, b);
    } else {
      reduce(out, CUDNN_REDUCE_TENSOR_ADD, matmul(temporary(Layout4::dense(queries.dims), bfloat), a, b));
    }
  }

  // Q K' scale. Packed sequences add their mask to that, which is the same for all heads.
  Node scores(const Node& q, const Node& k_t, const Node& scale) {
    Node scaled = pointwise(CUDNN_POINTWISE_MUL, {matmul(q, k_t), scale});
    if (!packed) return scaled;
    const Dims& dims = square.dims;
    return pointwise(CUDNN_POINTWISE_ADD, {scaled, values(id::mask, Layout4::dense({dims[0], 1, dims[2], dims[3]}))});
  }

  // Keeps the scores whose row (the query) is at or after their column (the key).
  Node causal_mask(const Node& all) {
    const Node row = pointwise(temporary(square, CUDNN_DATA_INT32), CUDNN_POINTWISE_GEN_INDEX, {all}, 2);
    const Node col = pointwise(temporary(square, CUDNN_DATA_INT32), CUDNN_POINTWISE_GEN_INDEX, {all}, 3);
    const Node visible = pointwise(temporary(square, CUDNN_DATA_BOOLEAN), CUDNN_POINTWISE_CMP_GE, {row, col});
    return pointwise(CUDNN_POINTWISE_BINARY_SELECT, {all, scalar(id::minus_infinity), visible});
  }

  Layout4 queries, keys, outputs;  // The values are laid out like the keys.
  Layout4 per_row, square;         // (B, H, T, 1) and (B, H, T, T)
  bool packed;
};

Graph forward_graph(const AttentionShape& shape) {
  AttentionGraph g(shape, shape);
  const Node q = g.values(id::q, g.queries), k_t = g.values(id::k, g.keys.transposed());
  const Node scores = g.causal_mask(g.scores(q, k_t, g.scalar(id::scale)));

  // The softmax, with each row's largest score taken out so that exp cannot overflow.
  const Node largest = g.reduce_rows(CUDNN_REDUCE_TENSOR_MAX, scores);
  const Node odds = g.pointwise(CUDNN_POINTWISE_EXP, {g.pointwise(CUDNN_POINTWISE_SUB, {scores, largest})});
  const Node sum = g.reduce_rows(CUDNN_REDUCE_TENSOR_ADD, odds);
  g.pointwise(g.row_values(id::logsumexp), CUDNN_POINTWISE_ADD, {largest, g.pointwise(CUDNN_POINTWISE_LOG, {sum})});
  const Node p = g.pointwise(g.temporary(g.square, bfloat), CUDNN_POINTWISE_DIV, {odds, sum});

  g.matmul(g.values(id::out, g.outputs), p, g.values(id::v, g.keys));
  return g;
}

Graph backward_graph(const BackwardForm& form) {
  const AttentionShape& part = form.part;
  AttentionGraph g(part, form.whole, form.calls_per_group());
  // A gradient has the layout of its tensor, unless it goes to AttentionScratch::d_kv first.
  const Layout4 d_keys = form.we_sum_keys() ? head_layout(part, part.K, 2 * part.K * part.D) : g.keys;
  const Node q = g.values(id::q, g.queries), d_out = g.values(id::d_out, g.outputs);
  const Node k_t = g.values(id::k, g.keys.transposed()), v_t = g.values(id::v, g.keys.transposed());
  const Node scale = g.scalar(id::scale);

  // delta. The pattern that cuDNN knows has a factor for dropout here, which for us is 1.
  const Node products = g.pointwise(CUDNN_POINTWISE_MUL, {d_out, g.values(id::out, g.outputs)});
  const Node delta = g.pointwise(g.row_values(id::delta), CUDNN_POINTWISE_MUL,
                                 {g.reduce_rows(CUDNN_REDUCE_TENSOR_ADD, products), g.scalar(id::one)});

  // P and dV.
  const Node scores = g.scores(q, k_t, scale);
  const Node shifted = g.pointwise(CUDNN_POINTWISE_SUB, {scores, g.row_values(id::logsumexp)});
  const Node p = g.pointwise(CUDNN_POINTWISE_EXP, {g.causal_mask(shifted)});
  g.key_gradient(g.values(id::d_v, d_keys), g.transpose(p), d_out);

  // dS and dK.
  const Node centred = g.pointwise(CUDNN_POINTWISE_SUB, {g.matmul(d_out, v_t), delta});
  const Node d_s = g.pointwise(CUDNN_POINTWISE_MUL, {g.pointwise(CUDNN_POINTWISE_MUL, {centred, p}), scale});
  g.key_gradient(g.values(id::d_k, d_keys), g.transpose(d_s), q);

  // dQ. A graph that writes it straight from the last product has only deterministic engines. One that sends it through
  // an fp32 buffer also has those that add with atomics, so it is never left to the heuristic.
  const Node d_q = g.values(id::d_q, g.queries), k = g.reshape(g.temporary(g.keys, bfloat), k_t);
  if (form.engine == BackwardEngine::ordered) {
    const Node sums = g.argument(id::d_q_sums, Layout4::dense(g.queries.dims), CUDNN_DATA_FLOAT);
    g.pointwise(d_q, CUDNN_POINTWISE_IDENTITY, {g.matmul(sums, d_s, k)});
  } else {
    g.matmul(d_q, d_s, k);
  }
  return g;
}

// cuDNN's heuristic offers neither of the engines that store no dS, so we ask for them by number, with the settings
// that NVIDIA's cudnn-frontend 1.35 uses for deterministic training.
std::optional<Engine> named_engine(BackwardEngine engine, const CardKind& card) {
  // These are values of cudnnBackendKnobType_t, some of which older headers lack.
  enum { stages = 14, kernel_cfg = 24, tile_cga_m = 27, stream_k = 38, tile_m = 40, tile_n = 41 };
  if (engine == BackwardEngine::storing) return {};
  if (engine == BackwardEngine::ordered) {
    return Engine{6, {{tile_m, 2}, {tile_n, 1}, {kernel_cfg, 2}, {stream_k, 0}, {tile_cga_m, 0}, {stages, 4}}};
  }
  const i64 index = card.capability > 103 ? 17 : 5;
  if (card.cudnn_version < 92300) return Engine{index, {{kernel_cfg, 31}, {stages, 2}}};
  return Engine{index, {{tile_m, 3}, {tile_n, 2}, {kernel_cfg, 2}, {stream_k, 0}, {tile_cga_m, 0}, {stages, 2}}};
}

}  // namespace

AttentionPlans plan_attention(const AttentionShape& shape, const CardKind& card, const Target& target) {
  const std::string name = "cuDNN " + version_text(card.cudnn_version), problem = known_problem(shape, card);
  if (!problem.empty()) return {cat(name, " ", problem)};
  const BackwardForm form = backward_form(shape, card);
  try {
    AttentionPlans plans{"", forward_graph(shape), backward_graph(form)};
    plans.forward.compile(target, 1 << 20);  // library_bytes is never less.
    plans.backward_bytes = plans.backward.compile(target, library_bytes(form), named_engine(form.engine, card));
    return plans;
  } catch (const Error& error) {
    return {cat(name, " could not build its attention kernels (", error.what(),
                "); check that cuDNN and NVRTC are NVIDIA's packages for this CUDA toolkit, and run make again")};
  }
}

}  // namespace gpu
