// cuBLASLt's heuristic and matmul. The heuristic returns the most demanding algorithm that the preference allows: it
// needs all the alignment and workspace that were promised, and fits only the problem it was chosen for.
#include <algorithm>
#include <climits>
#include <cstring>
#include <vector>

#include "dev/emulator/control.h"
#include "dev/emulator/cublaslt_objects.h"
#include "dev/emulator/memory.h"
#include "dev/emulator/queue.h"

namespace emulator {
namespace {

constexpr auto invalid = CUBLAS_STATUS_INVALID_VALUE;
constexpr auto unsupported = CUBLAS_STATUS_NOT_SUPPORTED;

struct Algorithm {
  Problem problem;
  Preference preference;
  size_t bias_alignment;
  size_t aux_alignment;
};

// A cublasLtMatmulAlgo_t holds one of these handles in its first word. The API has no call that would release it.
auto& algorithms() {
  static auto& instance = *new Handles<uint64_t, Algorithm, invalid>("algorithm");
  return instance;
}

// The heuristic reads alignment off the bias and aux pointers. No GPU load is wider than 16 bytes.
size_t observed_alignment(const void* pointer) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(pointer) | 16;
  return address & -address;
}

Algorithm choose(const Problem& problem, const MatmulDescription& matmul, const Preference& preference) {
  return {problem, preference, observed_alignment(matmul.bias), observed_alignment(matmul.aux)};
}

Layout find_layout(const char* name, cublasLtMatrixLayout_t handle) {
  const Layout layout = *cublas_objects().layouts.find(handle);
  require(layout.rows > 0 && layout.columns > 0, invalid, name, " is ", layout.rows, " x ", layout.columns);
  require(layout.ld >= layout.rows, invalid, name, " has ld ", layout.ld, ", less than its ", layout.rows, " rows");
  require(layout.ld <= INT_MAX && layout.columns <= INT_MAX, unsupported, name, " has a dimension beyond 32 bits");
  return layout;
}

Problem describe(cublasLtHandle_t handle, const MatmulDescription& matmul, cublasLtMatrixLayout_t a,
                 cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d) {
  require_usable_runtime();
  require(cublas_objects().contexts.find(handle)->device == current_device(), invalid,
          "the handle was created on another device");
  Problem p{};
  p.a = find_layout("A", a);
  p.b = find_layout("B", b);
  p.c = find_layout("C", c);
  p.d = find_layout("D", d);
  p.transpose_a = matmul.transa == CUBLAS_OP_T;
  p.transpose_b = matmul.transb == CUBLAS_OP_T;
  p.tf32 = matmul.compute_type == CUBLAS_COMPUTE_32F_FAST_TF32;
  p.add_bias = matmul.epilogue != CUBLASLT_EPILOGUE_DEFAULT;
  p.gelu = matmul.epilogue == CUBLASLT_EPILOGUE_GELU_AUX_BIAS;
  p.aux_ld = p.gelu ? matmul.aux_ld : 0;

  const int64_t b_rows = p.transpose_b ? p.b.columns : p.b.rows;
  require(b_rows == p.k(), invalid, "op(A) has ", p.k(), " columns but op(B) has ", b_rows, " rows");
  for (const Layout& out : {p.c, p.d}) {
    require(out.rows == p.m() && out.columns == p.n(), invalid, "C and D must be ", p.m(), " x ", p.n(), ", not ",
            out.rows, " x ", out.columns);
  }
  require(p.a.type == p.b.type && p.c.type == p.d.type, unsupported, "A and B must share a type, and so must C and D");
  require(p.a.type == CUDA_R_16BF || p.d.type == CUDA_R_32F, unsupported, "fp32 inputs need an fp32 output");
  require(!p.tf32 || p.a.type == CUDA_R_32F, unsupported, "TF32 compute needs fp32 inputs");
  require(!p.gelu || (p.aux_ld % 8 == 0 && p.aux_ld >= p.m() && p.aux_ld <= INT_MAX), invalid, "the aux ld ", p.aux_ld,
          " must be a multiple of 8 and at least ", p.m());
  return p;
}

// The bytes that an operand occupies: `columns` runs of `run` bytes, `stride` apart.
struct Footprint {
  const char* name;
  const char* start;
  size_t run;
  size_t stride;
  size_t columns;
  bool written;

