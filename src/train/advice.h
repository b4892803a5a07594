// Whether a run fits in a rank's memory, and what to change if it does not.
#pragma once

#include "src/train/plan.h"

// The memory that one rank may use.
struct Budget {
  i64 bytes;
  std::string source;       // Where the figure comes from.
  std::string remedy = {};  // How to make it larger, if it is smaller than it need be.
};

// CUDA's libraries load their kernels only when those are first used, so this much of a GPU is left to them.
constexpr i64 gpu_reserve = i64{768} << 20;

// What CUDA and its libraries take on a GPU besides our own allocation, for a plan that has no GPU to ask. NCCL has
// been reported to take 3.3 GB on each of eight H100s, at its first all-to-all.
constexpr i64 library_allowance(i64 ranks) { return gpu_reserve + 500'000'000 + (ranks > 1 ? 3'300'000'000 : 0); }

// Returns the largest micro-batch that fits, or 0. If the batch is fixed, the micro-batch must divide it. Otherwise a
// step keeps its number of micro-batches.
i64 largest_micro_batch(const TrainingConfig& config, i64 ranks, i64 budget, bool batch_is_fixed);

// Returns nothing if the run fits. Otherwise it says what is too large, and names a change that has been checked to
// fit. It asks for more ranks only if no flags make the run fit on these.
std::string diagnose(const TrainingConfig& config, i64 ranks, const Budget& budget);
