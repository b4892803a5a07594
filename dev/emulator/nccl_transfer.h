// What NCCL's operations do once their stream gets to them.
#pragma once

#include <vector>

#include "dev/emulator/nccl_communicator.h"

namespace emulator {

enum class CallKind { send, receive, all_gather, reduce_scatter, all_reduce };

// One call, with the meaning that nccl.h gives each argument.
struct Call {
  CallKind kind;
  const char* input;
  char* output;
  size_t count;
  ncclDataType_t type;
  int peer = 0;

  bool point_to_point() const { return kind == CallKind::send || kind == CallKind::receive; }
  size_t bytes() const;  // Of `count` elements.
  size_t input_bytes(int ranks) const;
  size_t output_bytes(int ranks) const;
};

// 0 for a type that does not exist.
size_t element_bytes(ncclDataType_t type);
bool can_sum(ncclDataType_t type);

// Fills the output with NaN, except where it is also the input.
void poison_output(const Call& call, int ranks);

void run_collective(Communicator& communicator, const Call& call);

// The sends and receives of one group, which progress together.
void run_point_to_point(Communicator& communicator, const std::vector<Call>& calls);

}  // namespace emulator
