// Matrix products through cuBLASLt. They are two thirds of a training step's time.
//
// cuBLASLt is column-major, and a row-major matrix read as column-major is its transpose. So the row-major out = a * b
// is asked for as transpose(out) = transpose(b) * transpose(a): nothing is copied, and the two factors swap places.
//
// cuBLASLt has many kernels for each product, which give different last bits. We take the first that its heuristic
// suggests, because choosing by timing would let ranks and runs differ.
#include "kernels/cuda/matmul.h"

static const char* failure_text(cublasStatus_t status) { return cublasLtGetStatusString(status); }

namespace gpu {
namespace {

using Preference = Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy>;

Layout layout_of(const Columns& matrix) {
  return make_owned<Layout>("a matrix layout", cublasLtMatrixLayoutCreate,
                            matrix.top.type == Type::bf16 ? CUDA_R_16BF : CUDA_R_32F, matrix.cols, matrix.rows,
                            matrix.stride);
}

// The largest power of two, up to 256, that divides the address. The heuristic never sees the matrices' addresses, and
// would pick a kernel that needs 256 unless it is told less.
std::uint32_t alignment_of(const Tensor& tensor) {
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.data) | 256;
  return static_cast<std::uint32_t>(address & (~address + 1));
}

template <class Value>
void set(const Description& description, cublasLtMatmulDescAttributes_t attribute, const Value& value) {
  CHECK(cublasLtMatmulDescSetAttribute(description.get(), attribute, &value, sizeof(Value)));
}

template <class Value>
void set(const Preference& preference, cublasLtMatmulPreferenceAttributes_t attribute, const Value& value) {
  CHECK(cublasLtMatmulPreferenceSetAttribute(preference.get(), attribute, &value, sizeof(Value)));
}

// An epilogue is extra work that the kernel does on the product just before it stores it.
void set_epilogue_pointers(const Description& description, const Product& product) {
  if (product.bias) set(description, CUBLASLT_MATMUL_DESC_BIAS_POINTER, product.bias.data);
  if (product.before_gelu) set(description, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, product.before_gelu.data);
}

}  // namespace

std::optional<Matmul::Plan> Matmul::make_plan(const Product& product) const {
  auto description = make_owned<Description>("a matmul", cublasLtMatmulDescCreate, CUBLAS_COMPUTE_32F, CUDA_R_32F);
  set(description, CUBLASLT_MATMUL_DESC_TRANSA, product.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N);
  set(description, CUBLASLT_MATMUL_DESC_TRANSB, product.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (product.before_gelu) {
    set(description, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_GELU_AUX_BIAS);
    set(description, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, product.before_gelu.cols);
  } else if (product.bias) {
    set(description, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
  }
  set_epilogue_pointers(description, product);  // The heuristic does look at these.

  const auto preference = make_owned<Preference>("a matmul preference", cublasLtMatmulPreferenceCreate);
  set(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, static_cast<u64>(matmul_workspace));
  // Some kernels split the inner dimension among blocks. They must keep their partial sums in fp32, not in bf16.
  set(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(product.b.top));
  set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(product.a.top));
  set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(product.out.top));
  set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(product.out.top));

  Layout a = layout_of(product.a), b = layout_of(product.b), out = layout_of(product.out);
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      handle_.get(), description.get(), b.get(), a.get(), out.get(), out.get(), preference.get(), 1, &best, &found);
  if (status != CUBLAS_STATUS_SUCCESS || found == 0 || best.state != CUBLAS_STATUS_SUCCESS) return {};
  return Plan{std::move(description), std::move(a), std::move(b), std::move(out), best.algo};
}

bool Matmul::try_run(const Context& context, const Product& product) {
  // The key is everything that the choice of kernel depends on.
  const auto [entry, is_new] = plans_.try_emplace(
      {static_cast<i64>(product.out.top.type), product.a.rows, product.a.cols, product.b.rows, product.b.cols,
       product.transpose_a, product.transpose_b, product.bias ? alignment_of(product.bias) : 0,
       product.before_gelu ? alignment_of(product.before_gelu) : 0, alignment_of(product.a.top),
       alignment_of(product.b.top), alignment_of(product.out.top), product.a.stride, product.b.stride,
       product.out.stride, product.add});
  if (is_new) entry->second = make_plan(product);
  const std::optional<Plan>& plan = entry->second;
  if (!plan) return false;

  set_epilogue_pointers(plan->description, product);
  void* const out = product.out.top.data;
  const float alpha = product.scale, beta = product.add ? 1 : 0;
  CHECK(cublasLtMatmul(handle_.get(), plan->description.get(), &alpha, product.b.top.data, plan->b.get(),
                       product.a.top.data, plan->a.get(), &beta, out, plan->out.get(), out, plan->out.get(),
                       &plan->algorithm, context.scratch(matmul_workspace / 4).data, matmul_workspace, context.stream));
  return true;
}

void Matmul::run(const Context& context, const Product& product) {
  if (try_run(context, product)) return;
  throw Error("cuBLASLt has no kernel for the product of (", product.a.rows, ", ", product.a.cols, ") and (",
              product.b.rows, ", ", product.b.cols, ") matrices in ",
              product.out.top.type == Type::bf16 ? "bf16" : "fp32",
              ". Try a --width and a --seq-len that are multiples of 8, or --precision fp32.");
}

}  // namespace gpu
