// A cuDNN graph made ready to run: the heuristic's first engine that builds and fits.
#pragma once

#include <optional>

#include "kernels/cuda/cudnn_graph.h"

namespace gpu {

// The GPU to plan for: a handle's, or one that is only described, which lets a machine without a GPU
// check our graphs. It is applied to the graph, the heuristic and the plan in turn.
struct PlanTarget {
  virtual ~PlanTarget() = default;
  virtual void apply_to_graph(Descriptor&) const {}
  virtual void apply_to_heuristic(Descriptor&) const {}
  virtual void apply_to_plan(Descriptor&) const {}
};

struct CudnnPlan {
  Graph graph;
  std::vector<Descriptor> sources;  // Kept alive for the plan's sake.
  Descriptor plan;
  i64 workspace_bytes;
};

inline std::optional<CudnnPlan> make_cudnn_plan(Graph graph, const PlanTarget& target, i64 workspace_limit) {
  Descriptor operations = graph.operations();
  target.apply_to_graph(operations);
  if (!operations.try_finalize()) return {};

  Descriptor heuristic(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
  heuristic.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, operations)
      .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, CUDNN_HEUR_MODE_A);
  target.apply_to_heuristic(heuristic);
  if (!heuristic.try_finalize()) return {};

  constexpr i64 most = 8;
  std::vector<Descriptor> engines;
  cudnnBackendDescriptor_t slots[most];
  for (cudnnBackendDescriptor_t& slot : slots) slot = engines.emplace_back(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR).get();
  i64 found = 0;
  if (cudnnBackendGetAttribute(heuristic.get(), CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, most,
                               &found, slots) != CUDNN_STATUS_SUCCESS) {
    return {};
  }

  for (i64 i = 0; i < std::min(found, most); ++i) {
    Descriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    plan.set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, engines[i]);
    target.apply_to_plan(plan);
    if (!plan.try_finalize()) continue;
    i64 bytes = 0, count = 0;
    CHECK(cudnnBackendGetAttribute(plan.get(), CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, &count,
                                   &bytes));
    if (bytes <= workspace_limit) return CudnnPlan{std::move(graph), {operations, heuristic, engines[i]}, plan, bytes};
  }
  return {};
}

}  // namespace gpu
