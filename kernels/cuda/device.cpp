// A GPU as a Device. Nearly every method is the CUDA call of the same meaning. The file also finds a usable GPU, and
// decides whose kernels run attention.
#include "kernels/cuda/device.h"

#include <optional>
#include <vector>

#include "kernels/cuda/matmul.h"

// NVTX gives each operation's kernels a name in Nsight Systems. Some toolkits come without it.
#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#else
static void nvtxRangePushA(const char*) {}
static void nvtxRangePop() {}
#endif

#ifdef WITH_CUDNN
#include "kernels/cuda/cudnn_attention.h"
#else
namespace gpu {
// A build without cuDNN refuses every shape.
struct CudnnAttention {
  CudnnAttention(cudaStream_t, const CardKind&) {}
  static i64 version() { return 0; }
  static std::string refusal(const AttentionShape&) {
    return "this build has no cuDNN; install NVIDIA's package libcudnn9-dev, or pip install torch, and run make again";
  }
  static void run(const Context&, const Op&) {}
};
}  // namespace gpu
#endif

namespace gpu {
namespace {

cudaDeviceProp properties_of(int index) {
  cudaDeviceProp properties{};
  CHECK(cudaGetDeviceProperties(&properties, index));
  return properties;
}

// CUDA writes release 12.4 as 12040.
std::string cuda_release(int version) { return cat(version / 1000, ".", version % 1000 / 10); }

// What to tell a user who has a driver, but for whom CUDA finds no GPU.
std::string explain(cudaError_t status, int driver) {
  switch (status) {
    case cudaErrorInsufficientDriver:
      return cat("the NVIDIA driver supports CUDA ", cuda_release(driver), " and this build needs ",
                 cuda_release(CUDART_VERSION),
                 "; install a newer driver (580 for CUDA 13, 525 for CUDA 12), or build "
                 "with a CUDA toolkit no newer than ",
                 cuda_release(driver));
    case cudaErrorSystemNotReady:
      return "the GPUs' NVSwitch is not set up (CUDA error 802); install the Fabric Manager of the driver's version, "
             "and run systemctl start nvidia-fabricmanager";
    case cudaErrorSystemDriverMismatch:
      return "the NVIDIA driver's library and kernel module differ in version (CUDA error 803); reboot after a driver "
             "update, and take any cuda/compat folder out of LD_LIBRARY_PATH";
    case cudaErrorNoDevice:
      return "the NVIDIA driver shows no GPU; check CUDA_VISIBLE_DEVICES, and start a container with --gpus all";
    default: return cat("CUDA cannot start (", failure_text(status), "); see what nvidia-smi reports");
  }
}

// The streams are non-blocking, since ordinary ones would wait for any library's work on CUDA's default stream.
// A lower priority number is more urgent, and CUDA clamps it to the range that the GPU has.
OwnedStream make_stream(int priority) {
  return make_owned<OwnedStream>("a CUDA stream", cudaStreamCreateWithPriority, cudaStreamNonBlocking, priority);
}

class GpuDevice final : public CudaDevice {
 public:
  GpuDevice(const Gpu& gpu, bool own_attention) : index_(gpu.index), properties_(properties_of(gpu.index)) {
    if (!own_attention) cudnn_.emplace(compute_.get(), gpu.kind);
  }

  bool is_host() const override { return false; }
  void admit_this_thread() override { CHECK(cudaSetDevice(index_)); }
  void set_workspace(Tensor bytes) override { workspace_ = bytes; }
  CUstream_st* comm_stream() const override { return comm_.get(); }
  i64 free_bytes() const override {
    size_t available = 0, total = 0;
    CHECK(cudaMemGetInfo(&available, &total));
    return static_cast<i64>(available);
  }

  std::string why_not_cudnn(const AttentionShape& shape, Type type) override {
    if (!cudnn_) return "--attention own was given; leave it out";
    if (type != Type::bf16) return "cuDNN's attention has no backward pass in fp32; use --precision bf16";
    if (cudnn_supports(shape, type)) return cudnn_->refusal(shape);
    if (shape.T == 1) return "cuDNN's attention needs at least 2 positions; raise --seq-len";
    return cat("cuDNN's attention needs a head size that is a multiple of 8 and at most 256, not ", shape.D,
               "; choose other --heads or another --width");
  }
  std::string libraries() const override {
    int runtime = 0;
    CHECK(cudaRuntimeGetVersion(&runtime));
    const i64 cudnn = CudnnAttention::version();
    return cat("compute capability ", properties_.major, ".", properties_.minor, ", ", properties_.multiProcessorCount,
               " SMs, CUDA ", cuda_release(runtime), ", cuBLASLt ", version_text(cublasLtGetVersion()), ", ",
               cudnn == 0 ? "no cuDNN" : "cuDNN " + version_text(cudnn));
  }

