#include "src/plan/budget.h"

#include "src/base/host.h"
#include "src/base/words.h"

static std::string shared_by(int ranks) { return ranks > 1 ? cat(", shared by ", ranks, " ranks") : ""; }

Budget gpu_budget(const Placement& placement, i64 free_bytes, i64 ranks, i64 limit) {
  const int sharers = placement.ranks_on_gpu;
  Budget budget{
      std::max<i64>(0, free_bytes / sharers - gpu_reserve),
      cat(in_bytes(free_bytes), " free on the GPU", shared_by(sharers), ", less a reserve for CUDA's libraries")};
  // A GPU has what it has, so a limit can only lower that.
  if (limit != unset && limit < budget.bytes) return {limit, "--memory-limit"};
  if (sharers > 1) {
    budget.remedy = cat("First, start one rank a GPU: mpirun -np ", placement.gpus, ". Otherwise: ");
  } else if (placement.gpu.bytes - free_bytes > library_allowance(ranks)) {
    budget.remedy = cat("The GPU has ", in_bytes(placement.gpu.bytes),
                        ", so first stop the other programs that nvidia-smi shows on it. Otherwise: ");
  }
  return budget;
}

Budget host_budget(const Placement& placement, i64 limit) {
  if (limit != unset) return {limit, "--memory-limit"};  // A host can swap, so the user may know better.
  const i64 free_bytes = free_host_bytes();
  return {free_bytes / placement.ranks_on_host,
          cat(in_bytes(free_bytes), " free on the host", shared_by(placement.ranks_on_host))};
}

i64 expected_budget(const Placement& placement, const TrainingConfig& config, i64 ranks) {
  const i64 limit = config.device.memory_limit;
  if (!config.device.is_gpu()) return host_budget(placement, limit).bytes;
  const i64 taken = (library_allowance(config, ranks) - gpu_reserve) * placement.ranks_on_gpu;
  return gpu_budget(placement, placement.gpu.bytes - taken, ranks, limit).bytes;
}

// The copy is a convenience, and must never be what makes a run swap or be killed. So it takes at most half of what the
// run leaves free, after a reserve for all that the plan does not count.
i64 room_for_copy(const Placement& placement, const DeviceConfig& config, i64 planned) {
  constexpr i64 reserve = i64{256} << 20;
  const i64 free_bytes = std::min(free_host_bytes() / placement.ranks_on_host, free_address_bytes());
  if (config.is_gpu()) return (free_bytes - reserve) / 2;  // The plan and --memory-limit are about the GPU's memory.
  const i64 room = (free_bytes - planned - reserve) / 2;
  return config.memory_limit == unset ? room : std::min(room, config.memory_limit - planned);
}
