#include "kernels/cuda/cudnn_attention_graphs.h"

namespace gpu {
namespace {

constexpr cudnnDataType_t bfloat = CUDNN_DATA_BFLOAT16;

struct AttentionGraph : Graph {
  explicit AttentionGraph(const AttentionShape& s)
      : packed(head_layout(s, 3)),
        plain(head_layout(s, 1)),
        per_row(Layout4::dense({s.B, s.H, s.T, 1})),
        square(Layout4::dense({s.B, s.H, s.T, s.T})) {}

  Node values(Argument id, const Layout4& layout) { return argument(static_cast<i64>(id), layout, bfloat); }
  Node row_values(Argument id) { return argument(static_cast<i64>(id), per_row, CUDNN_DATA_FLOAT); }
  Node constant(Argument id) { return scalar(static_cast<i64>(id)); }

  Node causal_mask(const Node& scores) {
    const Node row = pointwise(temporary(square, CUDNN_DATA_INT32), CUDNN_POINTWISE_GEN_INDEX, {scores}, 2);
    const Node col = pointwise(temporary(square, CUDNN_DATA_INT32), CUDNN_POINTWISE_GEN_INDEX, {scores}, 3);
    const Node keep = pointwise(temporary(square, CUDNN_DATA_BOOLEAN), CUDNN_POINTWISE_CMP_GE, {row, col});
    return pointwise(CUDNN_POINTWISE_BINARY_SELECT, {scores, constant(Argument::minus_infinity), keep});
  }

  Node transpose(const Node& matrix) { return reshape(temporary(square.transposed(), bfloat), matrix); }

  Layout4 packed, plain, per_row, square;
};

void* part_of(const Tensor& qkv, i64 index) { return qkv.slice(index * qkv.cols / 3, 0).data; }

}  // namespace

Graph forward_graph(const AttentionShape& shape) {
  AttentionGraph g(shape);
  const Node dots = g.matmul(g.values(Argument::q, g.packed), g.values(Argument::k, g.packed.transposed()));
  const Node scores = g.causal_mask(g.pointwise(CUDNN_POINTWISE_MUL, {dots, g.constant(Argument::scale)}));
  const Node largest = g.reduce_rows(CUDNN_REDUCE_TENSOR_MAX, scores);
  const Node odds = g.pointwise(CUDNN_POINTWISE_EXP, {g.pointwise(CUDNN_POINTWISE_SUB, {scores, largest})});
  const Node sum = g.reduce_rows(CUDNN_REDUCE_TENSOR_ADD, odds);
  g.pointwise(g.row_values(Argument::log_sums), CUDNN_POINTWISE_ADD,
              {largest, g.pointwise(CUDNN_POINTWISE_LOG, {sum})});
  const Node p = g.pointwise(g.temporary(g.square, bfloat), CUDNN_POINTWISE_DIV, {odds, sum});
  g.matmul(g.values(Argument::out, g.plain), p, g.values(Argument::v, g.packed));
  return g;
}

// Writing dQ straight from the last product selects the deterministic engine. (Sending it through an fp32
// buffer selects the one that adds with atomics.)
Graph backward_graph(const AttentionShape& shape) {
  AttentionGraph g(shape);
  const Node q = g.values(Argument::q, g.packed), d_out = g.values(Argument::d_out, g.plain);
  const Node k_t = g.values(Argument::k, g.packed.transposed()), v_t = g.values(Argument::v, g.packed.transposed());
  const Node scale = g.constant(Argument::scale);

  const Node products = g.pointwise(CUDNN_POINTWISE_MUL, {d_out, g.values(Argument::out, g.plain)});
  const Node delta = g.pointwise(g.row_values(Argument::delta), CUDNN_POINTWISE_MUL,
                                 {g.reduce_rows(CUDNN_REDUCE_TENSOR_ADD, products), g.constant(Argument::one)});

  const Node scores = g.pointwise(CUDNN_POINTWISE_MUL, {g.matmul(q, k_t), scale});
  const Node shifted = g.pointwise(CUDNN_POINTWISE_SUB, {scores, g.row_values(Argument::log_sums)});
  const Node p = g.pointwise(CUDNN_POINTWISE_EXP, {g.causal_mask(shifted)});
  g.matmul(g.values(Argument::d_v, g.packed), g.transpose(p), d_out);

  const Node centred = g.pointwise(CUDNN_POINTWISE_SUB, {g.matmul(d_out, v_t), delta});
  const Node d_s = g.pointwise(CUDNN_POINTWISE_MUL, {g.pointwise(CUDNN_POINTWISE_MUL, {centred, p}), scale});
  g.matmul(g.values(Argument::d_k, g.packed), g.transpose(d_s), q);
  g.matmul(g.values(Argument::d_q, g.packed), d_s, g.reshape(g.temporary(g.packed, bfloat), k_t));
  return g;
}

Bindings bind_tensors(const Attention& op) {
  return {{Argument::q, part_of(op.qkv, 0)},
          {Argument::k, part_of(op.qkv, 1)},
          {Argument::v, part_of(op.qkv, 2)},
          {Argument::out, op.out.data},
          {Argument::log_sums, op.log_sums.data}};
}

Bindings bind_tensors(const AttentionBackward& op, float* delta) {
  Bindings bindings = bind_tensors(Attention{op.out, op.log_sums, op.qkv, op.shape});
  bindings.insert(bindings.end(), {{Argument::d_q, part_of(op.d_qkv, 0)},
                                   {Argument::d_k, part_of(op.d_qkv, 1)},
                                   {Argument::d_v, part_of(op.d_qkv, 2)},
                                   {Argument::d_out, op.d_out.data},
                                   {Argument::delta, delta}});
  return bindings;
}

}  // namespace gpu
