// A copy that is too large for the caches, such as the one for which a save makes training wait.
#pragma once

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <cstring>

#include "kernels/cpu/team.h"

namespace cpu {

// An ordinary store first reads the line that it is about to overwrite, and a streaming store does not. memcpy streams
// too, but only for far more bytes than one tensor has.
inline void copy_past_the_caches(char* to, const char* from, i64 bytes) {
  i64 done = 0;
#ifdef __SSE2__
  done = std::min<i64>(bytes, -reinterpret_cast<std::uintptr_t>(to) % 16);  // Such a store must be aligned.
  std::memcpy(to, from, done);
  for (; done + 16 <= bytes; done += 16) {
    const __m128i part = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done));
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + done), part);
  }
  _mm_sfence();  // Without this, another thread might not see those stores yet.
#endif
  std::memcpy(to + done, from + done, bytes - done);
}

constexpr i64 large_copy_block = i64{1} << 20;

// One core cannot use all of the memory's speed, so the threads share the blocks.
inline void large_copy(Team& team, void* to, const void* from, i64 bytes) {
  team.each(ceil_div(bytes, large_copy_block), [&](i64 task) {
    const i64 start = task * large_copy_block;
    copy_past_the_caches(static_cast<char*>(to) + start, static_cast<const char*>(from) + start,
                         std::min(large_copy_block, bytes - start));
  });
}

}  // namespace cpu
