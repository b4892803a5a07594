// The stream, event and host function calls of the CUDA runtime, on top of the queues.
#include <chrono>
#include <mutex>

#include "dev/emulator/device.h"
#include "dev/emulator/handles.h"
#include "dev/emulator/queue.h"
#include "dev/emulator/refusal.h"

namespace emulator {
namespace {

using Clock = std::chrono::steady_clock;

// One cudaEventRecord. A wait copies the marker, so recording again does not affect it.
struct Record {
  Marker marker;
  std::shared_ptr<Clock::time_point> time;  // Null if never recorded; valid once the marker is reached.
};

class Event {
 public:
  explicit Event(bool with_timing) : timed(with_timing) {}

  Record latest() {
    const std::lock_guard lock(mutex_);
    return latest_;
  }

  void record(const StreamPointer& stream) {
    const auto time = std::make_shared<Clock::time_point>();
    enqueue_bookkeeping(stream, [time] { *time = Clock::now(); });
    const std::lock_guard lock(mutex_);
    latest_ = {end_of(stream), time};
  }

  const int device = current_device();
  const bool timed;

 private:
  std::mutex mutex_;  // One thread may query while another records.
  Record latest_;
};

auto& events() {
  static auto& instance = *new Handles<cudaEvent_t, Event, cudaErrorInvalidResourceHandle>("event");
  return instance;
}

// "Not ready" is an answer, so it is neither printed nor kept for cudaGetLastError.
template <class Body>
cudaError_t query_call(const char* name, const Body& is_ready) {
  bool ready = true;
  const cudaError_t status = runtime_call(name, [&] { ready = is_ready(); });
  return ready ? status : cudaErrorNotReady;
}

}  // namespace
}  // namespace emulator

using namespace emulator;

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return runtime_call(__func__, [&] {
    if (least != nullptr) *least = 0;
    if (greatest != nullptr) *greatest = -5;
  });
}

// A priority is only a hint, so the schedule owes it nothing.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  return runtime_call(__func__, [&] {
    require(flags == cudaStreamDefault || flags == cudaStreamNonBlocking, cudaErrorInvalidValue, "unknown flags ",
            flags);
    *stream = create_stream();
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return runtime_call(__func__, [&] { destroy_stream(stream); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return runtime_call(__func__, [&] { run_until(end_of(find_stream(stream))); });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return query_call(__func__, [&] { return poll(end_of(find_stream(stream))); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return runtime_call(__func__, [&] {
    require(flags == cudaEventWaitDefault, cudaErrorNotSupported, "flags ", flags, " are not modelled");
    const Record record = events().find(event)->latest();
    require(record.time != nullptr, cudaErrorInvalidResourceHandle,
            "the event was never recorded, so waiting on it would order nothing");
    enqueue_wait(find_stream(stream), record.marker);
  });
}

cudaError_t cudaDeviceSynchronize() { return runtime_call(__func__, run_all); }

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return runtime_call(__func__, [&] {
    require(function != nullptr, cudaErrorInvalidValue, "the function is null");
    enqueue_on_host(find_stream(stream), [=] { function(data); });
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return runtime_call(__func__, [&] {
    require((flags & ~(cudaEventBlockingSync | cudaEventDisableTiming)) == 0, cudaErrorNotSupported, "flags ", flags,
            " are not modelled");
    *event = events().add(std::make_shared<Event>((flags & cudaEventDisableTiming) == 0));
  });
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, cudaEventDefault); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return runtime_call(__func__, [&] { events().remove(event); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return runtime_call(__func__, [&] {
    const auto recorded = events().find(event);
    const StreamPointer queue = find_stream(stream);
    require(recorded->device == device_of(queue), cudaErrorInvalidResourceHandle,
            "the event and the stream are on different devices");
    recorded->record(queue);
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return query_call(__func__, [&] { return poll(events().find(event)->latest().marker); });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return runtime_call(__func__, [&] { run_until(events().find(event)->latest().marker); });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return query_call(__func__, [&] {
    require(events().find(start)->timed && events().find(end)->timed, cudaErrorInvalidResourceHandle,
            "an event was created with cudaEventDisableTiming");
    const Record first = events().find(start)->latest();
    const Record last = events().find(end)->latest();
    require(first.time && last.time, cudaErrorInvalidResourceHandle, "an event was never recorded");
    if (!reached(first.marker) || !reached(last.marker)) return false;
    *milliseconds = std::chrono::duration<float, std::milli>(*last.time - *first.time).count();
    return true;
  });
}
