// Reads tensors, operations and graphs from their descriptors, and checks that the shapes go together.
#include "dev/emulator/cudnn_graph.h"

#include <algorithm>

namespace emulator::cudnn {
namespace {

Dims four(const Descriptor& descriptor, cudnnBackendAttributeName_t name) {
  const std::vector<int64_t> values = descriptor.all<int64_t>(name, CUDNN_TYPE_INT64);
  require(values.size() == 4, not_supported, "only tensors of four dimensions are modelled");
  require(std::ranges::min(values) > 0, bad_param, "a dimension or a stride is not positive");
  return {values[0], values[1], values[2], values[3]};
}

GraphTensor tensor_in(const Descriptor& descriptor, cudnnBackendAttributeName_t name) {
  return read_tensor(descriptor.part(name, CUDNN_BACKEND_TENSOR_DESCRIPTOR));
}

void require_fp32(const Descriptor& descriptor, cudnnBackendAttributeName_t name) {
  require(descriptor.one<cudnnDataType_t>(name, CUDNN_TYPE_DATA_TYPE) == CUDNN_DATA_FLOAT, not_supported,
          "only fp32 arithmetic is modelled");
}

size_t input_count(cudnnPointwiseMode_t mode) {
  switch (mode) {
    case CUDNN_POINTWISE_EXP:
    case CUDNN_POINTWISE_LOG:
    case CUDNN_POINTWISE_IDENTITY:
    case CUDNN_POINTWISE_GEN_INDEX: return 1;
    case CUDNN_POINTWISE_ADD:
    case CUDNN_POINTWISE_SUB:
    case CUDNN_POINTWISE_MUL:
    case CUDNN_POINTWISE_DIV:
    case CUDNN_POINTWISE_CMP_GE: return 2;
    case CUDNN_POINTWISE_BINARY_SELECT: return 3;
    default: throw Refusal<cudnnStatus_t>{not_supported, text("pointwise mode ", mode, " is not modelled")};
  }
}

// An input is repeated along each axis on which its size is 1.
Operation read_pointwise(const Descriptor& descriptor) {
  const Descriptor& kind =
      descriptor.part(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
  const auto mode = kind.one<cudnnPointwiseMode_t>(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE);
  if (mode != CUDNN_POINTWISE_CMP_GE) require_fp32(kind, CUDNN_ATTR_POINTWISE_MATH_PREC);
  Operation op{Operation::pointwise, {}, tensor_in(descriptor, CUDNN_ATTR_OPERATION_POINTWISE_YDESC), mode};
  for (const auto name : {CUDNN_ATTR_OPERATION_POINTWISE_XDESC, CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
                          CUDNN_ATTR_OPERATION_POINTWISE_TDESC}) {
    if (op.inputs.size() < input_count(mode)) {
      op.inputs.push_back(tensor_in(descriptor, name));
    } else {
      require(!descriptor.has(name), bad_param, "pointwise mode ", mode, " was given too many inputs");
    }
  }
  for (const GraphTensor& in : op.inputs) {
    for (int axis = 0; axis < 4; ++axis) {
      require(in.dims[axis] == op.output.dims[axis] || in.dims[axis] == 1, bad_param, "tensor ", in.id,
              " cannot be broadcast to tensor ", op.output.id);
    }
  }
  if (mode == CUDNN_POINTWISE_GEN_INDEX) op.axis = kind.one<int64_t>(CUDNN_ATTR_POINTWISE_AXIS, CUDNN_TYPE_INT64);
  require(op.axis >= 0 && op.axis < 4, bad_param, "there is no axis ", op.axis);
  return op;
}

// (.., M, K) times (.., K, N). On the first two axes, neighbouring matrices of A may share one of B.
Operation read_matmul(const Descriptor& descriptor) {
  require_fp32(descriptor.part(CUDNN_ATTR_OPERATION_MATMUL_DESC, CUDNN_BACKEND_MATMUL_DESCRIPTOR),
               CUDNN_ATTR_MATMUL_COMP_TYPE);
  const GraphTensor a = tensor_in(descriptor, CUDNN_ATTR_OPERATION_MATMUL_ADESC);
  const GraphTensor b = tensor_in(descriptor, CUDNN_ATTR_OPERATION_MATMUL_BDESC);
  const GraphTensor c = tensor_in(descriptor, CUDNN_ATTR_OPERATION_MATMUL_CDESC);
  require(a.dims[3] == b.dims[2] && c.dims == Dims{a.dims[0], a.dims[1], a.dims[2], b.dims[3]} &&
              (b.dims[0] == a.dims[0] || b.dims[0] == 1) && a.dims[1] % b.dims[1] == 0,
          bad_param, "tensors ", a.id, " and ", b.id, " do not multiply to tensor ", c.id);
  return {Operation::matmul, {a, b}, c};
}

// An axis is reduced to 1, except that heads may be reduced in groups of neighbours.
Operation read_reduction(const Descriptor& descriptor) {
  const Descriptor& kind = descriptor.part(CUDNN_ATTR_OPERATION_REDUCTION_DESC, CUDNN_BACKEND_REDUCTION_DESCRIPTOR);
  require_fp32(kind, CUDNN_ATTR_REDUCTION_COMP_TYPE);
  const auto mode = kind.one<cudnnReduceTensorOp_t>(CUDNN_ATTR_REDUCTION_OPERATOR, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE);
  require(mode == CUDNN_REDUCE_TENSOR_ADD || mode == CUDNN_REDUCE_TENSOR_MAX, not_supported, "reduction ", mode,
          " is not modelled");
  const GraphTensor x = tensor_in(descriptor, CUDNN_ATTR_OPERATION_REDUCTION_XDESC);
  const GraphTensor y = tensor_in(descriptor, CUDNN_ATTR_OPERATION_REDUCTION_YDESC);
  for (int axis = 0; axis < 4; ++axis) {
    require(y.dims[axis] == x.dims[axis] || y.dims[axis] == 1 || (axis == 1 && x.dims[1] % y.dims[1] == 0), bad_param,
            "tensor ", x.id, " cannot be reduced to tensor ", y.id);
  }
  return {Operation::reduction, {x}, y, mode};
}

Operation read_reshape(const Descriptor& descriptor) {
  const Operation op{Operation::reshape,
                     {tensor_in(descriptor, CUDNN_ATTR_OPERATION_RESHAPE_XDESC)},
                     tensor_in(descriptor, CUDNN_ATTR_OPERATION_RESHAPE_YDESC)};
  viewed_axes(op);
  return op;
}

}  // namespace

std::array<int, 4> viewed_axes(const Operation& reshape) {
  const GraphTensor &x = reshape.inputs[0], &y = reshape.output;
  std::array<int, 4> axes{0, 1, 2, 3};
  do {
    const auto matches = [&](int axis) {
      return y.dims[axis] == x.dims[axes[axis]] && (y.dims[axis] == 1 || y.strides[axis] == x.strides[axes[axis]]);
    };
    if (matches(0) && matches(1) && matches(2) && matches(3)) return axes;
  } while (std::ranges::next_permutation(axes).found);
  throw Refusal<cudnnStatus_t>{not_supported, text("tensor ", y.id, " is no permutation of tensor ", x.id)};
}

GraphTensor read_tensor(const Descriptor& descriptor) {
  const GraphTensor tensor{.id = descriptor.one<int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64),
                           .type = descriptor.one<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE),
                           .dims = four(descriptor, CUDNN_ATTR_TENSOR_DIMENSIONS),
                           .strides = four(descriptor, CUDNN_ATTR_TENSOR_STRIDES),
                           .alignment = descriptor.one<int64_t>(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64),
                           .is_virtual = descriptor.flag(CUDNN_ATTR_TENSOR_IS_VIRTUAL),
                           .by_value = descriptor.flag(CUDNN_ATTR_TENSOR_IS_BY_VALUE)};
  const bool is_number = tensor.type == CUDNN_DATA_FLOAT || tensor.type == CUDNN_DATA_BFLOAT16;
  const bool is_index = tensor.type == CUDNN_DATA_INT32 || tensor.type == CUDNN_DATA_BOOLEAN;
  require(is_number || (is_index && tensor.is_virtual), not_supported, "tensor ", tensor.id,
          " has a type that is not modelled");
  require(tensor.alignment > 0, bad_param, "tensor ", tensor.id, " has no alignment");
  require(!tensor.by_value || (tensor.size() == 1 && tensor.type == CUDNN_DATA_FLOAT && !tensor.is_virtual), bad_param,
          "tensor ", tensor.id, " is passed by value, but is no fp32 scalar");
  return tensor;
}

