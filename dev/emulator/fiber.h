// Fibers that live for ever and jump straight to one another. They use Boost.Context's bare switch, because its
// fiber class would add ownership and unwinding to the hottest path of the emulator.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <boost/context/detail/fcontext.hpp>

#include "dev/emulator/refusal.h"

namespace emulator {

using Context = boost::context::detail::fcontext_t;

// A jump carries the place where the side that is left wants its context kept.
inline void keep_previous(boost::context::detail::transfer_t from) { *static_cast<Context*>(from.data) = from.fctx; }

// Returns when something jumps to `saved`.
inline void jump(Context& saved, Context to) { keep_previous(boost::context::detail::jump_fcontext(to, &saved)); }

// `body` must never return.
template <void (*body)()>
Context make_fiber() {
  constexpr size_t stack_bytes =
      256 << 10;  // ActivationAllocator for a sanitizer's report. Only touched pages cost memory.
  void* stack = mmap(nullptr, stack_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (stack == MAP_FAILED || mprotect(stack, getpagesize(), PROT_NONE) != 0) die("the host has no room for a fiber");
  // Stacks that began at the same offset in a page would all compete for the same few cache sets.
  static size_t made = 0;
  const size_t usable = stack_bytes - made++ % 64 * 448;
  return boost::context::detail::make_fcontext(static_cast<char*>(stack) + usable, usable, [](auto from) {
    keep_previous(from);
    body();
  });
}

}  // namespace emulator
