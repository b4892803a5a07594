// The one line that a job prints before its header. Without it, a GPU run would seem to hang while cuDNN plans.
#pragma once

#include "kernels/cuda/attention_form.h"
#include "src/log/console.h"
#include "src/setup/run.h"

inline void announce_planning(const Run& run) {
  const Settings& settings = run.settings;
  const DeviceConfig& device = settings.device;
  const bool has_cudnn = device.is_gpu() && device.attention != AttentionKind::own && device.card.cudnn_version != 0;
  if (!has_cudnn || !gpu::cudnn_supports(settings.attention_shape(), settings.sharding.weight_type())) return;
  const i64 shapes = run.makes_passes() ? std::ssize(gpu_pass_kinds(settings)) : 0;
  if (shapes > 0)
    Console().line(cat("planning  attention for ", counted(shapes, "shape"), ", at a few seconds a shape"));
}
