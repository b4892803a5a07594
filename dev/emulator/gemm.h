// The arithmetic of cublasLtMatmul: D = epilogue(alpha op(A) op(B) + beta C), on column-major matrices.
#pragma once

#include <library_types.h>

#include <cstddef>
#include <cstdint>

namespace emulator {

// The stored shape, before any transpose. Element (i, j) is at i + j * ld.
struct Layout {
  cudaDataType type;
  int64_t rows;
  int64_t columns;
  int64_t ld;

  size_t element_bytes() const { return type == CUDA_R_32F ? 4 : 2; }
  bool operator==(const Layout&) const = default;
};

// Everything that the choice of an algorithm depends on, pointers aside.
struct Problem {
  Layout a, b, c, d;
  bool transpose_a, transpose_b;
  bool tf32;
  bool add_bias;
  bool gelu;  // Also stores its input in `aux`.
  int64_t aux_ld;

  int64_t m() const { return transpose_a ? a.columns : a.rows; }
  int64_t n() const { return transpose_b ? b.rows : b.columns; }
  int64_t k() const { return transpose_a ? a.rows : a.columns; }
  bool operator==(const Problem&) const = default;
};

struct Operands {
  float alpha, beta;
  const void* a;
  const void* b;
  const void* c;  // Not read if beta is 0.
  void* d;
  const void* bias;  // (m), of D's type.
  void* aux;         // (m, n), of D's type.
};

void gemm(const Problem& problem, const Operands& operands);

}  // namespace emulator
