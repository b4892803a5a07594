// GPUs that are only described, for which the real cuDNN builds plans all the same. driver_stand_in.sh makes the
// libcuda that this needs.
#pragma once

#include "kernels/cuda/cudnn_plans.h"

namespace gpu {

struct Card {
  int capability, multiprocessors, threads, shared_memory;

  CardKind kind() const { return {capability, static_cast<i64>(cudnnGetVersion())}; }

  // cuDNN 9.29 wants the width of the memory bus, which earlier versions ignore.
  std::string json() const {
    return cat(
        R"({"deviceName":"Described GPU","deviceVer":)", 10 * capability, R"(,"multiProcessorCount":)", multiprocessors,
        R"(,"maxThreadsPerSM":)", threads, R"(,"maxSharedMemoryPerBlockOptin":)", shared_memory,
        R"(,"driverVer":13000,"cudaDeviceId":0,"pciDeviceId":0,"isTccDriver":0,"supportCoopLaunch":1,"warpSize":32,)"
        R"("maxCtasPerSM":32,"maxThreadsPerBlock":1024,"maxBlockSize":[1024,1024,64],)"
        R"("maxGridSize":[2147483647,65535,65535],"regsPerBlock":65536,"maxRegistersPerSM":65536,)"
        R"("maxSharedMemoryPerBlock":49152,"reservedSharedMemoryPerBlock":1024,"totalGlobalMem":85028896768,)"
        R"("l2CacheSize":52428800,"smClockRateKHz":1980000,"memClockRateKHz":2619000,"memoryBusWidth":5120})");
  }
};

constexpr Card a100{80, 108, 2048, 166912}, rtx4090{89, 128, 1536, 101376}, h100{90, 132, 2048, 232448},
    b200{100, 148, 2048, 232448}, rtx5090{120, 170, 1536, 101376};

inline Target described(const Card& card) {
  const std::string json = card.json();
  Descriptor properties(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR);
  properties.set_all(CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, std::ssize(json), json.c_str())
      .finalize();
  return [properties](Descriptor& part) {
    switch (part.type()) {
      case CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR: part.set(CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, {properties}); break;
      case CUDNN_BACKEND_ENGINE_DESCRIPTOR: part.set(CUDNN_ATTR_ENGINE_DEVICEPROP, {properties}); break;
      case CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR: part.set(CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP, {properties}); break;
      default: break;
    }
  };
}

}  // namespace gpu
