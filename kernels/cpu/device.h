// The CPU backend, as the rest of the program sees it.
#pragma once

#include <string>

#include "kernels/device.h"

// `threads` share each operation of the compute stream. The calling thread is one of them.
std::unique_ptr<Device> make_cpu_device(int threads);

// The part of the processor that multiplies matrices of some type here.
struct CpuUnit {
  std::string name;     // "AMX", "AVX-512 bf16", or what cpu_vectors says.
  std::string refusal;  // If the processor has a faster unit for this type that cannot be used: which, and why not.
};
CpuUnit cpu_unit(Type type);
std::string cpu_vectors();     // Such as "256-bit vectors".
std::string cpu_bf16_offer();  // The unit that makes bf16 faster than fp32 here, or nothing.

// Runs whose arithmetic has the same name give the same bits, on any processor and with any unit. After a change that
// moves a type's hashes in dev/tests/bits/table.txt, its version must rise to a number that neither type has had.
constexpr int cpu_arithmetic_version(Type type) { return type == Type::bf16 ? 2 : 1; }
std::string cpu_arithmetic(Type type);  // Such as "CPU arithmetic 1".
bool cpu_fuses();                       // A build without fused multiply-adds has an arithmetic of its own.
