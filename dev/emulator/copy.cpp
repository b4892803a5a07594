// cudaMemcpyAsync and cudaMemsetAsync. Device and pinned memory are read and written only when the stream gets there.
// A pageable source is staged before the call returns; a copy into pageable memory, or within the host, blocks.
#include <cstring>
#include <vector>

#include "dev/emulator/control.h"
#include "dev/emulator/memory.h"
#include "dev/emulator/queue.h"
#include "dev/emulator/refusal.h"

namespace emulator {
namespace {

void require_direction(cudaMemcpyKind kind, Space from, Space to) {
  if (kind == cudaMemcpyDefault) return;
  require(kind >= cudaMemcpyHostToHost && kind <= cudaMemcpyDeviceToDevice, cudaErrorInvalidMemcpyDirection, "kind ",
          kind, " does not exist");
  const auto side = [](Space space) { return space == Space::device ? "device" : "host"; };
  const bool from_device = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
  const bool to_device = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
  require(from_device == (from == Space::device) && to_device == (to == Space::device), cudaErrorInvalidValue,
          "the pointers go from ", side(from), " to ", side(to), ", which is not the direction given");
}

}  // namespace
}  // namespace emulator

using namespace emulator;

cudaError_t cudaMemcpyAsync(void* destination, const void* source, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t handle) {
  return runtime_call(__func__, [&] {
    const StreamPointer stream = find_stream_on_current_device(handle);
    if (bytes == 0) return;
    const Space from = require_range("the source", source, bytes);
    const Space to = require_range("the destination", destination, bytes);
    require_direction(kind, from, to);
    require(!Range(source, bytes).overlaps(Range(destination, bytes)), cudaErrorInvalidValue,
            "the source and the destination overlap");
    ++counts().copies;
    if (dry_run()) return;

    if (from == Space::pageable && to == Space::device) {
      const auto* first = static_cast<const char*>(source);
      enqueue_on_device(stream, [destination, staged = std::vector<char>(first, first + bytes)] {
        std::memcpy(destination, staged.data(), staged.size());
      });
      return;
    }
    enqueue_on_device(stream, [=] { std::memcpy(destination, source, bytes); });
    if (to == Space::pageable || (from != Space::device && to != Space::device)) run_until(end_of(stream));
  });
}

cudaError_t cudaMemsetAsync(void* destination, int value, size_t bytes, cudaStream_t handle) {
  return runtime_call(__func__, [&] {
    const StreamPointer stream = find_stream_on_current_device(handle);
    if (bytes == 0) return;
    require_device_range("the destination", destination, bytes);
    ++counts().memsets;
    if (!dry_run()) enqueue_on_device(stream, [=] { std::memset(destination, value, bytes); });
  });
}
