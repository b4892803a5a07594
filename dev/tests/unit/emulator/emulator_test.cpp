// Shows, in one process, that the emulator computes rightly and that it refuses or exposes the mistakes it exists to
// find. Compile it with the prelude, like a .cu file. What needs two ranks is in nccl_test.cpp.
#include <cublasLt.h>
#include <cuda_bf16.h>
#include <nccl.h>

#include <cmath>
#include <cstring>
#include <set>
#include <thread>

#include "dev/emulator/prelude.h"
#include "dev/tests/unit/emulator/support.h"

namespace emulator {
namespace {

using Floats = std::vector<float>;
constexpr unsigned all_lanes = 0xFFFFFFFF;

template <class Body>
__global__ void __launch_bounds__(1024) call_body(Body body) {
  body();
}

__global__ void store(float* __restrict__ out, int64_t index, float value) { out[index] = value; }

class Emulator : public TwoStreams {
 protected:
  template <class Kernel, class... Arguments>
  static cudaError_t start(cudaStream_t stream, dim3 grid, dim3 block, Kernel kernel, Arguments... arguments) {
    const cudaLaunchConfig_t config{grid, block, 0, stream, nullptr, 0};
    return cudaLaunchKernelEx(&config, kernel, arguments...);
  }

  template <class Body>
  void run(dim3 grid, dim3 block, Body body) {
    EXPECT_OK(start(first, grid, block, call_body<Body>, body));
    EXPECT_OK(cudaStreamSynchronize(first));
  }
};

// ---- Kernels ----

TEST_F(Emulator, RunsEveryThreadOnceInASeededOrder) {
  constexpr int threads = 2 * 3 * 2 * 5 * 4 * 3;
  int* order = allocate<int>(threads + 1);
  const auto order_under = [&](int seed) {
    set_seed(seed);
    EXPECT_OK(cudaMemsetAsync(order, 0, (threads + 1) * sizeof(int), first));
    run({2, 3, 2}, {5, 4, 3}, [=] {
      const unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
      const unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
      order[atomicAdd(order + threads, 1)] = block * 60 + thread;
    });
    return download(order, threads);
  };
  const auto seen = order_under(3);
  EXPECT_EQ(seen, order_under(3));
  EXPECT_NE(seen, order_under(6));
  EXPECT_EQ(std::set(seen.begin(), seen.end()).size(), threads);
  EXPECT_EQ(*std::max_element(seen.begin(), seen.end()), threads - 1);
}

// Two block-wide sums through one shared array. Barrier 1 guards its reads, barrier 2 its reuse.
template <int omitted>
__global__ void sum_twice(float* out) {
  __shared__ float partial[32];
  float total = 0;
  for (int round = 1; round <= 2; ++round) {
    auto value = static_cast<float>(round);
    for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(all_lanes, value, step);
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
    if (omitted != 1) __syncthreads();
    for (unsigned warp = 0; warp < blockDim.x / 32; ++warp) total += partial[warp];
    if (omitted != 2) __syncthreads();
  }
  out[blockIdx.x * blockDim.x + threadIdx.x] = total;
}

TEST_F(Emulator, ExposesEachMissingSyncthreads) {
  float* out = allocate(4096);
  for (int seed = 0; seed < 6; ++seed) {
    set_seed(seed);
    for (const int block : {64, 1024}) {
      const auto is_right = [&](auto kernel) {
        EXPECT_OK(start(first, 4, block, kernel, out));
        return download(out, 4 * block) == Floats(4 * block, 3.0F * block);
      };
      EXPECT_TRUE(is_right(sum_twice<0>));
      EXPECT_FALSE(is_right(sum_twice<1>));
      EXPECT_FALSE(is_right(sum_twice<2>));
    }
  }
}

TEST_F(Emulator, PoisonsSharedMemoryButNotTheProgramsThreadLocals) {
  thread_local volatile int ours = 7;
  float* out = allocate(8);
  run(8, 1, [=] {
    __shared__ float kept;
    out[blockIdx.x] = kept;
    kept = 1;
    __syncthreads();
  });
  for (const float value : download(out, 8)) EXPECT_TRUE(std::isnan(value));
  EXPECT_EQ(ours, 7);
}

TEST_F(Emulator, ShufflesWithinSegments) {
  int* out = allocate<int>(4 * 64);
  run(1, 64, [=] {
    const int id = threadIdx.x;
    out[id] = __shfl_sync(all_lanes, id, 11, 8);
    out[64 + id] = __shfl_down_sync(all_lanes, id, 3, 16);
    out[128 + id] = __shfl_xor_sync(all_lanes, id, 8, 8);
    out[192 + id] = __shfl_xor_sync(id % 32 < 16 ? 0xFFFF : 0xFFFF0000, id, 1);
  });
  const auto seen = download(out, 4 * 64);
  for (int id = 0; id < 64; ++id) {
    EXPECT_EQ(seen[id], id / 8 * 8 + 3);
    EXPECT_EQ(seen[64 + id], id % 16 < 13 ? id + 3 : id);
    EXPECT_EQ(seen[128 + id], id & ~8);  // An earlier segment can be read, a later one cannot.
    EXPECT_EQ(seen[192 + id], id ^ 1);
  }
}

TEST_F(Emulator, SyncwarpOrdersTheLanesThatRemain) {
  float* out = allocate(20);
  run(1, 30, [=] {
    __shared__ float ones[20];
    if (threadIdx.x >= 20) return;
    ones[threadIdx.x] = 1;
    __syncwarp();
    out[threadIdx.x] = ones[19 - threadIdx.x];
  });
  EXPECT_EQ(download(out, 20), Floats(20, 1));
}

TEST_F(Emulator, HasTheDeviceFunctions) {
  EXPECT_EQ(rsqrtf(4), 0.5F);
  EXPECT_EQ(__fdividef(1, 4), 0.25F);
  EXPECT_EQ(__fdividef(0x1p127F, 0x1p127F), 0);
  EXPECT_EQ(min(3, -2), -2);
  EXPECT_EQ(max(int64_t{1} << 40, int64_t{2}), int64_t{1} << 40);
  EXPECT_EQ(max(NAN, 2.0F), 2);
  auto* sum = upload<unsigned long long>({0});
  run(3, 50, [=] { atomicAdd(sum, 1ULL << 32); });
  EXPECT_EQ(download(sum, 1)[0], 150ULL << 32);
}

__global__ void exit_before_barrier() {
  if (threadIdx.x != 5) __syncthreads();
}

__global__ void two_barriers() {
  if (threadIdx.x < 32) __syncthreads();
  if (threadIdx.x >= 32) __syncthreads();
}

__global__ void exit_before_shuffle() {
  if (threadIdx.x != 5) __shfl_down_sync(all_lanes, 1.0F, 1);
}

__global__ void shuffle_against_barrier() {
  if (threadIdx.x != 5) __shfl_sync(all_lanes, 1, 0);
  __syncthreads();
}

TEST_F(Emulator, ReportsDivergence) {
  const auto finish = [&](auto kernel) {
    start(first, 1, 64, kernel);
    cudaDeviceSynchronize();
  };
  EXPECT_DEATH(finish(exit_before_barrier), "emulator: .*divergent barrier: 1 of 64");
  EXPECT_DEATH(finish(two_barriers), "emulator: .*divergent barrier: other threads wait");
  EXPECT_DEATH(finish(exit_before_shuffle), "emulator: .*lanes 0x20, which have exited");
  EXPECT_DEATH(finish(shuffle_against_barrier), "emulator: .*deadlock");
}

TEST_F(Emulator, EnforcesLaunchLimits) {
  float* out = allocate(1);
  const auto refused = cudaErrorInvalidConfiguration;
  for (const dim3 grid : {dim3(0), dim3(1U << 31), dim3(1, 65536), dim3(1, 1, 65536), dim3(1, 0)}) {
    EXPECT_REFUSED(start(first, grid, 1, store, out, 0, 1), refused, "the grid");
  }
  for (const dim3 block : {dim3(0), dim3(1025), dim3(1, 1, 65), dim3(64, 32)}) {
    EXPECT_REFUSED(start(first, 1, block, store, out, 0, 1), refused, "block");
  }
  EXPECT_EQ(cudaGetLastError(), refused);
  EXPECT_OK(cudaGetLastError());
  EXPECT_STREQ(cudaGetErrorName(refused), "cudaErrorInvalidConfiguration");
  const cudaLaunchConfig_t dynamic{1, 1, 16, first, nullptr, 0};
  EXPECT_REFUSED(cudaLaunchKernelEx(&dynamic, store, out, 0, 1), cudaErrorNotSupported, "dynamic shared");
  EXPECT_REFUSED(start(nullptr, 1, 1, store, out, 0, 1), cudaErrorInvalidResourceHandle, "default stream");
}

TEST_F(Emulator, RefusesKernelArgumentsOutsideDeviceMemory) {
  float on_stack = 0;
  float* pinned = allocate_pinned(1);
  float* freed = nullptr;
  EXPECT_OK(cudaMalloc(&freed, 4));
  EXPECT_OK(cudaFree(freed));
  EXPECT_REFUSED(start(first, 1, 1, store, &on_stack, 0, 1), cudaErrorInvalidValue, "argument 1 is a host pointer");
  EXPECT_REFUSED(start(first, 1, 1, store, freed, 0, 1), cudaErrorInvalidValue, "freed");
  struct Functor {
    char tag;
    float* pointer;
    void operator()() const {}
  };
  EXPECT_REFUSED(start(first, 1, 1, call_body<Functor>, Functor{0, pinned}), cudaErrorInvalidValue, "host pointer");
  EXPECT_REFUSED(start(first, 1, 1, call_body<Functor>, Functor{0, freed}), cudaErrorInvalidValue, "freed");
  Functor stale_padding{0, nullptr};
  std::memcpy(&stale_padding, &pinned, sizeof pinned);
  EXPECT_OK(start(first, 1, 1, call_body<Functor>, stale_padding));
}

// ---- Devices and memory ----

TEST_F(Emulator, HasAsManyDevicesAsAskedFor) {
  int count = 0;
  set_device_count(0);
  EXPECT_EQ(cudaGetDeviceCount(&count), cudaErrorNoDevice);
  set_device_count(2);
  EXPECT_OK(cudaGetDeviceCount(&count));
  EXPECT_EQ(count, 2);
  cudaDeviceProp properties;
  EXPECT_OK(cudaGetDeviceProperties(&properties, 1));
  EXPECT_STREQ(properties.name, "Emulated GPU");
  char ids[2][13];
  for (const int device : {0, 1}) EXPECT_OK(cudaDeviceGetPCIBusId(ids[device], 13, device));
  EXPECT_STRNE(ids[0], ids[1]);
  EXPECT_REFUSED(cudaSetDevice(2), cudaErrorInvalidDevice, "no device 2");

  EXPECT_OK(cudaSetDevice(1));
  float* elsewhere = allocate(1);
  EXPECT_REFUSED(cudaMemsetAsync(elsewhere, 0, 4, first), cudaErrorInvalidResourceHandle, "stream is on device 0");
  EXPECT_OK(cudaSetDevice(0));
  EXPECT_REFUSED(cudaMemsetAsync(elsewhere, 0, 4, first), cudaErrorInvalidValue, "is on device 1");
  set_device_count(1);
}

TEST_F(Emulator, AllocatesAlignedPoisonUpToTheDevicesSize) {
  float* buffer = allocate(3);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(buffer) % 256, 0);
  for (const float value : download(buffer, 3)) EXPECT_TRUE(std::isnan(value));
  size_t free = 0;
  size_t total = 0;
  EXPECT_OK(cudaMemGetInfo(&free, &total));
  EXPECT_EQ(free, total - 12);
  void* more = nullptr;
  EXPECT_REFUSED(cudaMalloc(&more, free + 1), cudaErrorMemoryAllocation, "free");
  EXPECT_REFUSED(cudaFree(buffer + 1), cudaErrorInvalidValue, "not the start");
  EXPECT_REFUSED(cudaFreeHost(buffer), cudaErrorInvalidValue, "pinned");
}

TEST_F(Emulator, ReportsStrayAccesses) {
  float* buffer = allocate(10);
  EXPECT_DEATH(run(1, 1, [=] { buffer[10] = buffer[0]; }), "emulator: the guard after");
  EXPECT_DEATH(run(1, 1, [=] { buffer[-1] = 0; }), "emulator: the guard before");
  EXPECT_DEATH(run(1, 1, [=] { buffer[0] = buffer[64]; }), "emulator: access out of bounds: byte 256");
  EXPECT_DEATH(*static_cast<volatile float*>(buffer) = 0, "emulator: host code touched device memory");
}

TEST_F(Emulator, CopiesPinnedMemoryLateAndStagesPageableMemory) {
  float* device = allocate(2);
  float* pinned = allocate_pinned(2);
  float pageable = pinned[0] = 1;
  EXPECT_OK(cudaMemcpyAsync(device, pinned, 4, cudaMemcpyHostToDevice, first));
  EXPECT_OK(cudaMemcpyAsync(device + 1, &pageable, 4, cudaMemcpyDefault, first));
  EXPECT_OK(cudaMemcpyAsync(pinned + 1, device + 1, 4, cudaMemcpyDefault, first));
  pageable = pinned[0] = 2;
  EXPECT_TRUE(std::isnan(pinned[1]));
  EXPECT_EQ(download(device, 2), (Floats{2, 1}));
  EXPECT_EQ(pinned[1], 1);
}

TEST_F(Emulator, RefusesBadCopies) {
  float* device = allocate(8);
  float* pinned = allocate_pinned(4);
  const auto refused = cudaErrorInvalidValue;
  EXPECT_REFUSED(cudaMemcpyAsync(device, device + 1, 8, cudaMemcpyDeviceToDevice, first), refused, "overlap");
  EXPECT_REFUSED(cudaMemcpyAsync(device, pinned, 20, cudaMemcpyDefault, first), refused, "leaves its allocation");
  EXPECT_REFUSED(cudaMemcpyAsync(device, pinned, 4, cudaMemcpyDeviceToHost, first), refused, "direction");
  EXPECT_REFUSED(cudaMemsetAsync(device + 1, 0, 32, first), refused, "leaves its allocation");
  EXPECT_REFUSED(cudaMemsetAsync(pinned, 0, 4, first), refused, "host pointer");
}

TEST_F(Emulator, ValidatesButRunsNothingInADryRun) {
  set_dry_run(true);
  counts() = {};
  constexpr size_t count = size_t{100} << 30;
  float* huge = allocate(count);
  EXPECT_OK(start(first, {2147483647, 65535}, 1024, store, huge, 0, 1));
  EXPECT_OK(cudaMemsetAsync(huge, 0, count * 4, first));
  EXPECT_OK(cudaMemcpyAsync(huge, huge + count / 2, count * 2, cudaMemcpyDefault, first));
  EXPECT_REFUSED(cudaMemsetAsync(huge + 1, 0, count * 4, first), cudaErrorInvalidValue, "leaves its allocation");
  EXPECT_EQ(counts().launches, 1);
  EXPECT_EQ(counts().memsets, 1);
  EXPECT_EQ(counts().copies, 1);
}

// ---- Streams and events ----

TEST_F(Emulator, ExposesAMissingWaitInEitherDirection) {
  const auto reads_right = [&](int seed, cudaStream_t writer, cudaStream_t reader, bool wait) {
    set_seed(seed);
    float* values = allocate(2);
    EXPECT_OK(start(writer, 1, 1, store, values, 0, 5));
    EXPECT_OK(cudaEventRecord(event, writer));
    if (wait) {
      EXPECT_OK(cudaStreamWaitEvent(reader, event));
    }
    EXPECT_OK(cudaMemcpyAsync(values + 1, values, 4, cudaMemcpyDeviceToDevice, reader));
    return download(values, 2)[1] == 5;
  };
  EXPECT_FALSE(reads_right(0, second, first, false));
  EXPECT_FALSE(reads_right(1, first, second, false));
  std::set<bool> at_random;
  for (int seed = 0; seed < 30; ++seed) {
    EXPECT_TRUE(reads_right(seed, first, second, true));
    EXPECT_TRUE(reads_right(seed, second, first, true));
    at_random.insert(reads_right(3 * seed + 2, first, second, false));
  }
  EXPECT_EQ(at_random.size(), 2);
}

void count_call(void* counter) { ++*static_cast<int*>(counter); }

TEST_F(Emulator, RunsOrLeavesTheOtherStreamBySeed) {
  for (const int seed : {0, 1}) {
    set_seed(seed);
    int needed = 0;
    int unneeded = 0;
    EXPECT_OK(cudaLaunchHostFunc(second, count_call, &needed));
    EXPECT_OK(cudaEventRecord(event, second));
    EXPECT_OK(cudaStreamWaitEvent(first, event));
    // The wait is bound to the earlier record.
    EXPECT_OK(cudaLaunchHostFunc(second, count_call, &unneeded));
    EXPECT_OK(cudaEventRecord(event, second));
    EXPECT_OK(cudaStreamSynchronize(first));
    EXPECT_EQ(needed, 1);
    EXPECT_EQ(unneeded, seed);
    EXPECT_OK(cudaDeviceSynchronize());
  }
}

TEST_F(Emulator, ChecksEvents) {
  const auto refused = cudaErrorInvalidResourceHandle;
  float milliseconds = -1;
  EXPECT_OK(cudaEventQuery(event));
  EXPECT_REFUSED(cudaStreamWaitEvent(first, event), refused, "never recorded");
  EXPECT_REFUSED(cudaEventElapsedTime(&milliseconds, event, event), refused, "never recorded");
  EXPECT_OK(cudaMemsetAsync(allocate(1), 0, 4, first));
  EXPECT_OK(cudaEventRecord(event, first));
  EXPECT_EQ(cudaEventElapsedTime(&milliseconds, event, event), cudaErrorNotReady);
  while (cudaStreamQuery(first) == cudaErrorNotReady) continue;
  EXPECT_OK(cudaEventElapsedTime(&milliseconds, event, event));
  EXPECT_EQ(milliseconds, 0);

  cudaEvent_t untimed = nullptr;
  EXPECT_OK(cudaEventCreateWithFlags(&untimed, cudaEventDisableTiming));
  EXPECT_OK(cudaEventRecord(untimed, first));
  EXPECT_REFUSED(cudaEventElapsedTime(&milliseconds, event, untimed), refused, "DisableTiming");
  EXPECT_OK(cudaEventDestroy(untimed));
  EXPECT_REFUSED(cudaEventQuery(untimed), refused, "destroyed");
}

TEST_F(Emulator, RefusesCallsFromAHostFunction) {
  const auto call_cuda = [](void*) { EXPECT_REFUSED(cudaDeviceSynchronize(), cudaErrorNotPermitted, "host function"); };
  EXPECT_OK(cudaLaunchHostFunc(first, call_cuda, nullptr));
}

TEST_F(Emulator, AnotherThreadCanQueryWithoutRunningOrWaiting) {
  const auto watch = [](void* watched) {
    std::thread([&] {
      EXPECT_OK(cudaSetDevice(0));
      for (int i = 0; i < 50; ++i) EXPECT_EQ(cudaEventQuery(static_cast<cudaEvent_t>(watched)), cudaErrorNotReady);
    }).join();
  };
  // Once before anything runs, and once while this thread is stuck in queued work.
  EXPECT_OK(cudaLaunchHostFunc(first, watch, event));
  EXPECT_OK(cudaEventRecord(event, first));
  watch(event);
  EXPECT_OK(cudaEventSynchronize(event));
}

// ---- cuBLASLt ----

// A valid 8 x 8 x 8 product, for a test to change.
struct Matmul {
  struct Matrix {
    void* data = nullptr;
    cudaDataType type = CUDA_R_32F;
    int rows = 8, columns = 8, ld = 8;
  } a, b, c, d;
  cublasOperation_t transa = CUBLAS_OP_N, transb = CUBLAS_OP_N;
  cublasLtEpilogue_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  void* bias = nullptr;
  void* aux = nullptr;
  int64_t aux_ld = 8;
  uint32_t a_alignment = 256;
  void* workspace = nullptr;
  uint64_t workspace_bytes = 0;
  float alpha = 1, beta = 0;
};

cublasStatus_t multiply(const Matmul& m, cudaStream_t stream) {
  cublasLtHandle_t handle = nullptr;
  cublasLtMatmulDesc_t desc = nullptr;
  cublasLtMatmulPreference_t preference = nullptr;
  EXPECT_OK(cublasLtCreate(&handle));
  EXPECT_OK(cublasLtMatmulDescCreate(&desc, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  EXPECT_OK(cublasLtMatmulPreferenceCreate(&preference));
  const auto set = [&](auto key, auto value) {
    EXPECT_OK(cublasLtMatmulDescSetAttribute(desc, key, &value, sizeof value));
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, m.transa);
  set(CUBLASLT_MATMUL_DESC_TRANSB, m.transb);
  set(CUBLASLT_MATMUL_DESC_EPILOGUE, m.epilogue);
  set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, m.bias);
  set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, m.aux);
  set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, m.aux_ld);
  const auto prefer = [&](auto key, auto value) {
    EXPECT_OK(cublasLtMatmulPreferenceSetAttribute(preference, key, &value, sizeof value));
  };
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, m.a_alignment);
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, m.workspace_bytes);
  std::vector<cublasLtMatrixLayout_t> l;
  for (const auto& x : {m.a, m.b, m.c, m.d}) {
    EXPECT_OK(cublasLtMatrixLayoutCreate(&l.emplace_back(), x.type, x.rows, x.columns, x.ld));
  }
  cublasLtMatmulHeuristicResult_t result;
  int found = 0;
  auto status = cublasLtMatmulAlgoGetHeuristic(handle, desc, l[0], l[1], l[2], l[3], preference, 1, &result, &found);
  if (found == 1) {
    status = cublasLtMatmul(handle, desc, &m.alpha, m.a.data, l[0], m.b.data, l[1], &m.beta, m.c.data, l[2], m.d.data,
                            l[3], &result.algo, m.workspace, m.workspace_bytes, stream);
  }
  for (const auto& layout : l) EXPECT_OK(cublasLtMatrixLayoutDestroy(layout));
  EXPECT_OK(cublasLtMatmulPreferenceDestroy(preference));
  EXPECT_OK(cublasLtMatmulDescDestroy(desc));
  EXPECT_OK(cublasLtDestroy(handle));
  return status;
}