  Allocation allocate(i64 bytes) override {
    void* memory = nullptr;
    if (const cudaError_t status = cudaMalloc(&memory, bytes); status != cudaSuccess) {
      throw Error("the GPU refused ", bytes, " bytes (", failure_text(status), "). --plan shows what the run needs.");
    }
    return {memory, [](void* allocated) { cudaFree(allocated); }};
  }
  Allocation allocate_host(i64 bytes) override {
    void* memory = nullptr;
    if (const cudaError_t status = cudaMallocHost(&memory, bytes); status != cudaSuccess) {
      cudaGetLastError();  // The run may go on without this memory, and the next launch must not be blamed.
      throw Error("the host refused ", bytes, " bytes of pinned memory (", failure_text(status), ").");
    }
    return {memory, [](void* allocated) { cudaFreeHost(allocated); }};
  }

  void queue_op(const Op& op, Stream stream) override {
    nvtxRangePushA(name_of(op));
    const auto dispatch = [&](const auto& arguments) {
      // Attention and its backward pass, the two operations that read qkv, go to cuDNN whenever it takes their shape.
      if constexpr (requires { arguments.qkv; }) {
        if (why_not_cudnn(arguments.shape, arguments.qkv.type).empty()) return cudnn_->run(context(stream), arguments);
      }
      gpu::run(context(stream), arguments);
    };
    std::visit(dispatch, op);
    nvtxRangePop();
  }
  void fill(Tensor to, unsigned char byte, Stream stream) override {
    CHECK(cudaMemsetAsync(to.data, byte, to.bytes(), native(stream)));
  }
  void copy(void* to, const void* from, i64 bytes, Stream stream) override {
    CHECK(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, native(stream)));
  }
  void call_on_host(std::function<void()> task) override {
    using Task = std::function<void()>;
    const cudaHostFn_t call_once = [](void* stored) { (*std::unique_ptr<Task>(static_cast<Task*>(stored)))(); };
    CHECK(cudaLaunchHostFunc(comm_.get(), call_once, new Task(std::move(task))));
  }

  Event create_event(bool timed) override {
    events_.push_back(make_cuda_event(timed));
    return {static_cast<int>(events_.size()) - 1};
  }
  void record(Event event, Stream stream) override { CHECK(cudaEventRecord(events_[event.id].get(), native(stream))); }
  void queue_wait(Stream stream, Event event) override {
    CHECK(cudaStreamWaitEvent(native(stream), events_[event.id].get(), 0));
  }
  void synchronize(Stream stream) override { CHECK(cudaStreamSynchronize(native(stream))); }
  double seconds_between(Event start, Event end) override {
    float milliseconds = 0;
    CHECK(cudaEventElapsedTime(&milliseconds, events_[start.id].get(), events_[end.id].get()));
    return milliseconds / 1e3;
  }

 private:
  cudaStream_t native(Stream stream) const { return (stream == Stream::compute ? compute_ : comm_).get(); }
  Context context(Stream stream) {
    return {.stream = native(stream),
            .workspace = stream == Stream::compute ? workspace_ : Tensor{},
            .matmul = &matmul_,
            .capability = 10 * properties_.major + properties_.minor};
  }

  const int index_;
  const cudaDeviceProp properties_;
  // Communication goes first when both streams have work, because other ranks are waiting for it.
  OwnedStream compute_ = make_stream(0), comm_ = make_stream(-100);
  std::vector<OwnedEvent> events_;
  Tensor workspace_;
  Matmul matmul_;
  std::optional<CudnnAttention> cudnn_;  // Empty with --attention own.
};

}  // namespace
}  // namespace gpu

Gpu select_gpu(int local_rank) {
  int driver = 0, count = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return {-1, "no NVIDIA driver was found", "", false};
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess || count == 0) {
    return {-1, gpu::explain(status != cudaSuccess ? status : cudaErrorNoDevice, driver), "", true};
  }

  const int index = local_rank % count;
  const cudaDeviceProp properties = gpu::properties_of(index);
  if (properties.major < 8) {
    const std::string cause = cat(properties.name, " has compute capability ", properties.major, ".", properties.minor);
    return {-1, cause + ", and our kernels need 8.0; use an A100, an RTX 30 series card or anything newer", "", true};
  }
  char address[32];
  CHECK(cudaDeviceGetPCIBusId(address, sizeof address, index));
  const CardKind kind{10 * properties.major + properties.minor, gpu::CudnnAttention::version()};
  return {index, properties.name, address, true, static_cast<i64>(properties.totalGlobalMem), kind};
}

std::unique_ptr<CudaDevice> make_cuda_device(const Gpu& gpu, bool own_attention) {
  CHECK(cudaSetDevice(gpu.index));
  return std::make_unique<gpu::GpuDevice>(gpu, own_attention);
}