  size_t extent() const { return (columns - 1) * stride + run; }
};

Footprint require_matrix(const char* name, const void* pointer, const Layout& layout, size_t promised, bool written) {
  const size_t element = layout.element_bytes();
  const Footprint footprint{name,
                            static_cast<const char*>(pointer),
                            layout.rows * element,
                            layout.ld * element,
                            static_cast<size_t>(layout.columns),
                            written};
  require_device_range(name, pointer, footprint.extent());
  const size_t alignment = std::max(promised, element);
  require(reinterpret_cast<uintptr_t>(pointer) % alignment == 0, unsupported, name, " is not aligned to the ",
          alignment, " bytes that the algorithm was chosen for");
  return footprint;
}

// Exact, because two matrices may interleave in one buffer without sharing an element.
bool overlap(const Footprint& x, const Footprint& y) {
  const Range whole(y.start, y.extent());
  if (!Range(x.start, x.extent()).overlaps(whole)) return false;
  for (size_t column = 0; column < x.columns; ++column) {
    const Range run(x.start + column * x.stride, x.run);
    if (!run.overlaps(whole)) continue;
    // The first run of y that ends after this one begins.
    const size_t first = run.begin < whole.begin + y.run ? 0 : (run.begin - whole.begin - y.run) / y.stride + 1;
    if (run.overlaps(Range(y.start + first * y.stride, y.run))) return true;
  }
  return false;
}

void require_memory(const Algorithm& algorithm, const Operands& operands, void* workspace, size_t workspace_bytes) {
  const Problem& p = algorithm.problem;
  const auto& alignment = algorithm.preference.alignment;
  std::vector<Footprint> used = {require_matrix("A", operands.a, p.a, alignment[0], false),
                                 require_matrix("B", operands.b, p.b, alignment[1], false),
                                 require_matrix("D", operands.d, p.d, alignment[3], true)};
  if (operands.c != nullptr || operands.beta != 0) {
    const Footprint c = require_matrix("C", operands.c, p.c, alignment[2], false);
    if (operands.c != operands.d) used.push_back(c);
    require(operands.c != operands.d || p.c == p.d, invalid, "C and D are one pointer with two layouts");
  }
  if (p.add_bias) {
    used.push_back(
        require_matrix("the bias", operands.bias, {p.d.type, p.m(), 1, p.m()}, algorithm.bias_alignment, false));
  }
  if (p.gelu) {
    used.push_back(require_matrix("the aux buffer", operands.aux, {p.d.type, p.m(), p.n(), p.aux_ld},
                                  algorithm.aux_alignment, true));
  }
  require(workspace_bytes >= algorithm.preference.max_workspace_bytes, invalid, "the workspace has ", workspace_bytes,
          " bytes but the algorithm needs ", algorithm.preference.max_workspace_bytes);
  if (workspace_bytes > 0) {
    require_device_range("the workspace", workspace, workspace_bytes);
    require(reinterpret_cast<uintptr_t>(workspace) % 256 == 0, invalid, "the workspace is not aligned to 256 bytes");
    used.push_back({"the workspace", static_cast<char*>(workspace), workspace_bytes, workspace_bytes, 1, true});
  }
  for (const Footprint& x : used) {
    for (const Footprint& y : used) {
      require(&x == &y || !x.written || !overlap(x, y), invalid, x.name, " overlaps ", y.name);
    }
  }
}

// Only the two ends: filling tens of megabytes would take far longer than a small matmul.
void scribble(void* workspace, size_t bytes) {
  if (bytes == 0) return;
  const size_t end = std::min<size_t>(bytes, 16 << 10);
  std::memset(workspace, poison_byte, end);
  std::memset(static_cast<char*>(workspace) + bytes - end, poison_byte, end);
}

float read_scale(const char* name, const void* pointer) {
  require(require_range(name, pointer, sizeof(float)) != Space::device, invalid, name,
          " is a device pointer where a host pointer is due");
  return *static_cast<const float*>(pointer);
}

}  // namespace
}  // namespace emulator

using namespace emulator;

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t description,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int requested,
                                              cublasLtMatmulHeuristicResult_t results[], int* returned) {
  return cublas_call(__func__, [&] {
    require(requested > 0 && results != nullptr && returned != nullptr, invalid, "there is no room for a result");
    *returned = 0;
    const auto matmul = cublas_objects().descriptions.find(description);
    const Algorithm algorithm =
        choose(describe(handle, *matmul, a, b, c, d), *matmul, *cublas_objects().preferences.find(preference));
    results[0] = {};
    results[0].algo.data[0] = algorithms().add(std::make_shared<Algorithm>(algorithm));
    results[0].workspaceSize = algorithm.preference.max_workspace_bytes;
    results[0].state = CUBLAS_STATUS_SUCCESS;
    results[0].wavesCount = 1;
    *returned = 1;
  });
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t description, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
                              cublasLtMatrixLayout_t c_layout, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algo, void* workspace, size_t workspace_bytes,
                              cudaStream_t stream) {
  return cublas_call(__func__, [&] {
    const auto matmul = cublas_objects().descriptions.find(description);
    const Problem problem = describe(handle, *matmul, a_layout, b_layout, c_layout, d_layout);
    // Without an algorithm the library asks the heuristic itself, with default preferences.
    const Algorithm algorithm = algo != nullptr ? *algorithms().find(algo->data[0]) : choose(problem, *matmul, {});
    require(algorithm.problem == problem, unsupported, "the algorithm was chosen for another problem");
    const Operands operands{
        read_scale("alpha", alpha), read_scale("beta", beta), a, b, c, d, matmul->bias, matmul->aux};
    require_memory(algorithm, operands, workspace, workspace_bytes);
    const StreamPointer queue = find_stream_on_current_device(stream);
    ++counts().matmuls;
    if (dry_run()) return;
    enqueue_on_device(queue, [=] {
      scribble(workspace, workspace_bytes);
      gemm(problem, operands);
    });
  });
}