class Cublas : public TwoStreams {
 protected:
  // Small integers, so that every sum is exact in both types.
  static float element(int index) { return static_cast<float>(index * 7 % 5 - 2); }

  template <class T>
  Matmul::Matrix matrix(int rows, int columns) {
    const int ld = rows + 3;
    std::vector<T> values(ld * columns);
    for (int i = 0; i < ld * columns; ++i) values[i] = T(element(i));
    return {upload(values), sizeof(T) == 4 ? CUDA_R_32F : CUDA_R_16BF, rows, columns, ld};
  }

  template <class In, class Out>
  void check_product(bool transpose_a, bool transpose_b) {
    constexpr int m = 13, n = 6, k = 5;
    Matmul x;
    x.transa = transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N;
    x.transb = transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N;
    x.a = transpose_a ? matrix<In>(k, m) : matrix<In>(m, k);
    x.b = transpose_b ? matrix<In>(n, k) : matrix<In>(k, n);
    x.c = x.d = matrix<Out>(m, n);
    x.epilogue = CUBLASLT_EPILOGUE_BIAS;
    x.bias = matrix<Out>(m, 1).data;
    x.alpha = 2;
    x.beta = -1;
    EXPECT_OK(multiply(x, first));
    const auto d = download(static_cast<Out*>(x.d.data), x.d.ld * n);
    for (int at = 0; at < x.d.ld * n; ++at) {
      const int i = at % x.d.ld;
      const int j = at / x.d.ld;
      float sum = 0;
      for (int p = 0; p < k; ++p) {
        sum += element(transpose_a ? p + i * x.a.ld : i + p * x.a.ld) *
               element(transpose_b ? j + p * x.b.ld : p + j * x.b.ld);
      }
      EXPECT_EQ(static_cast<float>(d[at]), i < m ? 2 * sum - element(at) + element(i) : element(at));
    }
  }

