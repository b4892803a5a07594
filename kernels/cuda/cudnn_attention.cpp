// Runs the attention graphs. Building a plan takes about a second, so each shape's is kept.
#include "kernels/cuda/cudnn_attention.h"

#include <map>

#include "kernels/cuda/cudnn_attention_graphs.h"
#include "kernels/cuda/cudnn_plan.h"

namespace gpu {
namespace {

using Handle = Owned<cudnnHandle_t, cudnnDestroy>;

class FusedAttention final : public CudnnAttention, PlanTarget {
 public:
  explicit FusedAttention(Handle handle) : handle_(std::move(handle)) {}

  bool try_run(const Context& context, const Attention& op) override {
    const CudnnPlan* plan = plan_for(context, op.shape, op.qkv.type, false);
    if (plan) execute(context, *plan, op.shape, bind_tensors(op));
    return plan;
  }

  bool try_run(const Context& context, const AttentionBackward& op) override {
    const CudnnPlan* plan = plan_for(context, op.shape, op.qkv.type, true);
    if (!plan) return false;
    float one = 1;
    Bindings bindings = bind_tensors(op, context.workspace.as<float>());
    bindings.emplace_back(Argument::one, &one);
    execute(context, *plan, op.shape, std::move(bindings));
    return true;
  }

  bool takes(const Context& context, const AttentionShape& shape, Type type) override {
    return plan_for(context, shape, type, false) && plan_for(context, shape, type, true);
  }

 private:
  void apply_to_graph(Descriptor& graph) const override {
    graph.set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle_.get());
  }
  void apply_to_plan(Descriptor& plan) const override {
    plan.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle_.get());
  }

  const CudnnPlan* plan_for(const Context& context, const AttentionShape& shape, Type type, bool backward) {
    if (!cudnn_supports(shape, type)) return nullptr;
    const auto [entry, is_new] = plans_.try_emplace({shape.B, shape.T, shape.H, shape.D, backward});
    if (is_new) {
      entry->second = make_cudnn_plan(backward ? backward_graph(shape) : forward_graph(shape), *this,
                                      context.workspace.bytes() - delta_bytes(shape));
    }
    return entry->second ? &*entry->second : nullptr;
  }

  void execute(const Context& context, const CudnnPlan& plan, const AttentionShape& shape, Bindings bindings) {
    float scale = 1 / std::sqrt(static_cast<float>(shape.D)), minus_infinity = -INFINITY;
    bindings.insert(bindings.end(), {{Argument::scale, &scale}, {Argument::minus_infinity, &minus_infinity}});
    std::vector<i64> ids;
    std::vector<void*> pointers;
    for (const auto& [id, pointer] : bindings) {
      ids.push_back(static_cast<i64>(id));
      pointers.push_back(pointer);
    }
    const auto count = static_cast<i64>(ids.size());
    Descriptor arguments(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    arguments.set_all(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, count, ids.data())
        .set_all(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, count, pointers.data())
        .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR,
             context.workspace.slice(delta_bytes(shape), 0).data)
        .finalize();
    CHECK(cudnnBackendExecute(handle_.get(), plan.plan.get(), arguments.get()));
  }

  Handle handle_;
  std::map<std::array<i64, 5>, std::optional<CudnnPlan>> plans_;
};

}  // namespace

std::unique_ptr<CudnnAttention> make_cudnn_attention(cudaStream_t stream) {
  cudnnHandle_t raw = nullptr;
  if (cudnnCreate(&raw) != CUDNN_STATUS_SUCCESS) return nullptr;
  Handle handle(raw);
  CHECK(cudnnSetStream(raw, stream));
  return std::make_unique<FusedAttention>(std::move(handle));
}

}  // namespace gpu
