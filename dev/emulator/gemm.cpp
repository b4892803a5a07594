// A small blocked GEMM. Both inputs are converted to fp32 panels, so one inner loop serves every type and transpose.
// Each element is summed in fp32 in the order of k, wherever it lies in the matrix.
#include "dev/emulator/gemm.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

#include "dev/emulator/bfloat16.h"

namespace emulator {
namespace {

// The sums of a tile fill 8 of the 16 vector registers that every x86-64 has.
constexpr int tile_rows = 8;
constexpr int tile_columns = 4;
using Quad = float __attribute__((vector_size(16)));
using Tile = std::array<std::array<Quad, tile_rows / 4>, tile_columns>;

// TF32 keeps 10 bits of the mantissa.
float round_to_tf32(float value) {
  return std::isnan(value) ? value : std::bit_cast<float>((std::bit_cast<uint32_t>(value) + 0x1000) & ~0x1FFFU);
}

// Regroups `lines` lines of k elements as (ceil(lines / width), k, width), padded with zeros.
template <int width, class Input>
std::vector<float> pack(const Input* source, int64_t lines, int64_t k, int64_t ld, bool lines_are_columns, bool tf32) {
  const int64_t line_stride = lines_are_columns ? ld : 1;
  const int64_t k_stride = lines_are_columns ? 1 : ld;
  std::vector<float> panels((lines + width - 1) / width * width * k);
  for (int64_t first = 0; first < lines; first += width) {
    const int64_t present = std::min<int64_t>(width, lines - first);
    for (int64_t p = 0; p < k; ++p) {
      for (int64_t i = 0; i < present; ++i) {
        panels[first * k + p * width + i] = static_cast<float>(source[(first + i) * line_stride + p * k_stride]);
      }
    }
  }
  if (tf32) std::transform(panels.begin(), panels.end(), panels.begin(), round_to_tf32);
  return panels;
}

Tile multiply_panels(const float* a, const float* b, int64_t k) {
  Tile sums{};
  for (int64_t p = 0; p < k; ++p, a += tile_rows, b += tile_columns) {
    Quad upper;
    Quad lower;
    std::memcpy(&upper, a, sizeof upper);
    std::memcpy(&lower, a + 4, sizeof lower);
#pragma GCC unroll 4
    for (int j = 0; j < tile_columns; ++j) {
      sums[j][0] += upper * b[j];
      sums[j][1] += lower * b[j];
    }
  }
  return sums;
}

// The tanh form, which is the one cuBLASLt documents.
float gelu(float x) { return 0.5F * x * (1.0F + std::tanh(0.7978845608F * (x + 0.044715F * x * x * x))); }

template <class Output>
void store(const Problem& problem, const Operands& operands, int64_t i, int64_t j, float sum) {
  float value = operands.alpha * sum;
  if (operands.beta != 0) {
    value += operands.beta * static_cast<float>(static_cast<const Output*>(operands.c)[i + j * problem.c.ld]);
  }
  if (problem.add_bias) value += static_cast<float>(static_cast<const Output*>(operands.bias)[i]);
  if (problem.gelu) {
    static_cast<Output*>(operands.aux)[i + j * problem.aux_ld] = static_cast<Output>(value);
    value = gelu(value);
  }
  static_cast<Output*>(operands.d)[i + j * problem.d.ld] = static_cast<Output>(value);
}

template <class Input, class Output>
void typed_gemm(const Problem& problem, const Operands& operands) {
  const int64_t m = problem.m();
  const int64_t n = problem.n();
  const int64_t k = problem.k();
  const auto a =
      pack<tile_rows>(static_cast<const Input*>(operands.a), m, k, problem.a.ld, problem.transpose_a, problem.tf32);
  const auto b =
      pack<tile_columns>(static_cast<const Input*>(operands.b), n, k, problem.b.ld, !problem.transpose_b, problem.tf32);
  for (int64_t column = 0; column < n; column += tile_columns) {
    for (int64_t row = 0; row < m; row += tile_rows) {
      const Tile sums = multiply_panels(&a[row * k], &b[column * k], k);
      for (int j = 0; j < tile_columns && column + j < n; ++j) {
        for (int i = 0; i < tile_rows && row + i < m; ++i) {
          store<Output>(problem, operands, row + i, column + j, sums[j][i / 4][i % 4]);
        }
      }
    }
  }
}

}  // namespace

void gemm(const Problem& problem, const Operands& operands) {
  if (problem.a.type == CUDA_R_32F) return typed_gemm<float, float>(problem, operands);
  if (problem.d.type == CUDA_R_32F) return typed_gemm<Bfloat16, float>(problem, operands);
  typed_gemm<Bfloat16, Bfloat16>(problem, operands);
}

}  // namespace emulator