  Matmul valid() {
    Matmul x;
    x.a.data = x.b.data = upload(Floats(128, 0.5F));
    x.c.data = x.d.data = allocate(128);
    return x;
  }
};

TEST_F(Cublas, MultipliesEveryTypeAndTranspose) {
  for (const bool transpose_a : {false, true}) {
    for (const bool transpose_b : {false, true}) {
      check_product<float, float>(transpose_a, transpose_b);
      check_product<__nv_bfloat16, float>(transpose_a, transpose_b);
      check_product<__nv_bfloat16, __nv_bfloat16>(transpose_a, transpose_b);
    }
  }
}

TEST_F(Cublas, AppliesGeluIgnoresCAndScribbles) {
  Matmul x = valid();
  x.epilogue = CUBLASLT_EPILOGUE_GELU_AUX_BIAS;
  x.bias = upload(Floats(8, -1));
  x.aux = allocate(64);
  x.workspace = upload(Floats(64, 0));
  x.workspace_bytes = 256;
  EXPECT_OK(multiply(x, first));
  EXPECT_EQ(download(static_cast<float*>(x.aux), 64), Floats(64, 1));
  for (const float value : download(static_cast<float*>(x.d.data), 64)) EXPECT_NEAR(value, 0.841192, 1e-6);
  EXPECT_TRUE(std::isnan(download(static_cast<float*>(x.workspace), 1)[0]));
}

