// What the CUDA kernels share. A thread works on a Pack of 8 floats, moved in 16-byte accesses whatever
// the stored type. At a ragged end, or in a row that starts off a 16-byte boundary, the same calls move
// single elements, so one kernel serves every size.
#pragma once

#include <cuda_bf16.h>

#include "kernels/cuda/backend.h"

namespace gpu {

constexpr int pack_size = 8;
constexpr int warp_size = 32;
constexpr int block_size = 256;
constexpr int warps_per_block = block_size / warp_size;
constexpr unsigned whole_warp = 0xffffffff;
static_assert(warp_size * pack_size == chunk_size, "a warp holds one chunk");

struct Pack {
  float values[pack_size];
  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
  __device__ Pack& operator+=(const Pack& other) {
    for (int i = 0; i < pack_size; ++i) values[i] += other[i];
    return *this;
  }
};

__device__ inline bool is_wide(const void* address, i64 available) {
  return available >= pack_size && reinterpret_cast<std::uintptr_t>(address) % 16 == 0;
}

// Elements past `available` are not touched, and read as 0.
template <class T>
__device__ inline Pack load(const T* from, i64 available = pack_size) {
  Pack pack;
  if (!is_wide(from, available)) {
    for (int i = 0; i < pack_size; ++i) pack[i] = i < available ? widen(from[i]) : 0;
  } else if constexpr (std::is_same_v<T, float>) {
    const float4 a = reinterpret_cast<const float4*>(from)[0], b = reinterpret_cast<const float4*>(from)[1];
    pack = {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  } else {
    const uint4 bits = *reinterpret_cast<const uint4*>(from);
    const unsigned pairs[] = {bits.x, bits.y, bits.z, bits.w};
    for (int i = 0; i < pack_size; ++i)
      pack[i] = same_bits<float>(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16);
  }
  return pack;
}

template <class T>
__device__ inline void store(T* to, const Pack& pack, i64 available = pack_size) {
  if (!is_wide(to, available)) {
    for (int i = 0; i < pack_size; ++i) {
      if (i < available) to[i] = narrow<T>(pack[i]);
    }
  } else if constexpr (std::is_same_v<T, float>) {
    reinterpret_cast<float4*>(to)[0] = {pack[0], pack[1], pack[2], pack[3]};
    reinterpret_cast<float4*>(to)[1] = {pack[4], pack[5], pack[6], pack[7]};
  } else {
    const auto pair = [&](int i) { return same_bits<unsigned>(__floats2bfloat162_rn(pack[i], pack[i + 1])); };
    *reinterpret_cast<uint4*>(to) = {pair(0), pair(2), pair(4), pair(6)};
  }
}

// Every lane of each group of `lanes` gets the group's result. The butterfly fixes the order of the sum.
template <int lanes = warp_size>
__device__ inline float warp_sum(float value) {
  for (int step = lanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(whole_warp, value, step);
  return value;
}

template <int lanes = warp_size>
__device__ inline float warp_max(float value) {
  for (int step = lanes / 2; step > 0; step /= 2) value = fmaxf(value, __shfl_xor_sync(whole_warp, value, step));
  return value;
}

// The only atomic addition in the backend is this one, on integers, where order cannot matter.
__device__ inline void add_to_bin(i64* bins, ExactSum::Term term) {
  atomicAdd(reinterpret_cast<unsigned long long*>(bins + term.bin), static_cast<unsigned long long>(term.mantissa));
}

// Two ways to share out work among blocks of block_size threads: a pack for each thread...
inline Grid thread_per_pack(i64 elements) { return {ceil_div(elements, block_size * pack_size)}; }
__device__ inline i64 my_pack() { return (static_cast<i64>(blockIdx.x) * block_size + threadIdx.x) * pack_size; }

// ...or a row for each warp, whose lanes walk along it from my_column() in steps of chunk_size.
inline Grid warp_per_row(i64 rows) { return {ceil_div(rows, warps_per_block)}; }
__device__ inline int my_warp() { return threadIdx.x / warp_size; }
__device__ inline int my_lane() { return threadIdx.x % warp_size; }
__device__ inline i64 my_row() { return static_cast<i64>(blockIdx.x) * warps_per_block + my_warp(); }
__device__ inline int my_column() { return my_lane() * pack_size; }

}  // namespace gpu
