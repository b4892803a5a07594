// How much memory a rank has to train in.
#pragma once

#include "src/train/placement.h"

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
constexpr i64 nccl_allowance = 3'300'000'000;
constexpr i64 library_allowance(i64 ranks) { return gpu_reserve + 500'000'000 + (ranks > 1 ? nccl_allowance : 0); }
// The same with hybrid sharding, whose second communicator may take as much again.
inline i64 library_allowance(const TrainingConfig& config, i64 ranks) {
  const i64 S = config.sharding.shard_size(ranks);
  return library_allowance(ranks) + (1 < S && S < ranks ? nccl_allowance : 0);
}

// This rank's share of what is free now. `limit` is --memory-limit.
Budget gpu_budget(const Placement& placement, i64 free_bytes, i64 ranks, i64 limit);
Budget host_budget(const Placement& placement, i64 limit);
// The same before the device is open. Of a GPU, only the size is known then.
i64 expected_budget(const Placement& placement, const TrainingConfig& config, i64 ranks);

// The host memory that this rank can spare for the copy that saves are written from, if the plan's total is `planned`.
i64 room_for_copy(const Placement& placement, const DeviceConfig& config, i64 planned);
