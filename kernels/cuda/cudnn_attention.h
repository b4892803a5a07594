// Attention through cuDNN, whose fused kernels use the tensor cores. Ours, in attention.cu, do not.
#pragma once

#include "kernels/cuda/cudnn_plans.h"

namespace gpu {

class CudnnAttention {
 public:
  CudnnAttention(cudaStream_t stream, const CardKind& card);

  static i64 version() { return static_cast<i64>(cudnnGetVersion()); }
  std::string refusal(const AttentionShape& shape) { return plans(shape).refusal; }
  void run(const Context& context, const Attention& op);
  void run(const Context& context, const AttentionBackward& op);

 private:
  const AttentionPlans& plans(const AttentionShape& shape);

  const CardKind card_;
  Owned<cudnnHandle_t, cudnnDestroy> handle_;
  AttentionPlans not_started_;                          // Its refusal says why there is no handle.
  std::map<std::array<i64, 6>, AttentionPlans> plans_;  // Building a plan takes about a second, so all are kept.
};

}  // namespace gpu
