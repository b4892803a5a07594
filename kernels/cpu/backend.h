// What the CPU kernels share: a team of threads, a vectorisable exp, and a single-threaded matmul.
//
// Threads never split a sum. Each kernel cuts its work into tasks by the shape alone, and one thread
// does a whole task, so the number of threads changes who computes a value but never its bits.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels/ops.h"

namespace cpu {

class Team {
 public:
  explicit Team(int threads) : scratch_(threads) {}

  // Calls task(first, count) for each piece of [0, total), `piece` at a time.
  template <class Task>
  void split(i64 total, i64 piece, const Task& task) {
    [[maybe_unused]] const int threads = total > piece ? static_cast<int>(scratch_.size()) : 1;
#pragma omp parallel for schedule(guided) num_threads(threads)
    for (i64 first = 0; first < total; first += piece) task(first, std::min(piece, total - first));
  }

  template <class Task>
  void each(i64 total, const Task& task) {
    split(total, 1, [&](i64 index, i64) { task(index); });
  }

  // The calling thread's own floats, aligned alike for every thread. They grow in the first step only.
  float* scratch(i64 count);

 private:
  std::vector<std::vector<float>> scratch_;
};

// exp(x) for x <= 0, within 2 units in the last place, in arithmetic that the compiler can vectorise.
// Results under 1e-26 become 0: they vanish in any softmax, and would breed slow subnormal numbers.
inline float exp_nonpositive(float x) {
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
  constexpr float rounder = 0x1.8p23F;
  const float shifted = x * 1.44269504F + rounder;
  const float n = shifted - rounder;
  const float r = (x - n * 0.693359375F) + n * 2.12194440e-4F;  // ln 2 in two parts; the first product is exact.
  const float tail = 1.F / 24 + r * (1.F / 120 + r * (1.F / 720 + r * (1.F / 5040)));
  const float taylor = 1 + r * (1 + r * (1.F / 2 + r * (1.F / 6 + r * tail)));
  const float power = same_bits<float>((same_bits<std::uint32_t>(shifted) + 127) << 23);
  return x < -60 ? 0 : taylor * power;
}

// Safe to call from several threads at once.
inline void add_exactly(ExactSum& sum, float value) {
  const ExactSum::Term term = ExactSum::split(value);
  __atomic_fetch_add(&sum.bins[term.bin], term.mantissa, __ATOMIC_RELAXED);
}

// Copies a block of rows, converting between fp32 and bf16.
template <class To, class From>
void convert(To* to, i64 to_stride, const From* from, i64 from_stride, i64 rows, i64 cols) {
  for (i64 row = 0; row < rows; ++row) {
#pragma omp simd
    for (i64 col = 0; col < cols; ++col) to[row * to_stride + col] = narrow<To>(widen(from[row * from_stride + col]));
  }
}

// A factor of a matrix product: row-major storage, read as it is or transposed.
template <class T>
struct Factor {
  const T* data;
  i64 stride;
  bool transposed = false;

  // The part of the factor, as the product sees it, from (row, col) on.
  Factor from(i64 row, i64 col) const {
    return {data + (transposed ? col * stride + row : row * stride + col), stride, transposed};
  }
};

// c (m, n) = a (m, k) * b (k, n), added to c or not, on the calling thread.
struct Product {
  i64 m, n, k;
  bool add = false;
};
void gemm(float* c, i64 c_stride, Factor<float> a, Factor<float> b, Product product);

void run(Team& team, const Embedding& op);
void run(Team& team, const EmbeddingBackward& op);
void run(Team& team, const LayerNorm& op);
void run(Team& team, const LayerNormBackward& op);
void run(Team& team, const Linear& op);
void run(Team& team, const LinearBackward& op);
void run(Team& team, const Gelu& op);
void run(Team& team, const GeluBackward& op);
void run(Team& team, const Attention& op);
void run(Team& team, const AttentionBackward& op);
void run(Team& team, const CrossEntropy& op);
void run(Team& team, const AddGradients& op);
void run(Team& team, const SumSquares& op);
void run(Team& team, const ClipScale& op);
void run(Team& team, const AdamW& op);

// sums[col] += the sum of term(row, col) over the rows, in the order of the rows.
template <class T, class Term>
void add_column_sums(Team& team, T* sums, i64 rows, i64 cols, const Term& term) {
  constexpr i64 width = 128;
  team.split(cols, width, [&](i64 first, i64 count) {
    float partial[width] = {};
    for (i64 row = 0; row < rows; ++row) {
#pragma omp simd
      for (i64 i = 0; i < count; ++i) partial[i] += term(row, first + i);
    }
    for (i64 i = 0; i < count; ++i) sums[first + i] = narrow<T>(widen(sums[first + i]) + partial[i]);
  });
}

}  // namespace cpu
