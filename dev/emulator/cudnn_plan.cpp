// Finalizes descriptors, and models cuDNN's engines: which exist on which card, how much workspace each asks for, and
// which give equal bits. The sizes are those that cuDNN 9.19 and 9.29 ask for on described cards, and the rest follows
// NVIDIA's cudnn-frontend.
#include "dev/emulator/cudnn_plan.h"

#include <algorithm>

#include "dev/emulator/control.h"

namespace emulator::cudnn {
namespace {

constexpr int64_t suggested = -1;  // In place of an engine's number: whichever the heuristic picks.

struct EngineChoice {
  Graph graph;
  int64_t index = suggested;
  int64_t stages = 0;  // The one knob that changes what is modelled here.
};

int64_t round_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }

// The fused engines read 16 bytes at a time along a head. Before 9.26 they ignore the strides of the softmax's sums.
void require_fusable(const Graph& graph) {
  for (const auto& [id, tensor] : graph.arguments) {
    if (tensor.type == CUDNN_DATA_BFLOAT16) {
      const auto odd = std::ranges::count_if(tensor.strides, [](int64_t stride) { return stride % 8 != 0; });
      require(odd == 1 && std::ranges::min(tensor.strides) == 1 && tensor.alignment >= 16, not_supported,
              "the rows of tensor ", id, " do not begin at multiples of 16 bytes");
    } else if (machine().cudnn_version < 92600) {
      require(tensor.extent() == tensor.size() * tensor.element_bytes(), not_supported, "tensor ", id, " has gaps");
    }
  }
}

Plan make_plan(const EngineChoice& choice) {
  const Graph& graph = choice.graph;
  require_fusable(graph);
  int products = 0;
  int64_t scores = 0, ungrouped = 0;
  bool sums_in_memory = false, adds_mask = false;
  for (const Operation& op : graph.operations) {
    const Dims& dims = op.output.dims;
    if (op.kind == Operation::matmul) ++products;
    if (op.kind == Operation::pointwise && op.mode == CUDNN_POINTWISE_EXP)
      scores = dims[0] * dims[1] * round_up(dims[2], 64) * round_up(dims[3], 128);
    if (op.kind == Operation::pointwise && op.mode == CUDNN_POINTWISE_ADD && !op.inputs[1].is_virtual) adds_mask = true;
    if (op.kind == Operation::reduction && op.inputs[0].dims[1] != dims[1]) ungrouped += op.inputs[0].size();
    if (op.kind == Operation::matmul && op.output.type == CUDNN_DATA_FLOAT && !op.output.is_virtual)
      sums_in_memory = true;
  }
  const bool is_backward = products > 2, has_fault = is_backward && machine().fault == "cudnn-race";
  const int major = machine().capability / 10;

  if (choice.index == suggested) {
    if (!is_backward) return {graph, 256, false};
    if (sums_in_memory) return {graph, 2 * ungrouped, true};  // It adds to them with atomics.
    return {graph, 2 * scores + 2 * ungrouped + 256, has_fault};
  }
  if (major == 9 && choice.index == 6 && sums_in_memory) {
    require(choice.stages != 4 || machine().cudnn_version >= 92500, not_supported, "ordered sums came with 9.25");
    return {graph, 2 * ungrouped + 256, has_fault || choice.stages != 4};
  }
  require(major == 10 && choice.index == (machine().capability > 103 ? 17 : 5) && is_backward && !sums_in_memory,
          not_supported, "engine ", choice.index, " cannot run this graph on this GPU");
  require(!adds_mask || machine().cudnn_version >= 92801, not_supported, "this engine takes no mask yet");
  return {graph, 4 * ungrouped, has_fault};
}

const Graph& graph_in(const Descriptor& descriptor, cudnnBackendAttributeName_t name) {
  return std::any_cast<const Graph&>(descriptor.part(name, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR).meaning);
}

EngineChoice read_engine_config(const Descriptor& config) {
  const Descriptor& engine = config.part(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR);
  auto choice = std::any_cast<EngineChoice>(engine.meaning);
  if (!config.has(CUDNN_ATTR_ENGINECFG_KNOB_CHOICES)) return choice;
  for (const auto& knob :
       config.attribute(CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, CUDNN_TYPE_BACKEND_DESCRIPTOR).descriptors) {
    const int64_t value = knob->one<int64_t>(CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, CUDNN_TYPE_INT64);
    if (knob->one<int>(CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, CUDNN_TYPE_KNOB_TYPE) == CUDNN_KNOB_TYPE_STAGES)
      choice.stages = value;
  }
  return choice;
}

void require_handle(const Descriptor& descriptor, cudnnBackendAttributeName_t name) {
  objects().handles.find(descriptor.one<cudnnHandle_t>(name, CUDNN_TYPE_HANDLE));
}

std::any meaning_of(const Descriptor& descriptor) {
  switch (descriptor.type) {
    case CUDNN_BACKEND_POINTWISE_DESCRIPTOR:
    case CUDNN_BACKEND_MATMUL_DESCRIPTOR:
    case CUDNN_BACKEND_REDUCTION_DESCRIPTOR:
    case CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR:
    case CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR: return {};  // These are checked where they are used.
    case CUDNN_BACKEND_TENSOR_DESCRIPTOR: return read_tensor(descriptor);
    case CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR:
      require_handle(descriptor, CUDNN_ATTR_OPERATIONGRAPH_HANDLE);
      return read_graph(descriptor);
    case CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR:
      descriptor.attribute(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE);
      return EngineChoice{graph_in(descriptor, CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH)};
    case CUDNN_BACKEND_ENGINE_DESCRIPTOR:
      return EngineChoice{graph_in(descriptor, CUDNN_ATTR_ENGINE_OPERATION_GRAPH),
                          descriptor.one<int64_t>(CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64)};
    case CUDNN_BACKEND_ENGINECFG_DESCRIPTOR: return read_engine_config(descriptor);
    case CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR:
      require_handle(descriptor, CUDNN_ATTR_EXECUTION_PLAN_HANDLE);
      return make_plan(std::any_cast<const EngineChoice&>(
          descriptor.part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR).meaning));
    default: return read_operation(descriptor);
  }
}

}  // namespace
}  // namespace emulator::cudnn

using namespace emulator;
using namespace emulator::cudnn;

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t handle) {
  return call(__func__, [&] {
    const DescriptorPointer descriptor = objects().descriptors.find(handle);
    descriptor->meaning = meaning_of(*descriptor);
    descriptor->finalized = true;
  });
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t handle, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t requested, int64_t* count,
                                       void* values) {
  return call(__func__, [&] {
    const DescriptorPointer descriptor = objects().descriptors.find(handle);
    require(descriptor->finalized && requested > 0 && values != nullptr, bad_param, "nothing can be read");
    if (descriptor->type == CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR && name == CUDNN_ATTR_ENGINEHEUR_RESULTS &&
        type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
      // The heuristic fills descriptors that the caller has created.
      const auto config = objects().descriptors.find(*static_cast<cudnnBackendDescriptor_t*>(values));
      require(config->type == CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, bad_param, "results are engine configurations");
      config->meaning = descriptor->meaning;
      config->finalized = true;
    } else {
      require(descriptor->type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR &&
                  name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE && type == CUDNN_TYPE_INT64,
              not_supported, "reading attribute ", name, " is not modelled");
      *static_cast<int64_t*>(values) = std::any_cast<const Plan&>(descriptor->meaning).workspace_bytes;
    }
    *count = 1;
  });
}
