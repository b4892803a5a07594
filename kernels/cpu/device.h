// The CPU backend, as the rest of the program sees it.
#pragma once

#include <string>

#include "kernels/device.h"

// `threads` share each operation of the compute stream. The calling thread is one of them.
std::unique_ptr<Device> make_cpu_device(int threads);

// What this build multiplies matrices with, such as "256-bit vectors".
const char* cpu_matmul_library();

// Builds that give the same name here give the same bits, on any processor. The version must rise with any change that
// moves a hash in dev/tests/bits/table.txt.
constexpr int cpu_arithmetic_version = 1;
std::string cpu_arithmetic();  // Such as "CPU arithmetic 1".
bool cpu_fuses();              // A build without fused multiply-adds has an arithmetic of its own.
