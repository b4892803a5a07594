// Checks a launch against the limits of compute capability 9.0, and later runs its blocks in a random order.
#include "dev/emulator/launch.h"

#include <numeric>

#include "dev/emulator/block.h"
#include "dev/emulator/control.h"
#include "dev/emulator/memory.h"
#include "dev/emulator/queue.h"
#include "dev/emulator/random.h"
#include "dev/emulator/refusal.h"
#include "dev/emulator/shared_memory.h"

namespace emulator {
namespace {

uint64_t volume(dim3 size) { return uint64_t{size.x} * size.y * size.z; }

void require_within(const char* what, dim3 size, dim3 limit) {
  const auto fits = [](unsigned extent, unsigned most) { return extent >= 1 && extent <= most; };
  require(fits(size.x, limit.x) && fits(size.y, limit.y) && fits(size.z, limit.z), cudaErrorInvalidConfiguration, what,
          " (", size.x, ", ", size.y, ", ", size.z, ") is not between (1, 1, 1) and (", limit.x, ", ", limit.y, ", ",
          limit.z, ")");
}

void require_valid(const cudaLaunchConfig_t& config) {
  require_within("the grid", config.gridDim, {2147483647, 65535, 65535});
  require_within("the block", config.blockDim, {1024, 1024, 64});
  require(volume(config.blockDim) <= max_block_threads, cudaErrorInvalidConfiguration, "a block of ",
          volume(config.blockDim), " threads exceeds ", max_block_threads);
  require(config.dynamicSmemBytes == 0, cudaErrorNotSupported, "dynamic shared memory is not modelled");
  require(config.numAttrs == 0, cudaErrorNotSupported, "launch attributes are not modelled");
}

void require_valid(const ArgumentWord& word) {
  if (word.value == nullptr) return;
  const std::string name = "kernel argument " + std::to_string(word.argument);
  if (word.is_pointer) {
    // No bytes, because the end of an allocation is a fair address for an empty slice.
    require_device_range(name.c_str(), word.value, 0);
    return;
  }
  // A small enum or count, followed by padding that holds the upper half of a stale address, can look like a pointer.
  if (static_cast<uint32_t>(reinterpret_cast<uintptr_t>(word.value)) < 256) return;
  const Space space = space_of(word.value);
  if (space == Space::device) require_device_range(name.c_str(), word.value, 0);
  require(space != Space::pinned, cudaErrorInvalidValue, name, " holds a host pointer where a device pointer is due");
  require(space != Space::freed, cudaErrorInvalidValue, name, " holds a pointer that has been freed");
}

void run_grid(dim3 grid, dim3 threads, const std::function<void()>& thread) {
  if (volume(grid) > 1U << 28) die("a grid of ", volume(grid), " blocks is too large to run; use a dry run");
  uint32_t left = volume(grid);
  std::vector<uint32_t> blocks(left);
  std::iota(blocks.begin(), blocks.end(), 0);
  begin_grid(grid, threads);
  const SharedMemory shared;
  // Threads that never meet cannot pass anything through shared memory, which spares most kernels the refill.
  bool used = true;
  while (left > 0) {
    if (used) shared.poison();
    used = run_block(schedule_random().take(blocks, left), thread);
  }
}

}  // namespace

cudaError_t launch_bound_kernel(const cudaLaunchConfig_t* config, std::function<void()> thread,
                                const std::vector<ArgumentWord>& words) {
  return runtime_call("cudaLaunchKernelEx", [&] {
    require(config != nullptr, cudaErrorInvalidValue, "the configuration is null");
    require_valid(*config);
    const StreamPointer stream = find_stream_on_current_device(config->stream);
    for (const ArgumentWord& word : words) require_valid(word);
    ++counts().launches;
    if (dry_run()) return;
    enqueue_on_device(stream, [grid = config->gridDim, threads = config->blockDim, body = std::move(thread)] {
      run_grid(grid, threads, body);
    });
  });
}

}  // namespace emulator
