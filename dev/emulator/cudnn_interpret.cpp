// Computes a graph, one operation after another. Where cuDNN would fuse them, this holds every tensor whole, so it is
// for small sizes. Arithmetic is in fp32, and each result is rounded to its tensor's type.
#include <algorithm>
#include <cmath>

#include "dev/emulator/bfloat16.h"
#include "dev/emulator/cudnn_graph.h"

namespace emulator::cudnn {
namespace {

// A tensor's elements, with the last axis running fastest. Indices and booleans are exact as floats.
struct Values {
  Values(const Dims& its_dims, float fill) : dims(its_dims), data(dims[0] * dims[1] * dims[2] * dims[3], fill) {
    // An axis of size 1 gets the stride 0, which repeats it wherever it is broadcast.
    int64_t stride = 1;
    for (int axis = 3; axis >= 0; --axis) {
      strides[axis] = dims[axis] == 1 ? 0 : stride;
      stride *= dims[axis];
    }
  }
  float& operator[](const Dims& index) { return data[offset_of(index, strides)]; }
  const float& operator[](const Dims& index) const { return data[offset_of(index, strides)]; }

  void round_to(cudnnDataType_t type) {
    if (type != CUDNN_DATA_BFLOAT16) return;
    for (float& value : data) value = static_cast<float>(Bfloat16(value));
  }

  Dims dims, strides{};
  std::vector<float> data;
};

using Inputs = std::vector<const Values*>;

Values load(const GraphTensor& tensor, const void* memory) {
  Values values(tensor.dims, 0);
  for_each_index(tensor.dims, [&](const Dims& i) {
    const int64_t at = offset_of(i, tensor.strides);
    values[i] = tensor.type == CUDNN_DATA_FLOAT ? static_cast<const float*>(memory)[at]
                                                : static_cast<float>(static_cast<const Bfloat16*>(memory)[at]);
  });
  return values;
}

void store(const GraphTensor& tensor, void* memory, const Values& values) {
  for_each_index(tensor.dims, [&](const Dims& i) {
    const int64_t at = offset_of(i, tensor.strides);
    if (tensor.type == CUDNN_DATA_FLOAT) {
      static_cast<float*>(memory)[at] = values[i];
    } else {
      static_cast<Bfloat16*>(memory)[at] = Bfloat16(values[i]);
    }
  });
}

// The documentation calls the inputs x, b and t.
Values pointwise(const Operation& op, const Inputs& in) {
  const Values &x = *in[0], &b = in.size() > 1 ? *in[1] : x, &t = *in.back();
  Values y(op.output.dims, 0);
  const auto each = [&](const auto& formula) { for_each_index(y.dims, [&](const Dims& i) { y[i] = formula(i); }); };
  switch (op.mode) {
    case CUDNN_POINTWISE_ADD: each([&](const Dims& i) { return x[i] + b[i]; }); break;
    case CUDNN_POINTWISE_SUB: each([&](const Dims& i) { return x[i] - b[i]; }); break;
    case CUDNN_POINTWISE_MUL: each([&](const Dims& i) { return x[i] * b[i]; }); break;
    case CUDNN_POINTWISE_DIV: each([&](const Dims& i) { return x[i] / b[i]; }); break;
    case CUDNN_POINTWISE_EXP: each([&](const Dims& i) { return std::exp(x[i]); }); break;
    case CUDNN_POINTWISE_LOG: each([&](const Dims& i) { return std::log(x[i]); }); break;
    case CUDNN_POINTWISE_IDENTITY: each([&](const Dims& i) { return x[i]; }); break;
    case CUDNN_POINTWISE_GEN_INDEX: each([&](const Dims& i) { return static_cast<float>(i[op.axis]); }); break;
    case CUDNN_POINTWISE_CMP_GE: each([&](const Dims& i) { return x[i] >= b[i] ? 1.F : 0.F; }); break;
    case CUDNN_POINTWISE_BINARY_SELECT: each([&](const Dims& i) { return t[i] != 0 ? x[i] : b[i]; }); break;
    default: die("pointwise mode ", op.mode, " was accepted, but has no formula");
  }
  return y;
}

// Tensor cores take two factors of one type, so an fp32 factor is rounded if the other is bf16.
Values matmul(const Operation& op, Values a, Values b) {
  a.round_to(op.inputs[1].type);
  b.round_to(op.inputs[0].type);
  Values c(op.output.dims, 0);
  const int64_t group = a.dims[1] / b.dims[1];
  for_each_index(a.dims, [&](const Dims& i) {
    float* sums = &c[{i[0], i[1], i[2], 0}];
    const float* row = &b[{i[0], i[1] / group, i[3], 0}];
    const float factor = a[i];
    for (int64_t n = 0; n < c.dims[3]; ++n) sums[n] += factor * row[n];
  });
  return c;
}

Values reduction(const Operation& op, const Values& x) {
  const bool adds = op.mode == CUDNN_REDUCE_TENSOR_ADD;
  Values y(op.output.dims, adds ? 0 : -INFINITY);
  const int64_t group = x.dims[1] / y.dims[1];
  for_each_index(x.dims, [&](const Dims& i) {
    float& result = y[{i[0], i[1] / group, i[2], i[3]}];
    result = adds ? result + x[i] : std::max(result, x[i]);
  });
  return y;
}

Values reshape(const Operation& op, const Values& x) {
  const std::array<int, 4> axes = viewed_axes(op);
  const Dims strides{x.strides[axes[0]], x.strides[axes[1]], x.strides[axes[2]], x.strides[axes[3]]};
  Values y(op.output.dims, 0);
  for_each_index(y.dims, [&](const Dims& i) { y[i] = x.data[offset_of(i, strides)]; });
  return y;
}

Values compute(const Operation& op, const Inputs& in) {
  switch (op.kind) {
    case Operation::pointwise: return pointwise(op, in);
    case Operation::matmul: return matmul(op, *in[0], *in[1]);
    case Operation::reduction: return reduction(op, *in[0]);
    default: return reshape(op, *in[0]);
  }
}

}  // namespace

void interpret(const Graph& graph, const Arguments& arguments) {
  std::map<int64_t, Values> known;
  for (const auto& [id, tensor] : graph.arguments) {
    if (graph.writer_of(id) != nullptr) continue;
    known.emplace(
        id, tensor.by_value ? Values(tensor.dims, arguments.scalars.at(id)) : load(tensor, arguments.pointers.at(id)));
  }
  for (const Operation& op : graph.operations) {
    if (op.output.size() > int64_t{1} << 27)
      die("a tensor of ", op.output.size(), " elements is too large; use a dry run");
    Inputs in;
    for (const GraphTensor& tensor : op.inputs) in.push_back(&known.at(tensor.id));
    Values& result = known.emplace(op.output.id, compute(op, in)).first->second;
    result.round_to(op.output.type);
    if (!op.output.is_virtual) store(op.output, arguments.pointers.at(op.output.id), result);
  }
}

}  // namespace emulator::cudnn
