// NCCL's operations and groups as the host sees them: checks the arguments and puts the work on the stream. A call
// outside a group is a group of one.
#include <utility>
#include <vector>

#include "dev/emulator/control.h"
#include "dev/emulator/memory.h"
#include "dev/emulator/nccl_transfer.h"

namespace emulator {
namespace {

struct Group {
  int depth = 0;
  ncclResult_t first_error = ncclSuccess;
  std::shared_ptr<Communicator> communicator;
  StreamPointer stream;
  std::vector<Call> calls;
};

thread_local Group open_group;

// On any communicator.
int64_t calls_so_far = 0;
Marker latest_operation;

void require_buffers(const Call& call, const Communicator& communicator) {
  const size_t input_bytes = call.input_bytes(communicator.size);
  const size_t output_bytes = call.output_bytes(communicator.size);
  if (input_bytes > 0) require_device_range("the send buffer", call.input, input_bytes);
  if (output_bytes > 0) require_device_range("the receive buffer", call.output, output_bytes);
  const Range input(call.input, input_bytes);
  const Range output(call.output, output_bytes);
  require((input.begin | output.begin) % element_bytes(call.type) == 0, ncclInvalidArgument,
          "a buffer is not aligned to its element");

  const size_t own_part = communicator.rank * call.bytes();
  const bool in_place = input.begin + (call.kind == CallKind::reduce_scatter ? own_part : 0) ==
                        output.begin + (call.kind == CallKind::all_gather ? own_part : 0);
  require(in_place || !input.overlaps(output), ncclInvalidArgument,
          "the buffers overlap, and not in the documented in-place form");
}

// The calls of a group run in no particular order.
void require_independent(const std::vector<Call>& calls, int ranks) {
  for (const Call& writer : calls) {
    const Range written(writer.output, writer.output_bytes(ranks));
    for (const Call& other : calls) {
      require(&writer == &other || (!written.overlaps({other.input, other.input_bytes(ranks)}) &&
                                    !written.overlaps({other.output, other.output_bytes(ranks)})),
              ncclInvalidUsage, "a receive buffer overlaps another buffer of the same group");
    }
  }
}

void require_self_matched(const std::vector<Call>& calls, int rank) {
  std::vector<std::pair<size_t, ncclDataType_t>> sent;
  std::vector<std::pair<size_t, ncclDataType_t>> received;
  for (const Call& call : calls) {
    if (call.peer == rank) (call.kind == CallKind::send ? sent : received).emplace_back(call.count, call.type);
  }
  require(sent == received, ncclInvalidUsage, "sends to self need receives of the same count and type in their group");
}

// NCCL's docs warn that communicators can deadlock each other, unless every rank runs their operations one at a time
// and in one order. This checks the first. It returns how many calls went to other communicators since this one's last,
// which the ranks then compare.
int64_t take_turn(Communicator& communicator, const StreamPointer& stream) {
  const int64_t elsewhere = communicator.last_call < 0 ? 0 : calls_so_far - communicator.last_call - 1;
  const bool follows_itself = communicator.last_call >= 0 && elsewhere == 0;
  require(follows_itself || latest_operation.stream == stream || reached(latest_operation), ncclInvalidUsage,
          "another communicator may still be running on another stream");
  communicator.last_call = calls_so_far++;
  return elsewhere;
}

void enqueue_group(const Group& group) {
  if (group.calls.empty()) return;
  const auto& communicator = group.communicator;
  std::vector<Call> collectives;
  std::vector<Call> transfers;
  for (const Call& call : group.calls) (call.point_to_point() ? transfers : collectives).push_back(call);
  require_independent(group.calls, communicator->size);
  require_self_matched(transfers, communicator->rank);
  // NCCL connects, and allocates its buffers, when an operation is first used.
  for (const Call& call : group.calls) {
    const int kind = static_cast<int>(call.point_to_point() ? CallKind::send : call.kind);
    if (!communicator->buffers.contains(kind)) {
      communicator->buffers.emplace(kind, reserve_device_memory(machine().nccl_bytes));
    }
  }
  counts().nccl_calls += static_cast<int64_t>(group.calls.size());
  if (dry_run()) return;

  const int64_t elsewhere = take_turn(*communicator, group.stream);
  // A communicator runs one operation at a time, whichever streams it is given.
  enqueue_wait(group.stream, communicator->last_operation);
  // An entry of its own, so that another stream can run while the buffers hold neither the old data nor the new.
  enqueue_on_device(group.stream, [calls = group.calls, ranks = communicator->size] {
    for (const Call& call : calls) poison_output(call, ranks);
  });
  enqueue_on_device(group.stream, [communicator, collectives, transfers, elsewhere] {
    communicator->calls_elsewhere = elsewhere;
    for (const Call& call : collectives) run_collective(*communicator, call);
    run_point_to_point(*communicator, transfers);
  });
  latest_operation = communicator->last_operation = end_of(group.stream);
}

void add_to_group(const Call& call, ncclRedOp_t reduction, ncclComm_t handle, cudaStream_t stream_handle) {
  require_usable_runtime();
  const auto communicator = find_communicator(handle);
  const StreamPointer stream = find_stream_on_current_device(stream_handle);
  require(communicator->device == current_device(), ncclInvalidUsage, "the communicator is on another device");
  require(element_bytes(call.type) > 0, ncclInvalidArgument, "type ", call.type, " is not modelled");
  require(call.count < size_t{1} << 48, ncclInvalidArgument, "count ", call.count, " exceeds the address space");
  require(call.peer >= 0 && call.peer < communicator->size, ncclInvalidArgument, "there is no rank ", call.peer,
          " among ", communicator->size);
  if (call.kind == CallKind::reduce_scatter || call.kind == CallKind::all_reduce) {
    require(reduction == ncclSum && can_sum(call.type), ncclInvalidArgument,
            "only ncclSum of float32, bfloat16 and 64-bit integers is modelled");
  }
  if (call.count == 0) return;
  require_buffers(call, *communicator);
  require(open_group.calls.empty() || (open_group.communicator == communicator && open_group.stream == stream),
          ncclInvalidUsage, "a group over several communicators or streams is not modelled");
  open_group.communicator = communicator;
  open_group.stream = stream;
  open_group.calls.push_back(call);
}

// As in NCCL, one refused call fails its whole group.
ncclResult_t leave_group(const char* name) {
  if (--open_group.depth > 0) return ncclSuccess;
  const Group group = std::exchange(open_group, {});
  if (group.first_error != ncclSuccess) return group.first_error;
  return nccl_call(name, [&] { enqueue_group(group); });
}

ncclResult_t issue(const char* name, const Call& call, ncclRedOp_t reduction, ncclComm_t handle, cudaStream_t stream) {
  ++open_group.depth;
  const ncclResult_t added = nccl_call(name, [&] { add_to_group(call, reduction, handle, stream); });
  if (open_group.first_error == ncclSuccess) open_group.first_error = added;
  const ncclResult_t ended = leave_group(name);
  return added != ncclSuccess ? added : ended;
}

Call make_call(CallKind kind, const void* input, void* output, size_t count, ncclDataType_t type, int peer = 0) {
  return {kind, static_cast<const char*>(input), static_cast<char*>(output), count, type, peer};
}

}  // namespace
}  // namespace emulator

using namespace emulator;

ncclResult_t ncclGroupStart() {
  ++open_group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (open_group.depth == 0) return refuse_nccl_call(__func__, ncclInvalidUsage, "no group is open");
  return leave_group(__func__);
}

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
  return issue(__func__, make_call(CallKind::send, input, nullptr, count, type, peer), ncclSum, communicator, stream);
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
  return issue(__func__, make_call(CallKind::receive, nullptr, output, count, type, peer), ncclSum, communicator,
               stream);
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t communicator,
                           cudaStream_t stream) {
  return issue(__func__, make_call(CallKind::all_gather, input, output, count, type), ncclSum, communicator, stream);
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t reduction, ncclComm_t communicator, cudaStream_t stream) {
  return issue(__func__, make_call(CallKind::reduce_scatter, input, output, count, type), reduction, communicator,
               stream);
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
                           ncclComm_t communicator, cudaStream_t stream) {
  return issue(__func__, make_call(CallKind::all_reduce, input, output, count, type), reduction, communicator, stream);
}
