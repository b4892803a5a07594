// An execution plan: a graph, and what its engine does besides computing it.
#pragma once

#include "dev/emulator/cudnn_graph.h"

namespace emulator::cudnn {

struct Plan {
  Graph graph;
  int64_t workspace_bytes;
  bool races;  // Its result varies in the last bit from call to call.
};

}  // namespace emulator::cudnn
