// Matrix products through cuBLASLt, in the row-major terms that the rest of the program uses.
#pragma once

#include <cublasLt.h>

#include <array>
#include <map>
#include <optional>

#include "kernels/cuda/backend.h"

namespace gpu {

using Description = Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy>;
using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

// out = scale * a * b (+ bias) (+ out), where a factor may be read transposed.
struct Product {
  Columns out, a, b;
  bool transpose_a = false, transpose_b = false;
  bool add = false;
  float scale = 1;
  Tensor bias = {};
  Tensor before_gelu = {};  // If given, it receives the result, and `out` the GELU of that.
};

// Choosing a kernel takes cuBLASLt far longer than launching one, so the choice for each kind of product is kept.
class Matmul {
 public:
  // Returns false, having done nothing, if cuBLASLt has no kernel for this product.
  bool try_run(const Context& context, const Product& product);
  void run(const Context& context, const Product& product);

 private:
  struct Plan {
    Description description;
    Layout a, b, out;
    cublasLtMatmulAlgo_t algorithm;
  };
  std::optional<Plan> make_plan(const Product& product) const;

  Owned<cublasLtHandle_t, cublasLtDestroy> handle_ = make_owned<decltype(handle_)>("cuBLASLt", cublasLtCreate);
  std::map<std::array<i64, 16>, std::optional<Plan>> plans_;
};

}  // namespace gpu
