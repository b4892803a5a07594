// Owns the objects behind one kind of opaque handle, so that a null, stale or foreign handle is refused, not followed.
#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>

#include "dev/emulator/refusal.h"

namespace emulator {

template <class Handle, class Object, auto invalid_status>
class Handles {
 public:
  explicit Handles(const char* kind) : kind_(kind) {}

  // Handles are serial numbers, because an address could come back and revive a destroyed one.
  Handle add(std::shared_ptr<Object> object) {
    const std::lock_guard lock(mutex_);
    const auto handle = reinterpret_cast<Handle>(next_ += 256);
    objects_[handle] = std::move(object);
    return handle;
  }

  std::shared_ptr<Object> find(Handle handle) {
    const std::lock_guard lock(mutex_);
    const auto found = objects_.find(handle);
    require(found != objects_.end(), invalid_status, "the ", kind_, " was never created, or has been destroyed");
    return found->second;
  }

  std::shared_ptr<Object> remove(Handle handle) {
    auto object = find(handle);
    const std::lock_guard lock(mutex_);
    objects_.erase(handle);
    return object;
  }

 private:
  const char* kind_;
  std::mutex mutex_;
  uintptr_t next_ = 0;
  std::unordered_map<Handle, std::shared_ptr<Object>> objects_;
};

}  // namespace emulator
