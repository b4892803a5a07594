// Gives each rank a GPU, or its share of the host's cores.
#pragma once

#include "kernels/cuda/device.h"
#include "src/comm/group.h"
#include "src/config/config.h"

// Where this rank runs, and with whom it shares that.
struct Placement {
  Gpu gpu;
  std::string why;  // Why --device auto chose as it did.
  int hosts = 1, gpus = 1;
  int ranks_on_host = 1, ranks_on_gpu = 1;
  int ranks_on_every_host = 1;  // Where the hosts have different numbers of ranks, the largest that divides them all.
  int place_by_host = 0;        // This rank's number, if the ranks were numbered host by host.
  bool any_gpu_shared = false;
  int threads = 1;  // This rank's share of the host's cores.
};

// Settles config.kind and config.card, and opens nothing. A plan may be for a GPU that is not there.
Placement place_ranks(Group& group, DeviceConfig& config, bool only_planning = false);
