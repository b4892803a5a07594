// The scheduler of a block's threads. A random warp runs, its lanes in random order, until all of them have exited or
// reached __syncthreads; only then does the next warp start. That is the largest lead a GPU could give a warp, so a
// missing barrier shows. One block in four instead changes warp at every shuffle, for races that need interleaving.
//
// A thread takes a fiber for itself only by waiting. When it exits, the next thread starts on the same fiber, so a
// kernel without barriers is a loop of calls.
#include "dev/emulator/block.h"

#include <array>
#include <bit>
#include <cstring>

#include "dev/emulator/fiber.h"
#include "dev/emulator/random.h"
#include "dev/emulator/refusal.h"

uint3 threadIdx;
uint3 blockIdx;
dim3 blockDim;
dim3 gridDim;

namespace emulator {
namespace {

constexpr int max_warps = max_block_threads / warp_size;

struct Thread {
  uint3 index;
  int lane;
  Context context;  // Null unless the thread is suspended.
  // What it brought to the latest meeting of its warp, and what it takes away.
  WarpOperation operation;
  uint32_t mask;
  int source;
  uint64_t value;
  uint64_t result;
  Site site;
};

struct Warp {
  std::array<Thread, warp_size> lanes;
  std::array<uint8_t, warp_size> ready;
  uint32_t ready_count;
  uint32_t waiting;  // Lanes at a shuffle or __syncwarp.
  uint32_t exited;   // Lanes that have returned, or that lie beyond the end of the block.
};

struct Block {
  const std::function<void()>* body;
  Random* random;
  int size;
  bool interleave;
  bool met;

  std::array<Warp, max_warps> warps;
  std::array<Warp*, max_warps> pending;  // Warps with ready lanes, other than the running one.
  uint32_t pending_count;
  Warp* warp;
  Thread* thread;  // Null outside a kernel.

  int at_barrier;
  Site barrier;

