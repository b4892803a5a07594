// A cuDNN operation graph as plain data, and what it computes. Each kind of node has the meaning that NVIDIA's
// documentation of the backend API gives it. Nothing here knows that the graphs spell attention.
#pragma once

#include <array>

#include "dev/emulator/cudnn_descriptor.h"

namespace emulator::cudnn {

using Dims = std::array<int64_t, 4>;

struct GraphTensor {
  int64_t id;
  cudnnDataType_t type;
  Dims dims, strides;
  int64_t alignment;
  bool is_virtual, by_value;

  bool operator==(const GraphTensor&) const = default;
  int64_t size() const { return dims[0] * dims[1] * dims[2] * dims[3]; }
  size_t element_bytes() const { return type == CUDNN_DATA_BFLOAT16 ? 2 : type == CUDNN_DATA_BOOLEAN ? 1 : 4; }
  // From the first element to the end of the last.
  size_t extent() const {
    int64_t last = 0;
    for (int axis = 0; axis < 4; ++axis) last += (dims[axis] - 1) * strides[axis];
    return (last + 1) * element_bytes();
  }
};

struct Operation {
  enum Kind { pointwise, matmul, reduction, reshape } kind;
  std::vector<GraphTensor> inputs;
  GraphTensor output;
  int mode = 0;      // A cudnnPointwiseMode_t or a cudnnReduceTensorOp_t.
  int64_t axis = 0;  // The one that CUDNN_POINTWISE_GEN_INDEX counts along.
};

struct Graph {
  std::vector<Operation> operations;         // Each comes after those whose outputs it reads.
  std::map<int64_t, GraphTensor> arguments;  // The tensors that are not virtual, by their ids.

  const Operation* writer_of(int64_t id) const;
};

// These refuse a descriptor that is incomplete, or whose shapes do not go together.
GraphTensor read_tensor(const Descriptor& descriptor);
Operation read_operation(const Descriptor& descriptor);
Graph read_graph(const Descriptor& descriptor);

// Where the arguments are, by their ids. Those that are passed by value have been read already.
struct Arguments {
  std::map<int64_t, void*> pointers;
  std::map<int64_t, float> scalars;
};

void interpret(const Graph& graph, const Arguments& arguments);

// Calls visit(index) for each index within `dims`, with the last axis running fastest.
template <class Visit>
void for_each_index(const Dims& dims, const Visit& visit) {
  for (int64_t a = 0; a < dims[0]; ++a) {
    for (int64_t b = 0; b < dims[1]; ++b) {
      for (int64_t c = 0; c < dims[2]; ++c) {
        for (int64_t d = 0; d < dims[3]; ++d) visit(Dims{a, b, c, d});
      }
    }
  }
}

inline int64_t offset_of(const Dims& index, const Dims& strides) {
  return index[0] * strides[0] + index[1] * strides[1] + index[2] * strides[2] + index[3] * strides[3];
}

// A reshape only views its input's memory through the output's dims and strides. This gives the input's axis for each
// of the output's, and refuses a view that is no permutation.
std::array<int, 4> viewed_axes(const Operation& reshape);

}  // namespace emulator::cudnn
