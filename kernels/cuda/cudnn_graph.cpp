#include "kernels/cuda/cudnn_graph.h"

namespace gpu {

Descriptor::Descriptor(cudnnBackendDescriptorType_t type) {
  cudnnBackendDescriptor_t raw = nullptr;
  CHECK(cudnnBackendCreateDescriptor(type, &raw));
  raw_.reset(static_cast<void*>(raw),
             [](void* made) { cudnnBackendDestroyDescriptor(static_cast<cudnnBackendDescriptor_t>(made)); });
}

Descriptor& Descriptor::set_all(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, i64 count,
                                const void* values) {
  CHECK(cudnnBackendSetAttribute(get(), name, type, count, values));
  return *this;
}

Descriptor& Descriptor::finalize() {
  CHECK(cudnnBackendFinalize(get()));
  return *this;
}

Node Graph::tensor(i64 id, const Layout4& layout, cudnnDataType_t type, bool is_virtual, bool by_value) {
  parts_.push_back(Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
                       .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, id)
                       .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, type)
                       .set_all(CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, 4, layout.dims.data())
                       .set_all(CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, 4, layout.strides.data())
                       .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, i64{16})
                       .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, is_virtual)
                       .set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, by_value)
                       .finalize());
  return {parts_.back(), layout.dims};
}

Node Graph::argument(i64 id, const Layout4& layout, cudnnDataType_t type) {
  return tensor(id, layout, type, false, false);
}
Node Graph::scalar(i64 id) { return tensor(id, Layout4::dense({1, 1, 1, 1}), CUDNN_DATA_FLOAT, false, true); }
Node Graph::temporary(const Layout4& layout, cudnnDataType_t type) {
  return tensor(next_temporary_++, layout, type, true, false);
}

Node Graph::pointwise(const Node& out, cudnnPointwiseMode_t mode, const std::vector<Node>& inputs, i64 axis) {
  Descriptor kind(CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
  kind.set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, mode)
      .set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE,
           mode == CUDNN_POINTWISE_CMP_GE ? CUDNN_DATA_BOOLEAN : CUDNN_DATA_FLOAT);
  if (axis >= 0) kind.set(CUDNN_ATTR_POINTWISE_AXIS, CUDNN_TYPE_INT64, axis);
  parts_.push_back(kind.finalize());

  constexpr cudnnBackendAttributeName_t slots[] = {
      CUDNN_ATTR_OPERATION_POINTWISE_XDESC, CUDNN_ATTR_OPERATION_POINTWISE_BDESC, CUDNN_ATTR_OPERATION_POINTWISE_TDESC};
  Descriptor operation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
  operation.set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, kind)
      .set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, out.descriptor);
  for (size_t i = 0; i < inputs.size(); ++i) operation.set(slots[i], inputs[i].descriptor);
  operations_.push_back(operation.finalize());
  return out;
}

Node Graph::pointwise(cudnnPointwiseMode_t mode, const std::vector<Node>& inputs) {
  return pointwise(temporary(Layout4::dense(inputs[0].dims)), mode, inputs);
}

Node Graph::matmul(const Node& out, const Node& a, const Node& b) {
  parts_.push_back(Descriptor(CUDNN_BACKEND_MATMUL_DESCRIPTOR)
                       .set(CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
                       .finalize());
  operations_.push_back(Descriptor(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR)
                            .set(CUDNN_ATTR_OPERATION_MATMUL_DESC, parts_.back())
                            .set(CUDNN_ATTR_OPERATION_MATMUL_ADESC, a.descriptor)
                            .set(CUDNN_ATTR_OPERATION_MATMUL_BDESC, b.descriptor)
                            .set(CUDNN_ATTR_OPERATION_MATMUL_CDESC, out.descriptor)
                            .finalize());
  return out;
}

Node Graph::matmul(const Node& a, const Node& b) {
  return matmul(temporary(Layout4::dense({a.dims[0], a.dims[1], a.dims[2], b.dims[3]})), a, b);
}

Node Graph::reduce_rows(cudnnReduceTensorOp_t kind, const Node& in) {
  Node out = temporary(Layout4::dense({in.dims[0], in.dims[1], in.dims[2], 1}));
  parts_.push_back(Descriptor(CUDNN_BACKEND_REDUCTION_DESCRIPTOR)
                       .set(CUDNN_ATTR_REDUCTION_OPERATOR, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, kind)
                       .set(CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
                       .finalize());
  operations_.push_back(Descriptor(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR)
                            .set(CUDNN_ATTR_OPERATION_REDUCTION_DESC, parts_.back())
                            .set(CUDNN_ATTR_OPERATION_REDUCTION_XDESC, in.descriptor)
                            .set(CUDNN_ATTR_OPERATION_REDUCTION_YDESC, out.descriptor)
                            .finalize());
  return out;
}

Node Graph::reshape(const Node& out, const Node& in) {
  operations_.push_back(Descriptor(CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR)
                            .set(CUDNN_ATTR_OPERATION_RESHAPE_XDESC, in.descriptor)
                            .set(CUDNN_ATTR_OPERATION_RESHAPE_YDESC, out.descriptor)
                            .finalize());
  return out;
}

Descriptor Graph::operations() const {
  std::vector<cudnnBackendDescriptor_t> raw;
  raw.reserve(operations_.size());
  for (const Descriptor& operation : operations_) raw.push_back(operation.get());
  return Descriptor(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
      .set_all(CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR, static_cast<i64>(raw.size()), raw.data());
}

}  // namespace gpu
