// Chooses each rank's device, and the way in which the ranks' devices reach each other. This is the only place that
// knows which backends were built. Whenever it takes a slower way than it might, it says why.
#pragma once

#include "kernels/cuda/device.h"
#include "src/base/words.h"
#include "src/comm/communicator.h"
#include "src/train/advice.h"

// Where this rank runs, and with whom it shares that.
struct Placement {
  Gpu gpu;
  std::string why;  // Why --device auto chose as it did.
  int hosts = 1, gpus = 1;
  int ranks_on_host = 1, ranks_on_gpu = 1;
  bool any_gpu_shared = false;
  int threads = 1;  // This rank's share of the host's cores.
};

// Settles config.kind and config.card, and opens nothing. A plan may be for a GPU that is not there.
Placement place_ranks(Group& group, DeviceConfig& config, bool only_planning = false);

class Backend {
 public:
  // Opens the device and connects the ranks.
  Backend(Group& group, const TrainingConfig& config, Placement placement);

  Device& device() { return *device_; }
  Communicator& comm() { return *comm_; }

  // Throws on every rank, with advice, if the run does not fit in some rank's memory.
  void require_room(const TrainingConfig& config);
  // Finds out which kernels will run, and checks that all ranks have the same ones.
  // It tries cuDNN's attention in memory of its own, so call it before the trainer takes the rest.
  void settle_kernels(const TrainingConfig& config);

  std::string description, libraries;  // For the run's header, once the kernels are settled.
  std::string hardware;                // The card or the processor, and all else that picks the kernels.
  std::string why_not_cudnn;           // On a GPU, this is empty if attention runs on cuDNN.
  Notices notices;

 private:
  void connect(Group& group, const TrainingConfig& config);

  const Placement placement_;
  std::unique_ptr<Device> device_;
  CudaDevice* cuda_ = nullptr;
  std::unique_ptr<Communicator> comm_;
  std::string carrier_;
};
