// Small pieces of arithmetic that several CPU kernels use.
//
// The kernels are plain loops. `#pragma omp simd` starts no thread: it promises the compiler that a loop's rounds are
// independent, so that it may do 4 to 16 of them in one vector instruction. Everything here is written so that it can
// be inlined into such a loop. widen() reads a stored value as fp32, and narrow<T>() rounds one for storing.
#pragma once

#include <algorithm>
#include <functional>

#include "kernels/ops.h"

namespace cpu {

// A fused multiply-add rounds a * b + c once, and so gives other bits than a product and a sum. Compilers differ in
// where they would use one, so the Makefile forbids them to, and the code asks for it where it is worth the speed.
#if defined(__AVX512F__) || defined(__FMA__) || defined(__aarch64__)
constexpr bool can_fuse = true;
#else
constexpr bool can_fuse = false;
#endif
inline float multiply_add(float a, float b, float c) { return can_fuse ? std::fma(a, b, c) : a * b + c; }

// exp(x) for x <= 0, with a relative error under 3e-7. A call to std::exp would keep a loop from being vectorised.
// Results under 1e-26 become 0: they vanish in any softmax, and would breed slow subnormal numbers.
inline float exp_nonpositive(float x) {
  // Write x = n ln 2 + r, with n whole and r small. Then exp(x) = 2^n exp(r).
  // Adding 1.5 * 2^23 rounds a float to an integer, and leaves that integer in the low bits.
  constexpr float rounder = 0x1.8p23F;
  const float shifted = multiply_add(x, 1.44269504F, rounder);
  const float n = shifted - rounder;
  const float r = multiply_add(n, 2.12194440e-4F, multiply_add(n, -0.693359375F, x));  // ln 2 is in two parts.

  // A polynomial fitted to exp(r) for |r| <= ln 2 / 2 is off by under 1e-7. 2^n is n written into the exponent's bits.
  const float tail = multiply_add(r, multiply_add(r, 0.00829028365F, 0.0418980981F), 0.166676376F);
  const float exp_r = multiply_add(r, multiply_add(r, multiply_add(r, tail, 0.499991483F), 0.999999707F), 1);
  const float power = same_bits<float>((same_bits<std::uint32_t>(shifted) + 127) << 23);
  return x < -60 ? 0 : exp_r * power;
}

// 1 / (1 + exp(-x)), arranged so that exp never overflows.
inline float sigmoid(float x) {
  const float e = exp_nonpositive(-std::fabs(x));
  return (x < 0 ? e : 1) / (1 + e);
}

// GELU(x) = x * gelu_gate(x), in the form that ops.h derives.
inline float gelu_gate(float x) { return sigmoid(x * (gelu_linear + gelu_cubic * x * x)); }

template <class T>
void gelu_row(T* out, const T* in, i64 count) {
#pragma omp simd
  for (i64 i = 0; i < count; ++i) out[i] = narrow<T>(widen(in[i]) * gelu_gate(widen(in[i])));
}

// Combines term(0) to term(count - 1) into one value, such as their sum. Each of 16 lanes takes every 16th term, and
// the lanes are then combined in pairs. The order is spelled out, so that it is not the compiler's choice.
template <class Combine, class Term>
float reduce(float neutral, const Combine& combine, i64 count, const Term& term) {
  constexpr i64 lanes = 16;
  const i64 whole = count / lanes * lanes;
  float partial[lanes], rest = neutral;
  std::fill_n(partial, lanes, neutral);
  for (i64 first = 0; first < whole; first += lanes) {
#pragma omp simd
    for (i64 i = 0; i < lanes; ++i) partial[i] = combine(partial[i], term(first + i));
  }
  for (i64 i = whole; i < count; ++i) rest = combine(rest, term(i));
#pragma GCC unroll 4
  for (i64 half = lanes / 2; half > 0; half /= 2) {
#pragma omp simd
    for (i64 i = 0; i < half; ++i) partial[i] = combine(partial[i], partial[half + i]);
  }
  return combine(partial[0], rest);
}

template <class Term>
float sum_of(i64 count, const Term& term) {
  return reduce(0, std::plus<float>{}, count, term);
}

// In the form of the processor's own maximum instruction, which std::max and std::fmax are not.
constexpr auto larger = [](float a, float b) { return a > b ? a : b; };

// to[i] += from[i]
template <class To, class From>
void add_row(To* to, const From* from, i64 count) {
#pragma omp simd
  for (i64 i = 0; i < count; ++i) to[i] = narrow<To>(widen(to[i]) + widen(from[i]));
}

// Copies a (rows, cols) block of a matrix, converting between fp32 and bf16.
template <class To, class From>
void convert(To* to, i64 to_stride, const From* from, i64 from_stride, i64 rows, i64 cols) {
  for (i64 row = 0; row < rows; ++row) {
#pragma omp simd
    for (i64 col = 0; col < cols; ++col) to[row * to_stride + col] = narrow<To>(widen(from[row * from_stride + col]));
  }
}

// Several threads may add to the same sum at once.
inline void add_exactly(ExactSum& sum, float value) {
  const ExactSum::Term term = ExactSum::split(value);
  __atomic_fetch_add(&sum.bins[term.bin], term.mantissa, __ATOMIC_RELAXED);
}

}  // namespace cpu
