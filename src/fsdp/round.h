// Gradient accumulation. A step has G micro-batches. In each round, the N ranks compute the next N of them, one each.
#pragma once

#include "src/comm/communicator.h"
#include "src/fsdp/layout.h"

struct Round {
  // Round number i of those in which these ranks work through a range of micro-batches.
  Round(i64 its_step, Range micro_batches, i64 i, const Communicator& ranks)
      : step(its_step),
        first(micro_batches.begin + i * ranks.size()),
        count(std::min<i64>(ranks.size(), micro_batches.end - first)),
        is_first(i == 0),
        is_last(first + count == micro_batches.end),
        mine(first + std::min<i64>(ranks.rank(), count - 1)),
        is_idle(ranks.rank() >= count) {}
  Round() = default;

  i64 step = 0;
  i64 first = 0;  // The number of rank 0's micro-batch.
  i64 count = 0;  // How many ranks have a micro-batch.
  bool is_first = false, is_last = false;

  // A rank that is left over in the last round repeats the last micro-batch, so that all make the same collectives.
  // Its loss and its gradient are ignored.
  i64 mine = 0;
  bool is_idle = false;

  i64 turn = 0;  // Only hybrid sharding uses this.
};
