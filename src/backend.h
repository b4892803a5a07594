// Picks a device and a transport. This is the only place that knows which backends were built.
#pragma once

#include "kernels/cuda/device.h"
#include "src/comm/communicator.h"
#include "src/plan.h"
#include "src/timeline.h"

struct Placement {
  Gpu gpu;
  std::string why;  // Empty if the user chose the device.
  int hosts = 1, gpus = 1;
  int ranks_on_host = 1;
  int ranks_on_gpu = 1;
  bool any_gpu_shared = false;
  int threads = 1;  // This rank's share of the host's cores.
};

// Settles settings.device, and opens nothing.
Placement place_ranks(Group& group, Settings& settings);

class Backend {
 public:
  Backend(Group& group, const Settings& settings, const Placement& placement);

  Timeline& device() { return *timeline_; }
  Communicator& comm() { return *comm_; }
  const Budget& budget() const { return budget_; }
  const std::vector<std::string>& notices() const { return notices_; }
  // In words, for the header. Call it once the device has its workspace.
  std::string describe(const Settings& settings);

 private:
  std::unique_ptr<Transport> connect(Group& group, const Settings& settings);

  const Placement placement_;
  std::unique_ptr<Device> device_;
  CudaDevice* cuda_ = nullptr;
  std::unique_ptr<Timeline> timeline_;
  std::unique_ptr<Communicator> comm_;
  std::string transport_name_;
  Budget budget_;
  std::vector<std::string> notices_;
};
