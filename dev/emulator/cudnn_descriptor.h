// What lies behind cuDNN's opaque handles and descriptors, and the frame of its entry points.
#pragma once

#include <cudnn.h>

#include <any>
#include <cstring>
#include <map>
#include <vector>

#include "dev/emulator/device.h"
#include "dev/emulator/handles.h"

namespace emulator::cudnn {

constexpr cudnnStatus_t bad_param = CUDNN_STATUS_BAD_PARAM, not_supported = CUDNN_STATUS_NOT_SUPPORTED;

struct Handle {
  int device = current_device();
  cudaStream_t stream = nullptr;
};

struct Descriptor;
using DescriptorPointer = std::shared_ptr<Descriptor>;

// An array of values, all of one type. Descriptors go into `descriptors`, and everything else into `bytes`.
struct Attribute {
  cudnnBackendAttributeType_t type;
  std::vector<char> bytes;
  std::vector<DescriptorPointer> descriptors;
};

struct Descriptor {
  cudnnBackendDescriptorType_t type;
  std::map<cudnnBackendAttributeName_t, Attribute> attributes = {};
  bool finalized = false;
  std::any meaning = {};  // What finalizing made of the attributes, for the kinds of descriptor that have more to them.

  bool has(cudnnBackendAttributeName_t name) const { return attributes.contains(name); }

  // All of these refuse an attribute that is missing, or that was set with another type than the documented one.
  const Attribute& attribute(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t its_type) const;
  const Descriptor& part(cudnnBackendAttributeName_t name, cudnnBackendDescriptorType_t its_type) const;

  template <class Value>
  std::vector<Value> all(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t its_type) const {
    const std::vector<char>& bytes = attribute(name, its_type).bytes;
    std::vector<Value> values(bytes.size() / sizeof(Value));
    std::memcpy(static_cast<void*>(values.data()), bytes.data(), bytes.size());
    return values;
  }

  template <class Value>
  Value one(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t its_type) const {
    const std::vector<Value> values = all<Value>(name, its_type);
    require(values.size() == 1, bad_param, "attribute ", name, " takes one value, not ", values.size());
    return values[0];
  }

  // A boolean that is false unless it was set.
  bool flag(cudnnBackendAttributeName_t name) const { return has(name) && one<char>(name, CUDNN_TYPE_BOOLEAN) != 0; }
};

struct Objects {
  Handles<cudnnHandle_t, Handle, bad_param> handles{"handle"};
  Handles<cudnnBackendDescriptor_t, Descriptor, bad_param> descriptors{"descriptor"};
};
Objects& objects();

// Keeps the cause for cudnnGetLastErrorString, and prints it.
cudnnStatus_t refuse(const char* name, cudnnStatus_t status, const std::string& cause);

template <class Body>
cudnnStatus_t call(const char* name, const Body& body) {
  try {
    body();
    return CUDNN_STATUS_SUCCESS;
  } catch (const Refusal<cudnnStatus_t>& refusal) {
    return refuse(name, refusal.status, refusal.cause);
  } catch (const Refusal<cudaError_t>& refusal) {
    return refuse(name, bad_param, refusal.cause);
  }
}

}  // namespace emulator::cudnn
