// Runs the threads of one block, and the barriers and shuffles at which they meet.
#pragma once

#include <vector_types.h>

#include <cstdint>
#include <functional>

// Plain globals do, because one thread of one kernel runs at a time.
extern uint3 threadIdx;
extern uint3 blockIdx;
extern dim3 blockDim;
extern dim3 gridDim;

namespace emulator {

constexpr int warp_size = 32;
constexpr int max_block_threads = 1024;

// Where a kernel calls a barrier or a shuffle.
struct Site {
  const char* file;
  int line;
};

enum class WarpOperation { sync, shuffle, shuffle_xor, shuffle_down };

void begin_grid(dim3 grid, dim3 block);

// Calls `thread` once for each thread of the block with this flat index. Returns whether any of them met.
bool run_block(uint32_t index, const std::function<void()>& thread);

// Waits for the whole block.
void meet_block(Site site);

// Waits for the lanes in `mask`, and returns the value of the lane that `operand` selects.
uint64_t meet_warp(WarpOperation operation, uint32_t mask, uint64_t value, uint32_t operand, int width, Site site);

}  // namespace emulator
