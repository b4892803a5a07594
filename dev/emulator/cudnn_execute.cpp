// cudnnBackendExecute: checks the addresses that a variant pack binds, and queues the plan on the handle's stream.
#include <algorithm>

#include "dev/emulator/control.h"
#include "dev/emulator/cudnn_plan.h"
#include "dev/emulator/memory.h"
#include "dev/emulator/queue.h"

namespace emulator::cudnn {
namespace {

Arguments read_arguments(const Graph& graph, const Descriptor& pack) {
  const auto ids = pack.all<int64_t>(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64);
  const auto pointers = pack.all<void*>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR);
  require(ids.size() == pointers.size(), bad_param, ids.size(), " ids were given with ", pointers.size(), " pointers");
  Arguments arguments;
  for (size_t i = 0; i < ids.size(); ++i) {
    const std::string name = text("tensor ", ids[i]);
    require(graph.arguments.contains(ids[i]), bad_param, name, " is no argument of the graph");
    const GraphTensor& tensor = graph.arguments.at(ids[i]);
    if (tensor.by_value) {
      require(require_range(name.c_str(), pointers[i], sizeof(float)) != Space::device, bad_param, name,
              " is a device pointer where a host pointer is due");
      arguments.scalars[ids[i]] = *static_cast<const float*>(pointers[i]);
    } else {
      require_device_range(name.c_str(), pointers[i], tensor.extent());
      require(reinterpret_cast<uintptr_t>(pointers[i]) % tensor.alignment == 0, bad_param, name, " is not aligned to ",
              tensor.alignment, " bytes");
      arguments.pointers[ids[i]] = pointers[i];
    }
  }
  for (const auto& [id, tensor] : graph.arguments)
    require(std::ranges::count(ids, id) == 1, bad_param, "tensor ", id, " must be bound once");
  return arguments;
}

void require_workspace(const Plan& plan, const Arguments& arguments, void* workspace) {
  if (plan.workspace_bytes == 0) return;
  require_device_range("the workspace", workspace, plan.workspace_bytes);
  require(reinterpret_cast<uintptr_t>(workspace) % 128 == 0, bad_param, "the workspace is not aligned to 128 bytes");
  for (const auto& [id, pointer] : arguments.pointers) {
    require(!Range(workspace, plan.workspace_bytes).overlaps({pointer, plan.graph.arguments.at(id).extent()}),
            bad_param, "the workspace overlaps tensor ", id);
  }
}

// A fused kernel writes in no particular order, so what it writes must share no byte with any other argument. This is
// exact, because the tensors of one buffer interleave.
void require_no_overlap(const Graph& graph, const Arguments& arguments) {
  std::vector<std::pair<Range, int64_t>> runs;
  for (const auto& [id, pointer] : arguments.pointers) {
    const GraphTensor& tensor = graph.arguments.at(id);
    Dims starts = tensor.dims;
    int64_t run = 1;
    for (int axis = 0; axis < 4 && run == 1; ++axis) {
      if (tensor.strides[axis] == 1) std::swap(run, starts[axis]);
    }
    for_each_index(starts, [&, its_id = id, start = static_cast<char*>(pointer)](const Dims& index) {
      const size_t bytes = tensor.element_bytes();
      runs.emplace_back(Range(start + offset_of(index, tensor.strides) * bytes, run * bytes), its_id);
    });
  }
  std::ranges::sort(runs, {}, [](const auto& run) { return run.first.begin; });
  uintptr_t used_until = 0, written_until = 0;
  for (const auto& [range, id] : runs) {
    const bool written = graph.writer_of(id) != nullptr;
    require(range.begin >= (written ? used_until : written_until), bad_param, "tensor ", id,
            " overlaps another, and one of the two is written");
    used_until = std::max(used_until, range.end);
    if (written) written_until = range.end;
  }
}

// A race shows only now and then, and only in the last bit: here in every third call, in the result's last element.
void lose_a_race(const Graph& graph, const Arguments& arguments) {
  static int calls = 0;
  if (++calls % 3 != 0) return;
  const GraphTensor& result = graph.operations.back().output;
  static_cast<char*>(arguments.pointers.at(result.id))[result.extent() - result.element_bytes()] ^= 1;
}

}  // namespace
}  // namespace emulator::cudnn

using namespace emulator;
using namespace emulator::cudnn;

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t its_plan,
                                  cudnnBackendDescriptor_t its_pack) {
  return call(__func__, [&] {
    require_usable_runtime();
    const auto library = objects().handles.find(handle);
    require(library->device == current_device(), bad_param, "the handle was created on another device");
    const StreamPointer stream = find_stream_on_current_device(library->stream);
    const DescriptorPointer planned = objects().descriptors.find(its_plan), pack = objects().descriptors.find(its_pack);
    require(planned->finalized && planned->type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, bad_param,
            "there is no plan");
    require(pack->finalized && pack->type == CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, bad_param,
            "there is no variant pack");

    const auto& plan = std::any_cast<const Plan&>(planned->meaning);
    const Arguments arguments = read_arguments(plan.graph, *pack);
    void* workspace = pack->one<void*>(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR);
    require_workspace(plan, arguments, workspace);
    ++counts().cudnn_calls;
    if (dry_run()) return;
    require_no_overlap(plan.graph, arguments);
    enqueue_on_device(stream, [plan, arguments, workspace] {
      if (plan.workspace_bytes > 0) std::memset(workspace, poison_byte, plan.workspace_bytes);
      interpret(plan.graph, arguments);
      if (plan.races) lose_a_race(plan.graph, arguments);
    });
  });
}
