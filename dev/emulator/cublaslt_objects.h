// What lies behind cuBLASLt's opaque handles, and the frame of its entry points.
#pragma once

#include <cublasLt.h>

#include <array>

#include "dev/emulator/device.h"
#include "dev/emulator/gemm.h"
#include "dev/emulator/handles.h"
#include "dev/emulator/refusal.h"

namespace emulator {

struct LibraryContext {
  int device = current_device();
};

// Members have the types and defaults that cublasLt.h gives the attributes.
struct MatmulDescription {
  cublasComputeType_t compute_type;
  int32_t transa = CUBLAS_OP_N;
  int32_t transb = CUBLAS_OP_N;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void* bias = nullptr;
  void* aux = nullptr;
  int64_t aux_ld = 0;
};

struct Preference {
  uint64_t max_workspace_bytes = 0;
  uint32_t reduction_schemes = CUBLASLT_REDUCTION_SCHEME_MASK;
  std::array<uint32_t, 4> alignment = {256, 256, 256, 256};  // Of A, B, C and D.
};

struct CublasObjects {
  Handles<cublasLtHandle_t, LibraryContext, CUBLAS_STATUS_NOT_INITIALIZED> contexts{"handle"};
  Handles<cublasLtMatmulDesc_t, MatmulDescription, CUBLAS_STATUS_INVALID_VALUE> descriptions{"matmul descriptor"};
  Handles<cublasLtMatrixLayout_t, Layout, CUBLAS_STATUS_INVALID_VALUE> layouts{"matrix layout"};
  Handles<cublasLtMatmulPreference_t, Preference, CUBLAS_STATUS_INVALID_VALUE> preferences{"preference"};
};
CublasObjects& cublas_objects();

template <class Body>
cublasStatus_t cublas_call(const char* name, const Body& body) {
  try {
    body();
    return CUBLAS_STATUS_SUCCESS;
  } catch (const Refusal<cublasStatus_t>& refusal) {
    report(text(name, ": ", refusal.cause));
    return refusal.status;
  } catch (const Refusal<cudaError_t>& refusal) {
    report(text(name, ": ", refusal.cause));
    if (refusal.status == cudaErrorNoDevice) return CUBLAS_STATUS_NOT_INITIALIZED;
    return refusal.status == cudaErrorInvalidValue ? CUBLAS_STATUS_INVALID_VALUE : CUBLAS_STATUS_EXECUTION_FAILED;
  }
}

}  // namespace emulator
