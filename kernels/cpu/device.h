// The CPU backend.
#pragma once

#include "kernels/device.h"

std::unique_ptr<Device> make_cpu_device(int threads);

// "oneDNN" or "plain loops".
const char* cpu_matmul_library();
