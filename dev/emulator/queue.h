// Streams as queues of work. Nothing runs until the host waits for something, and then only event waits constrain the
// order between streams.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <memory>

namespace emulator {

struct Stream;
using StreamPointer = std::shared_ptr<Stream>;
using Work = std::function<void()>;

// A point in a stream: its first `position` entries. An empty marker counts as reached.
struct Marker {
  StreamPointer stream;
  uint64_t position = 0;
};

cudaStream_t create_stream();
void destroy_stream(cudaStream_t handle);

// Both refuse the default stream.
StreamPointer find_stream(cudaStream_t handle);
StreamPointer find_stream_on_current_device(cudaStream_t handle);
int device_of(const StreamPointer& stream);

void enqueue_on_device(const StreamPointer& stream, Work work);
void enqueue_on_host(const StreamPointer& stream, Work work);
void enqueue_wait(const StreamPointer& stream, const Marker& marker);
// For work that touches none of the program's memory. On an idle stream it runs at once.
void enqueue_bookkeeping(const StreamPointer& stream, Work work);

Marker end_of(const StreamPointer& stream);
bool reached(const Marker& marker);

void run_until(const Marker& marker);
void run_all();

// Whether the marker is reached. On the thread that created its stream this may first run some work, so that a polling
// loop ends. On any other thread it neither runs work nor waits for any.
bool poll(const Marker& marker);

}  // namespace emulator
