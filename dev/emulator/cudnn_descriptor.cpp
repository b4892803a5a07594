// cuDNN's handles, its error texts, and the calls that make a descriptor and set its attributes.
#include "dev/emulator/cudnn_descriptor.h"

#include <cstdio>
#include <utility>

#include "dev/emulator/control.h"
#include "dev/emulator/queue.h"

namespace emulator::cudnn {
namespace {

thread_local std::string last_cause;

size_t element_bytes(cudnnBackendAttributeType_t type) {
  switch (type) {
    case CUDNN_TYPE_BOOLEAN: return sizeof(bool);
    case CUDNN_TYPE_INT64: return sizeof(int64_t);
    case CUDNN_TYPE_HANDLE:
    case CUDNN_TYPE_VOID_PTR: return sizeof(void*);
    case CUDNN_TYPE_DATA_TYPE:
    case CUDNN_TYPE_HEUR_MODE:
    case CUDNN_TYPE_KNOB_TYPE:
    case CUDNN_TYPE_POINTWISE_MODE:
    case CUDNN_TYPE_REDUCTION_OPERATOR_TYPE: return sizeof(int);
    default: throw Refusal<cudnnStatus_t>{not_supported, text("attributes of type ", type, " are not modelled")};
  }
}

}  // namespace

Objects& objects() {
  static Objects& instance = *new Objects;  // Never destroyed, since destructors of static objects may call cuDNN.
  return instance;
}

cudnnStatus_t refuse(const char* name, cudnnStatus_t status, const std::string& cause) {
  report(text(name, ": ", cause));
  last_cause = cause;
  return status;
}

const Attribute& Descriptor::attribute(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t its_type) const {
  require(has(name), bad_param, "attribute ", name, " was not set");
  const Attribute& found = attributes.at(name);
  require(found.type == its_type, bad_param, "attribute ", name, " has type ", its_type, ", not ", found.type);
  return found;
}

const Descriptor& Descriptor::part(cudnnBackendAttributeName_t name, cudnnBackendDescriptorType_t its_type) const {
  const auto& parts = attribute(name, CUDNN_TYPE_BACKEND_DESCRIPTOR).descriptors;
  require(parts.size() == 1 && parts[0]->type == its_type, bad_param, "attribute ", name,
          " takes one descriptor of type ", its_type);
  return *parts[0];
}

}  // namespace emulator::cudnn

using namespace emulator;
using namespace emulator::cudnn;

size_t cudnnGetVersion() { return machine().cudnn_version; }

const char* cudnnGetErrorString(cudnnStatus_t status) {
  if (status == CUDNN_STATUS_SUCCESS) return "CUDNN_STATUS_SUCCESS";
  return status == not_supported ? "CUDNN_STATUS_NOT_SUPPORTED" : "CUDNN_STATUS_BAD_PARAM";
}

void cudnnGetLastErrorString(char* message, size_t max_size) {
  std::snprintf(message, max_size, "%s", std::exchange(last_cause, "").c_str());
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  return call(__func__, [&] {
    require_usable_runtime();
    *handle = objects().handles.add(std::make_shared<Handle>());
  });
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  return call(__func__, [&] { objects().handles.remove(handle); });
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  return call(__func__, [&] {
    find_stream_on_current_device(stream);
    objects().handles.find(handle)->stream = stream;
  });
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, cudnnBackendDescriptor_t* descriptor) {
  return call(__func__,
              [&] { *descriptor = objects().descriptors.add(std::make_shared<Descriptor>(Descriptor{type})); });
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  return call(__func__, [&] { objects().descriptors.remove(descriptor); });
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count, const void* values) {
  return call(__func__, [&] {
    const DescriptorPointer target = objects().descriptors.find(descriptor);
    require(!target->finalized, bad_param, "a finalized descriptor cannot be changed");
    require(count > 0 && values != nullptr, bad_param, "attribute ", name, " was given no value");
    Attribute attribute{type, {}, {}};
    if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
      for (int64_t i = 0; i < count; ++i) {
        const auto part = objects().descriptors.find(static_cast<const cudnnBackendDescriptor_t*>(values)[i]);
        require(part->finalized, bad_param, "attribute ", name, " was given a descriptor that is not finalized");
        attribute.descriptors.push_back(part);
      }
    } else {
      const char* first = static_cast<const char*>(values);
      attribute.bytes.assign(first, first + count * element_bytes(type));
    }
    target->attributes[name] = std::move(attribute);
  });
}
