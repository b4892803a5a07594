// Arithmetic whose result cannot depend on who computes it. Both backends and the host share it.
//
// Three things would usually make a run on 8 ranks differ from a run on one: a generator whose state depends on what
// was drawn before, rounding that uses such a generator, and float sums taken in another order. This file has a
// replacement for each: Random, narrow_randomly and ExactSum.
#pragma once

#include <cmath>
#include <cstring>

#include "kernels/elementary.h"
#include "kernels/tensor.h"

// Marks a function that GPU kernels call too.
#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__
#else
#define HOST_DEVICE
#endif

// std::bit_cast, in a form that GPU code can call.
template <class To, class From>
HOST_DEVICE inline To same_bits(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, static_cast<const void*>(&value), sizeof result);
  return result;
}

// Each use of random numbers has a sequence of its own, so that adding one disturbs no other.
enum class Purpose {
  initial_weights = 1,
  data_order,
  sampling,
  gradient_rounding,
  weight_rounding,
  weights_hash,
  replica_rounding
};

// A random generator without state. Random::of(seed, purpose).at(a).at(b).bits is the same number on
// every rank, whatever else was drawn, so a rank draws only what its own slice needs.
struct Random {
  u64 bits = 0;

  static Random of(u64 seed, Purpose purpose) { return Random{}.at(seed).at(static_cast<u64>(purpose)); }

  // Output `position` of the SplitMix64 sequence that starts at `bits`.
  HOST_DEVICE Random at(u64 position) const {
    u64 x = bits + (position + 1) * 0x9e3779b97f4a7c15;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return {x ^ (x >> 31)};
  }

  double uniform() const { return static_cast<double>(bits >> 11) * 0x1p-53; }  // In [0, 1).

  // With mean 0 and deviation 1, by the Box-Muller formula on the two halves of the bits.
  float normal() const {
    const double radius = std::sqrt(-2 * portable::log((static_cast<double>(bits >> 32) + 0.5) * 0x1p-32));
    return static_cast<float>(radius * portable::cos(2 * M_PI * static_cast<double>(bits & 0xffffffff) * 0x1p-32));
  }
};

// A stored value as fp32, which is always exact.
HOST_DEVICE inline float widen(float value) { return value; }
HOST_DEVICE inline float widen(bf16 value) { return same_bits<float>(static_cast<std::uint32_t>(value.bits) << 16); }

// All rounding to bf16 is this: add `carry` to the low 16 bits, then drop them. If the addition overflows into the
// upper half, the value has been rounded away from zero. A NaN is kept apart, because a carry could turn it into a
// number.
HOST_DEVICE inline bf16 drop_low_bits(float value, std::uint32_t carry) {
  const auto bits = same_bits<std::uint32_t>(value);
  return {static_cast<std::uint16_t>((bits & 0x7fffffff) > 0x7f800000 ? 0x7fff : (bits + carry) >> 16)};
}

// Rounds to the nearest T, ties to even.
template <class T>
HOST_DEVICE inline T narrow(float value) {
  if constexpr (sizeof(T) == sizeof(float)) {
    return value;
  } else {
    return drop_low_bits(value, 0x7fff + ((same_bits<std::uint32_t>(value) >> 16) & 1));
  }
}

// Rounds up or down with the odds that make the result right on average. Rounding to nearest would
// lose every update smaller than half a bf16 step, however often it was repeated.
template <class T>
HOST_DEVICE inline T narrow_randomly(float value, Random noise) {
  if constexpr (sizeof(T) == sizeof(float)) {
    return value;
  } else {
    return drop_low_bits(value, noise.bits & 0xffff);
  }
}

// A sum of floats without rounding. A float is an integer (its mantissa) times a power of two, so we keep one integer
// sum for each power. Integer addition gives the same result in any order and grouping, so threads and ranks may add
// their terms as they come. Only value() rounds.
struct ExactSum {
  static constexpr int bin_count = 256;
  static constexpr int non_finite = bin_count - 1;  // This bin counts infinities and NaNs.
  i64 bins[bin_count];

  struct Term {
    int bin;
    i64 mantissa;
  };

  // A float's bits are a sign, 8 of exponent and 23 of mantissa. The mantissa has an implied leading 1, except at
  // exponent 0, whose tiny numbers have the same scale as those at exponent 1.
  HOST_DEVICE static Term split(float value) {
    const auto bits = same_bits<std::uint32_t>(value);
    const int exponent = (bits >> 23) & 0xff;
    if (exponent == non_finite) return {non_finite, 1};
    const i64 mantissa = (bits & 0x7fffff) | (exponent > 0 ? 0x800000 : 0);
    return {exponent > 0 ? exponent : 1, bits >> 31 ? -mantissa : mantissa};
  }

  HOST_DEVICE bool finite() const { return bins[non_finite] == 0; }

  HOST_DEVICE double value() const {
    double sum = 0;
    double unit = 0x1p-149;  // What 1 is worth in bin 1.
    for (int bin = 1; bin < non_finite; ++bin, unit *= 2) sum += static_cast<double>(bins[bin]) * unit;
    return finite() ? sum : NAN;
  }
};
