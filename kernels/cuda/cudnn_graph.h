// A small builder over cuDNN's backend C API, in which everything is a descriptor with attributes.
#pragma once

#include <cudnn.h>

#include <array>
#include <vector>

#include "kernels/cuda/check.h"
#include "kernels/tensor.h"

inline const char* failure_text(cudnnStatus_t status) { return cudnnGetErrorString(status); }

namespace gpu {

class Descriptor {
 public:
  explicit Descriptor(cudnnBackendDescriptorType_t type);

  cudnnBackendDescriptor_t get() const { return raw_.get(); }
  Descriptor& set_all(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, i64 count,
                      const void* values);
  Descriptor& set(cudnnBackendAttributeName_t name, const Descriptor& value) {
    return set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, value.get());
  }
  template <class Value>
  Descriptor& set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, Value value) {
    return set_all(name, type, 1, &value);
  }
  Descriptor& finalize();
  bool try_finalize() const { return cudnnBackendFinalize(get()) == CUDNN_STATUS_SUCCESS; }

 private:
  std::shared_ptr<void> raw_;
};

using Dims = std::array<i64, 4>;

struct Layout4 {
  Dims dims, strides;

  static Layout4 dense(const Dims& d) { return {d, {d[1] * d[2] * d[3], d[2] * d[3], d[3], 1}}; }
  Layout4 transposed() const {
    return {{dims[0], dims[1], dims[3], dims[2]}, {strides[0], strides[1], strides[3], strides[2]}};
  }
};

struct Node {
  Descriptor descriptor;
  Dims dims;
};

// Operations take their output as an argument: an argument of the graph, or a temporary that cuDNN fuses away.
class Graph {
 public:
  Node argument(i64 id, const Layout4& layout, cudnnDataType_t type);
  Node scalar(i64 id);  // An fp32 argument that is passed by host pointer.
  Node temporary(const Layout4& layout, cudnnDataType_t type = CUDNN_DATA_FLOAT);

  Node pointwise(const Node& out, cudnnPointwiseMode_t mode, const std::vector<Node>& inputs, i64 axis = -1);
  Node pointwise(cudnnPointwiseMode_t mode, const std::vector<Node>& inputs);  // Into a temporary.
  Node matmul(const Node& out, const Node& a, const Node& b);
  Node matmul(const Node& a, const Node& b);
  Node reduce_rows(cudnnReduceTensorOp_t kind, const Node& in);
  Node reshape(const Node& out, const Node& in);

  // The graph as one descriptor, not yet finalized.
  Descriptor operations() const;

 private:
  Node tensor(i64 id, const Layout4& layout, cudnnDataType_t type, bool is_virtual, bool by_value);

  std::vector<Descriptor> operations_;
  std::vector<Descriptor> parts_;  // What the operations refer to.
  i64 next_temporary_ = 1000;
};

}  // namespace gpu
