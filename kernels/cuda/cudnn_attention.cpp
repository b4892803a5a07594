// Runs the graphs of cudnn_plans.cpp, by binding each of their arguments to an address.
#include "kernels/cuda/cudnn_attention.h"

namespace gpu {
namespace {

// cuDNN reads these from host memory, during the call.
struct Scalars {
  explicit Scalars(const AttentionShape& shape) : scale(1 / std::sqrt(static_cast<float>(shape.D))) {}
  float scale;
  float minus_infinity = -INFINITY;
  float one = 1;
};

// Where one call begins: at a sequence, and at a query head within it.
struct Start {
  AttentionShape shape;
  i64 sequence = 0, head = 0;

  // Head `h` of the sequence, in a tensor that has a row for each token.
  void* in(const Tensor& tensor, i64 h) const {
    return tensor.row_range(sequence * shape.T, 1).slice(h * shape.D, 0).data;
  }

  i64 key_head() const { return head / (shape.H / shape.K); }
  void* queries(const Tensor& tensor) const { return in(tensor, head); }
  void* keys(const Tensor& qkv) const { return in(qkv, shape.H + key_head()); }
  void* values(const Tensor& qkv) const { return in(qkv, shape.H + shape.K + key_head()); }
  void* logsumexp(const Tensor& all) const { return all.slice((sequence * shape.H + head) * shape.T, 0).data; }
};

// The arguments that both passes have.
Bindings bind_forward(const Attention& op, const Start& start, Scalars& scalars) {
  return {{id::q, start.queries(op.qkv)},
          {id::k, start.keys(op.qkv)},
          {id::v, start.values(op.qkv)},
          {id::out, start.queries(op.out)},
          {id::logsumexp, start.logsumexp(op.logsumexp)},
          {id::scale, &scalars.scale},
          {id::minus_infinity, &scalars.minus_infinity}};
}

Bindings bind_backward(const AttentionBackward& op, const Start& start, Scalars& scalars,
                       const AttentionScratch& scratch) {
  Bindings bindings = bind_forward({op.out, op.logsumexp, op.qkv, op.shape}, start, scalars);
  bindings[id::d_out] = start.queries(op.d_out);
  bindings[id::d_q] = start.queries(op.d_qkv);
  bindings[id::d_k] = scratch.d_kv ? scratch.d_kv.data : start.keys(op.d_qkv);
  bindings[id::d_v] = scratch.d_kv ? scratch.d_kv.slice(scratch.d_kv.cols / 2, 0).data : start.values(op.d_qkv);
  bindings[id::delta] = scratch.delta.data;
  bindings[id::one] = &scalars.one;
  if (scratch.logsumexp) bindings[id::logsumexp] = scratch.logsumexp.data;
  if (scratch.mask) bindings[id::mask] = start.in(scratch.mask, 0);
  if (scratch.d_q_sums) bindings[id::d_q_sums] = scratch.d_q_sums.data;
  return bindings;
}

// Lays the scratch out in the workspace, and fills in the mask if there is one.
AttentionScratch prepare_scratch(const Context& context, const BackwardForm& form, const Tensor& positions) {
  const AttentionScratch scratch(form, context.workspace.data);
  if (scratch.bytes > context.workspace.bytes()) throw Error("the GPU workspace was planned too small.");
  if (scratch.mask) run(context, ConversationMask{.mask = scratch.mask, .positions = positions});
  return scratch;
}

// cuDNN wants a part's logsumexp without gaps, and at a multiple of 16 bytes, which at an odd length they are not.
void copy_logsumexp(const Context& context, const Tensor& to, const Tensor& all, const BackwardForm& form,
                    Start start) {
  const i64 rows_at_once = form.we_sum_keys() ? 1 : to.rows;
  for (i64 row = 0; row < to.rows; row += rows_at_once) {
    const Tensor rows = to.row_range(row, rows_at_once);
    CHECK(cudaMemcpyAsync(rows.data, start.logsumexp(all), rows.bytes(), cudaMemcpyDeviceToDevice, context.stream));
    start.head += form.calls_per_group();
  }
}

}  // namespace

CudnnAttention::CudnnAttention(cudaStream_t stream, const CardKind& card) : card_(card) {
  cudnnHandle_t handle = nullptr;
  if (const cudnnStatus_t status = cudnnCreate(&handle)) {
    not_started_.refusal = cat("cuDNN ", version_text(version()), " could not start (", failure_text(status),
                               "); install the cuDNN that was built for this CUDA toolkit and run make again");
    return;
  }
  handle_.reset(handle);
  CHECK(cudnnSetStream(handle, stream));
}

const AttentionPlans& CudnnAttention::plans(const AttentionShape& shape) {
  if (!handle_) return not_started_;
  const Target this_gpu = [&](Descriptor& part) {
    if (part.type() == CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR) {
      part.set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle_.get());
    } else if (part.type() == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
      part.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle_.get());
    }
  };
  const auto [entry, is_new] = plans_.try_emplace({shape.B, shape.T, shape.H, shape.D, shape.K, shape.packed});
  if (is_new) entry->second = plan_attention(shape, card_, this_gpu);
  return entry->second;
}

void CudnnAttention::run(const Context& context, const Attention& op) {
  Scalars scalars(op.shape);
  Bindings bindings = bind_forward(op, {op.shape}, scalars);
  void* library = context.workspace.data;
  if (op.shape.packed) {
    const AttentionScratch scratch = prepare_scratch(context, backward_form(op.shape, card_), op.positions);
    bindings[id::mask] = scratch.mask.data;
    library = scratch.library.data;
  }
  plans(op.shape).forward.execute(handle_.get(), bindings, library);
}

// Most shapes are a single part, and then each of these loops runs once.
void CudnnAttention::run(const Context& context, const AttentionBackward& op) {
  const AttentionShape& shape = op.shape;
  const BackwardForm form = backward_form(shape, card_);
  const AttentionScratch scratch = prepare_scratch(context, form, op.positions);
  Scalars scalars(shape);

  for (i64 sequence = 0; sequence < shape.B; sequence += form.part.B) {
    for (i64 key_head = 0; key_head < shape.K; key_head += form.part.K) {
      for (i64 call = 0; call < form.calls_per_group(); ++call) {
        const Start start{shape, sequence, key_head * (shape.H / shape.K) + call};
        if (form.is_split()) copy_logsumexp(context, scratch.logsumexp, op.logsumexp, form, start);
        plans(shape).backward.execute(handle_.get(), bind_backward(op, start, scalars, scratch), scratch.library.data);
        if (!form.we_sum_keys()) continue;
        gpu::run(context, AddKeyGradients{.d_qkv = op.d_qkv.row_range(sequence * shape.T, shape.T),
                                          .sums = scratch.d_kv_sums,
                                          .d_kv = scratch.d_kv,
                                          .shape = shape,
                                          .head = start.head});
      }
    }
  }
}

}  // namespace gpu