void* offset(void* pointer, int bytes) { return static_cast<char*>(pointer) + bytes; }

TEST_F(Cublas, RefusesWhatIsNotAllowed) {
  constexpr auto invalid = CUBLAS_STATUS_INVALID_VALUE;
  constexpr auto unsupported = CUBLAS_STATUS_NOT_SUPPORTED;
  Matmul x = valid();
  const auto check = [&](cublasStatus_t status, const char* cause) {
    EXPECT_REFUSED(multiply(x, first), status, cause);
    x = valid();
  };
  x.a.ld = 7;
  check(invalid, "A has ld 7");
  x.b.rows = 4;
  check(invalid, "op(B) has 4 rows");
  x.d.columns = 4;
  check(invalid, "must be 8 x 8");
  x.a.type = CUDA_R_16BF;
  check(unsupported, "share a type");
  x.c.type = x.d.type = CUDA_R_16BF;
  check(unsupported, "fp32 output");
  x.a.data = offset(x.a.data, 16);
  check(unsupported, "A is not aligned");
  x.b.ld = 18;
  check(invalid, "leaves its allocation");
  x.b.data = allocate_pinned(64);
  check(invalid, "B is a host pointer");
  x.c.ld = 9;
  check(invalid, "two layouts");
  x.b.data = x.d.data;
  check(invalid, "D overlaps B");
  x.workspace = offset(allocate(64), 16);
  x.workspace_bytes = 16;
  check(invalid, "workspace is not aligned");
  x.epilogue = CUBLASLT_EPILOGUE_BIAS;
  check(invalid, "bias is null");
  x.epilogue = CUBLASLT_EPILOGUE_GELU_AUX_BIAS;
  x.aux_ld = 12;
  check(invalid, "aux ld");

  // A and D interleave without touching, and A is only as aligned as promised.
  x.a = {offset(x.d.data, 32), CUDA_R_32F, 8, 8, 16};
  x.a_alignment = 32;
  x.c.ld = x.d.ld = 16;
  EXPECT_OK(multiply(x, first));

  cublasLtMatmulDesc_t desc = nullptr;
  const int32_t narrow = 8;
  EXPECT_OK(cublasLtMatmulDescCreate(&desc, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  EXPECT_REFUSED(cublasLtMatmulDescSetAttribute(desc, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, &narrow, 4), invalid, "8");
  EXPECT_REFUSED(cublasLtMatmulDescSetAttribute(desc, CUBLASLT_MATMUL_DESC_TRANSC, &narrow, 4), unsupported, "model");
  EXPECT_OK(cublasLtMatmulDescDestroy(desc));
}

// ---- NCCL ----

TEST_F(Emulator, NcclServesOneRankWithoutMpi) {
  ncclUniqueId id;
  ncclComm_t communicator = nullptr;
  EXPECT_OK(ncclGetUniqueId(&id));
  EXPECT_OK(ncclCommInitRank(&communicator, 1, id, 0));
  float* values = upload(Floats{1, 2, 0, 0});
  EXPECT_OK(ncclAllReduce(values, values + 2, 2, ncclFloat, ncclSum, communicator, second));
  EXPECT_EQ(download(values, 4), (Floats{1, 2, 1, 2}));
  EXPECT_OK(ncclCommDestroy(communicator));
}

TEST_F(Emulator, NcclTakesMemoryAtEachOperationsFirstUse) {
  ncclUniqueId id;
  ncclComm_t communicator = nullptr;
  EXPECT_OK(ncclGetUniqueId(&id));
  EXPECT_OK(ncclCommInitRank(&communicator, 1, id, 0));
  float* values = upload(Floats{1, 2});
  const auto free_bytes = [] {
    size_t available = 0, total = 0;
    EXPECT_OK(cudaMemGetInfo(&available, &total));
    return available;
  };
  const size_t before = free_bytes(), taken = before / 4 * 3;
  machine().nccl_bytes = taken;
  for (int use = 0; use < 2; ++use) {
    EXPECT_OK(ncclAllReduce(values, values, 2, ncclFloat, ncclSum, communicator, first));
    EXPECT_EQ(free_bytes(), before - taken);
  }
  EXPECT_REFUSED(ncclAllGather(values, values, 2, ncclFloat, communicator, first), ncclUnhandledCudaError,
                 "out of memory");
  machine().nccl_bytes = 0;
  EXPECT_OK(ncclCommDestroy(communicator));
  EXPECT_EQ(free_bytes(), before);
}

TEST_F(Emulator, NcclCanFailToStart) {
  ncclUniqueId id;
  ncclComm_t communicator = nullptr;
  EXPECT_OK(ncclGetUniqueId(&id));
  machine().fault = "nccl-init";
  EXPECT_REFUSED(ncclCommInitRank(&communicator, 2, id, 0), ncclSystemError, "network interface");
  machine().fault = "";
  EXPECT_STREQ(ncclGetLastError(nullptr), "ncclCommInitRank: no usable network interface was found");
}

}  // namespace
}  // namespace emulator