Operation read_operation(const Descriptor& descriptor) {
  switch (descriptor.type) {
    case CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR: return read_pointwise(descriptor);
    case CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR: return read_matmul(descriptor);
    case CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR: return read_reduction(descriptor);
    case CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR: return read_reshape(descriptor);
    default:
      throw Refusal<cudnnStatus_t>{not_supported, text("descriptors of type ", descriptor.type, " are not modelled")};
  }
}

const Operation* Graph::writer_of(int64_t id) const {
  const auto found = std::ranges::find(operations, id, [](const Operation& op) { return op.output.id; });
  return found == operations.end() ? nullptr : &*found;
}

// cuDNN would sort the operations itself. Here they must be listed in an order in which they can run.
Graph read_graph(const Descriptor& descriptor) {
  Graph graph;
  std::map<int64_t, GraphTensor> seen;
  for (const auto& part :
       descriptor.attribute(CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR).descriptors) {
    const Operation op = read_operation(*part);
    for (const GraphTensor& in : op.inputs) {
      require(!in.is_virtual || seen.contains(in.id), bad_param, "tensor ", in.id, " is read before it is written");
      require(seen.emplace(in.id, in).first->second == in, bad_param, "two tensors have the id ", in.id);
    }
    require(seen.emplace(op.output.id, op.output).second, bad_param, "tensor ", op.output.id,
            " is written after it was used");
    graph.operations.push_back(op);
  }
  for (const auto& [id, tensor] : seen) {
    if (!tensor.is_virtual) graph.arguments.emplace(id, tensor);
  }
  return graph;
}

}  // namespace emulator::cudnn
