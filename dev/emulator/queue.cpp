// Chooses which stream runs next. A GPU may run streams in any order that their waits allow, and a missing wait shows
// when one stream gets as far ahead of another as it can. So two of the three policies always prefer the same stream,
// and let another advance only while that one is blocked or empty.
#include "dev/emulator/queue.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "dev/emulator/control.h"
#include "dev/emulator/device.h"
#include "dev/emulator/handles.h"
#include "dev/emulator/memory.h"
#include "dev/emulator/random.h"
#include "dev/emulator/refusal.h"

namespace emulator {

enum class Side { device, host, neither };

struct Entry {
  Side side;
  Work work;
  Marker after;
};

struct Stream {
  const int device = current_device();
  const std::thread::id creator = std::this_thread::get_id();
  std::deque<Entry> entries;
  uint64_t submitted = 0;
  std::atomic<uint64_t> completed = 0;
  bool destroyed = false;
};

namespace {

struct Queues {
  Handles<cudaStream_t, Stream, cudaErrorInvalidResourceHandle> handles{"stream"};
  std::mutex running;                  // Held while work runs, which may be for ever if a peer is stuck.
  std::mutex contents;                 // Guards the list and the streams in it; never held while work runs.
  std::vector<StreamPointer> streams;  // In order of creation.
  StreamPointer favourite;             // Of the random policy, for `burst` more entries.
  uint32_t burst = 0;
  uint64_t host_functions = 0;
};

// Never destroyed, since other threads and destructors of static objects may outlast it.
Queues& queues() {
  static Queues& instance = *new Queues;
  return instance;
}

void enqueue(const StreamPointer& stream, Entry entry) {
  const std::lock_guard lock(queues().contents);
  stream->entries.push_back(std::move(entry));
  ++stream->submitted;
}

bool can_run(const StreamPointer& stream) { return !stream->entries.empty() && reached(stream->entries.front().after); }

StreamPointer choose_stream() {
  Queues& all = queues();
  std::erase_if(all.streams, [](const StreamPointer& stream) { return stream->destroyed && stream->entries.empty(); });
  std::vector<StreamPointer> ready;
  std::copy_if(all.streams.begin(), all.streams.end(), std::back_inserter(ready), can_run);
  if (ready.empty()) return nullptr;
  if (seed() % 3 == 0) return ready.front();
  if (seed() % 3 == 1) return ready.back();
  if (all.burst == 0 || !can_run(all.favourite)) {
    all.favourite = ready[schedule_random().below(ready.size())];
    all.burst = 1U << schedule_random().below(7);
  }
  --all.burst;
  return all.favourite;
}

// False if every stream is empty. They cannot all be blocked, because a wait only ever names earlier work.
bool run_one_entry() {
  std::unique_lock lock(queues().contents);
  const StreamPointer stream = choose_stream();
  if (!stream) return false;
  const Entry entry = std::move(stream->entries.front());
  stream->entries.pop_front();
  lock.unlock();

  if (entry.side == Side::device) open_device_memory();
  // Closing and reopening costs about a millisecond per 16 MiB. A run repeats its host functions, so a sample will do.
  if (entry.side == Side::host && (queues().host_functions++ < 64 || schedule_random().below(16) == 0)) {
    close_device_memory();
  }
  in_host_function() = entry.side == Side::host;
  try {
    if (entry.work) entry.work();
  } catch (...) {
    // The real runtime calls from a thread of its own, where nothing could catch it.
    die("queued work threw an exception");
  }
  in_host_function() = false;
  ++stream->completed;
  return true;
}

template <class Condition>
void run_while(Condition condition) {
  const std::lock_guard lock(queues().running);
  queues().burst = 0;
  while (condition() && run_one_entry()) {
  }
  close_device_memory();
}

}  // namespace

cudaStream_t create_stream() {
  const auto stream = std::make_shared<Stream>();
  const std::lock_guard lock(queues().contents);
  queues().streams.push_back(stream);
  return queues().handles.add(stream);
}

// As in CUDA, the call does not wait, and what is queued still runs.
void destroy_stream(cudaStream_t handle) {
  const StreamPointer stream = queues().handles.remove(handle);
  const std::lock_guard lock(queues().contents);
  stream->destroyed = true;
}

StreamPointer find_stream(cudaStream_t handle) {
  require(handle != nullptr && handle != cudaStreamLegacy && handle != cudaStreamPerThread,
          cudaErrorInvalidResourceHandle, "the default stream is not ordered with non-blocking streams; name a stream");
  return queues().handles.find(handle);
}

StreamPointer find_stream_on_current_device(cudaStream_t handle) {
  StreamPointer stream = find_stream(handle);
  require(stream->device == current_device(), cudaErrorInvalidResourceHandle, "the stream is on device ",
          stream->device, ", but the current device is ", current_device());
  return stream;
}

int device_of(const StreamPointer& stream) { return stream->device; }

void enqueue_on_device(const StreamPointer& stream, Work work) { enqueue(stream, {Side::device, std::move(work), {}}); }

void enqueue_on_host(const StreamPointer& stream, Work work) { enqueue(stream, {Side::host, std::move(work), {}}); }

void enqueue_wait(const StreamPointer& stream, const Marker& marker) {
  if (marker.stream != stream && !reached(marker)) enqueue(stream, {Side::neither, nullptr, marker});
}

// Otherwise an event recorded on an idle stream would look stuck to a watching thread until the next synchronisation.
void enqueue_bookkeeping(const StreamPointer& stream, Work work) {
  if (reached(end_of(stream))) {
    work();
  } else {
    enqueue(stream, {Side::neither, std::move(work), {}});
  }
}

Marker end_of(const StreamPointer& stream) {
  const std::lock_guard lock(queues().contents);
  return {stream, stream->submitted};
}

bool reached(const Marker& marker) { return !marker.stream || marker.stream->completed >= marker.position; }

void run_until(const Marker& marker) {
  run_while([&] { return !reached(marker); });
}

void run_all() {
  run_while([] { return true; });
}

bool poll(const Marker& marker) {
  if (!reached(marker) && marker.stream->creator == std::this_thread::get_id()) {
    // From 0 to 511 entries: callers see "not ready" now and then, and a loop that sleeps between polls is not slow.
    int budget = -1;
    run_while([&] {
      if (budget < 0) budget = 1 << schedule_random().below(10);
      return !reached(marker) && --budget > 0;
    });
  }
  return reached(marker);
}

}  // namespace emulator
