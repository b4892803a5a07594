// An NCCL communicator carried by MPI, and the frame of NCCL's entry points.
#pragma once

#include <mpi.h>
#include <nccl.h>

#include <atomic>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "dev/emulator/device.h"
#include "dev/emulator/queue.h"
#include "dev/emulator/refusal.h"

namespace emulator {

struct Message {
  int peer;
  std::vector<char> bytes;
};

// Messages that travel at the same time. Between two ranks they match in order. The incoming ones give their sizes.
struct Exchange {
  std::vector<Message> outgoing;
  std::vector<Message> incoming;
};

struct Communicator {
  // Both block, and return false if the communicator is aborted meanwhile.
  bool exchange(Exchange& messages);
  // Ends the process unless each of these peers describes their common operation in the same words.
  bool agree(const std::map<int, std::string>& descriptions);

  int rank = 0;
  int size = 1;
  int device = current_device();
  MPI_Comm mpi = MPI_COMM_NULL;  // Stays null for a single rank, which needs no MPI.
  Marker last_operation;
  int64_t last_call = -1;                        // Its number among this process's calls, on all communicators.
  int64_t calls_elsewhere = 0;                   // Between the operation that is running and the one before it.
  std::map<int, std::shared_ptr<void>> buffers;  // The device memory taken so far, for each kind of call.
  std::atomic<bool> aborted = false;
};

std::shared_ptr<Communicator> find_communicator(ncclComm_t handle);

// Reports the refusal and keeps its text for ncclGetLastError.
ncclResult_t refuse_nccl_call(const char* name, ncclResult_t status, const std::string& cause);

template <class Body>
ncclResult_t nccl_call(const char* name, const Body& body) {
  try {
    body();
    return ncclSuccess;
  } catch (const Refusal<ncclResult_t>& refusal) {
    return refuse_nccl_call(name, refusal.status, refusal.cause);
  } catch (const Refusal<cudaError_t>& refusal) {
    const bool bad_argument = refusal.status == cudaErrorInvalidValue;
    return refuse_nccl_call(name, bad_argument ? ncclInvalidArgument : ncclUnhandledCudaError, refusal.cause);
  }
}

}  // namespace emulator
