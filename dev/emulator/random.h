// The generator behind every scheduling choice. One number is drawn each time a thread of a kernel starts or resumes,
// so it has to cost next to nothing.
#pragma once

#include <cstdint>

namespace emulator {

class Random {
 public:
  explicit Random(uint64_t seed) : state_((seed + 1) * 0x9E3779B97F4A7C15) {}

  // A number in [0, bound), from the high half of a 64-bit linear congruential generator.
  uint32_t below(uint32_t bound) {
    state_ = state_ * 6364136223846793005 + 1442695040888963407;
    return ((state_ >> 32) * bound) >> 32;
  }

  // Removes and returns a random one of the first `count` items.
  template <class Items>
  auto take(Items& items, uint32_t& count) {
    auto& slot = items[below(count)];
    const auto item = slot;
    slot = items[--count];
    return item;
  }

 private:
  uint64_t state_;
};

// Restarted by set_seed. Only the thread that is running queued work may draw from it.
Random& schedule_random();

}  // namespace emulator