  Context host;
  std::array<Context, max_block_threads> idle_fibers;
  int idle_count;
} block;

template <class... Parts>
[[noreturn]] void fault(Site site, Parts... cause) {
  die(site.file, ":", site.line, ": block (", blockIdx.x, ", ", blockIdx.y, ", ", blockIdx.z, "): ", cause...);
}

uint3 unflatten(uint32_t index, dim3 size) {
  return {index % size.x, index / size.x % size.y, index / size.x / size.y};
}

void make_all_ready() {
  block.at_barrier = 0;
  for (int first = 0; first < block.size; first += warp_size) {
    Warp& warp = block.warps[first / warp_size];
    warp.ready_count = std::min(warp_size, block.size - first);
    for (int lane = 0; lane < warp_size; ++lane) warp.ready[lane] = lane;
    warp.exited = warp.ready_count == warp_size ? 0 : ~0U << warp.ready_count;
    block.pending[block.pending_count++] = &warp;
  }
}

// Called when nothing can run. Returns false if that is because all threads have exited.
bool pass_barrier() {
  for (int first = 0; first < block.size; first += warp_size) {
    const Warp& warp = block.warps[first / warp_size];
    if (warp.waiting == 0) continue;
    const Thread& stuck = warp.lanes[std::countr_zero(warp.waiting)];
    fault(stuck.site, "deadlock: thread ", first + stuck.lane, " waits for lanes 0x", std::hex, stuck.mask,
          ", some of which wait elsewhere");
  }
  if (block.at_barrier == 0) return false;
  if (block.at_barrier != block.size) {
    fault(block.barrier, "divergent barrier: ", block.size - block.at_barrier, " of ", block.size,
          " threads exited without reaching __syncthreads");
  }
  make_all_ready();
  return true;
}

// Makes another thread the current one, or returns null at the end of the block.
Thread* pick_thread() {
  if (block.warp->ready_count == 0) {
    if (block.pending_count == 0 && !pass_barrier()) return block.thread = nullptr;
    block.warp = block.random->take(block.pending, block.pending_count);
  }
  block.thread = &block.warp->lanes[block.random->take(block.warp->ready, block.warp->ready_count)];
  threadIdx = block.thread->index;
  return block.thread;
}

// Completes the meeting that `thread` waits at, if everyone has come.
bool try_release(Warp& warp, const Thread& thread) {
  if (thread.operation != WarpOperation::sync && (thread.mask & warp.exited) != 0) {
    fault(thread.site, "a shuffle names lanes 0x", std::hex, thread.mask & warp.exited, ", which have exited");
  }
  const uint32_t members = thread.mask & ~warp.exited;
  if ((warp.waiting & members) != members) return false;
  for (uint32_t rest = members; rest != 0; rest &= rest - 1) {
    const Thread& other = warp.lanes[std::countr_zero(rest)];
    if (other.mask != thread.mask || other.operation != thread.operation) return false;
  }
  for (uint32_t rest = members; rest != 0; rest &= rest - 1) {
    Thread& member = warp.lanes[std::countr_zero(rest)];
    // Reading a lane outside the mask is undefined, so it gives NaN.
    member.result = (members >> member.source & 1) != 0 ? warp.lanes[member.source].value : ~uint64_t{0};
    warp.ready[warp.ready_count++] = member.lane;
  }
  warp.waiting &= ~members;
  return true;
}

void exit_thread() {
  Warp& warp = *block.warp;
  warp.exited |= 1U << block.thread->lane;
  // Others may have been waiting for this lane.
  for (uint32_t rest = warp.waiting; rest != 0; rest &= (rest - 1) & warp.waiting) {
    try_release(warp, warp.lanes[std::countr_zero(rest)]);
  }
}

void fiber_body() {
  for (;;) {
    (*block.body)();
    exit_thread();
    const Thread* next = pick_thread();
    if (next != nullptr && next->context == nullptr) continue;
    jump(block.idle_fibers[block.idle_count++], next != nullptr ? next->context : block.host);
  }
}

Context spare_fiber() {
  return block.idle_count > 0 ? block.idle_fibers[--block.idle_count] : make_fiber<fiber_body>();
}

// Runs other threads until the current one is picked again.
void suspend() {
  Thread& self = *block.thread;
  block.met = true;
  const Thread* next = pick_thread();
  if (next == &self) return;
  jump(self.context, next->context != nullptr ? next->context : spare_fiber());
  self.context = nullptr;
}

// A warp is cut into segments of `width` lanes. A lane that would read past the end of its segment reads itself.
int source_lane(WarpOperation operation, int lane, uint32_t operand, int width) {
  const int selector = static_cast<int>(operand % warp_size);
  if (operation == WarpOperation::shuffle) return (lane & ~(width - 1)) | (selector & (width - 1));
  const int source = operation == WarpOperation::shuffle_xor ? lane ^ selector : lane + selector;
  return source <= (lane | (width - 1)) ? source : lane;
}

}  // namespace

void begin_grid(dim3 grid, dim3 threads) {
  gridDim = grid;
  blockDim = threads;
  block.random = &schedule_random();
  block.size = static_cast<int>(threads.x * threads.y * threads.z);
  for (int i = 0; i < block.size; ++i) {
    Thread& thread = block.warps[i / warp_size].lanes[i % warp_size];
    thread.index = unflatten(i, threads);
    thread.lane = i % warp_size;
  }
}

bool run_block(uint32_t index, const std::function<void()>& thread) {
  blockIdx = unflatten(index, gridDim);
  block.body = &thread;
  block.interleave = block.random->below(4) == 0;
  block.met = false;
  make_all_ready();
  block.warp = block.random->take(block.pending, block.pending_count);
  pick_thread();
  jump(block.host, spare_fiber());
  return block.met;
}

void meet_block(Site site) {
  if (block.thread == nullptr) die(site.file, ":", site.line, ": __syncthreads outside a kernel");
  if (block.at_barrier++ == 0) block.barrier = site;
  const Site first = block.barrier;
  if (site.line != first.line || (site.file != first.file && std::strcmp(site.file, first.file) != 0)) {
    fault(site, "divergent barrier: other threads wait at ", first.file, ":", first.line);
  }
  suspend();
}

uint64_t meet_warp(WarpOperation operation, uint32_t mask, uint64_t value, uint32_t operand, int width, Site site) {
  if (block.thread == nullptr) die(site.file, ":", site.line, ": a warp operation outside a kernel");
  Thread& self = *block.thread;
  Warp& warp = *block.warp;
  if ((mask >> self.lane & 1) == 0) fault(site, "lane ", self.lane, " is not in its own mask 0x", std::hex, mask);
  if (width < 1 || width > warp_size || (width & (width - 1)) != 0) {
    fault(site, "shuffle width ", width, " is not a power of two up to 32");
  }
  self.operation = operation;
  self.mask = mask;
  self.source = source_lane(operation, self.lane, operand, width);
  self.value = value;
  self.site = site;
  warp.waiting |= 1U << self.lane;
  if (try_release(warp, self) && block.interleave) {
    block.pending[block.pending_count++] = &warp;
    block.warp = block.random->take(block.pending, block.pending_count);
  }
  suspend();
  return self.result;
}

}  // namespace emulator
