// Opens each rank's device, and chooses the way in which the ranks' devices reach each other. This is the only place
// that knows which backends were built. Whenever it takes a slower way than it might, it says why.
#pragma once

#include "src/base/words.h"
#include "src/comm/communicator.h"
#include "src/train/advice.h"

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
  i64 spare_host_bytes = 0;            // What `require_room` found that this rank can spare for saves.
  Notices notices;

 private:
  void connect(Group& group, const TrainingConfig& config);

  const Placement placement_;
  std::unique_ptr<Device> device_;
  CudaDevice* cuda_ = nullptr;
  std::unique_ptr<Communicator> comm_;
  std::string carrier_;
};
