// What a test can set and observe of the emulator from inside the process. Change settings only while the streams
// are idle.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace emulator {

// The seed orders blocks, threads and streams; it starts as EMULATOR_SEED, or 0. Among the streams that can run,
// seed % 3 == 0 always takes the one created first, 1 the one created last, and 2 a random one for a random burst.
void set_seed(uint64_t value);
uint64_t seed();

// Starts as EMULATOR_GPUS, or 1.
void set_device_count(int count);
int device_count();

// The size of each device. Starts as EMULATOR_MEMORY, or 80 GiB.
void set_device_memory(size_t bytes);
size_t device_memory();

// The machine that is described.
struct Machine {
  // EMULATOR_FAULT: "old-driver" (one major release behind the runtime) or "fabric-manager" (not running) fail every
  // runtime call, and "nccl-init" fails ncclCommInitRank in this process before it has met the other ranks.
  // With "cudnn-race", attention's backward pass now and then gets one bit wrong.
  std::string fault;
  std::string gpu_name;  // EMULATOR_GPU_NAME, or "Emulated GPU".
  int capability;        // EMULATOR_CAPABILITY, as in 75 for 7.5, or 90.
  // EMULATOR_NCCL_BYTES, or 0: the device memory that a communicator takes at its first use of each collective. Sends
  // and receives count as one.
  size_t nccl_bytes;
  int64_t cudnn_version = 91900;  // EMULATOR_CUDNN, as in 91900 for 9.19.0.
};
Machine& machine();

// In a dry run cudaMalloc only reserves addresses, beyond the device's size if asked to. Launches, copies, memsets,
// matmuls, cuDNN's plans and NCCL operations are validated and counted but not executed. Pinned memory, events and host
// functions work as usual.
void set_dry_run(bool on);
bool dry_run();

// Calls accepted so far, in a dry run or not. Assign {} to start again.
struct Counts {
  int64_t launches = 0;
  int64_t copies = 0;
  int64_t memsets = 0;
  int64_t matmuls = 0;
  int64_t cudnn_calls = 0;
  int64_t nccl_calls = 0;
};
Counts& counts();

}  // namespace emulator
