// cuDNN says that its attention gives the same bits every time, but NVIDIA's own TransformerEngine does not rely on
// that on A100 and RTX cards. So before step 1 we try it, at the run's own shape, since small ones hide races.
#pragma once

#include <string>

#include "kernels/device.h"
#include "src/config/config.h"

// Runs attention's backward pass several times on fixed inputs of that kind, and returns a checksum of the result.
// Throws if that varies. It borrows less memory than the run will take, and leaves the device without a workspace.
std::string repeat_attention(Device& device, const TrainingConfig& config, PassKind pass);
