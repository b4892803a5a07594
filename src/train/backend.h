// Opens each rank's device, and chooses the way in which the ranks' devices reach each other. This is the only place
// that knows which backends were built. Whenever it takes a slower way than it might, it says why.
#pragma once

#include "src/base/words.h"
#include "src/comm/communicator.h"
#include "src/train/placement.h"

class Backend {
 public:
  // Opens the device and connects the ranks.
  Backend(Group& group, const TrainingConfig& config, Placement placement);

  Device& device() { return *device_; }
  Communicator& comm() { return *comm_; }
  i64 free_gpu_bytes() const { return cuda_->free_bytes(); }

  // Finds out which kernels will run, and checks that all ranks have the same ones.
  // It tries cuDNN's attention in memory of its own, so call it before the trainer takes the rest.
  // A job that makes no pass, such as one that only exports, has no attention to try.
  void settle_kernels(const TrainingConfig& config, bool makes_passes = true);

  std::string description, libraries;  // For the run's header, once the kernels are settled.
  std::string hardware;                // The card or the processor, and all else that picks the kernels.
  std::string why_not_cudnn;           // On a GPU, this is empty if attention runs on cuDNN.
  Messages messages;

 private:
  void connect(Group& group, const TrainingConfig& config);
  // These return what the ranks must agree on.
  Group::Facts settle_on_cpu(Type type);
  Group::Facts settle_on_gpu(const TrainingConfig& config, bool makes_passes);
  std::string why_this_device() const { return placement_.why.empty() ? "" : cat(" (", placement_.why, ")"); }

  const Placement placement_;
  std::unique_ptr<Device> device_;
  CudaDevice* cuda_ = nullptr;
  std::unique_ptr<Communicator> comm_;
  std::string carrier_;
};
