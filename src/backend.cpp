#include "src/backend.h"

#include <algorithm>
#include <set>

#include "kernels/cpu/device.h"
#include "src/host.h"
#include "src/parameters.h"

#ifdef WITH_CUDA
constexpr bool built_with_cuda = true;
#else
constexpr bool built_with_cuda = false;
Gpu select_gpu(int) { return {-1, "this build has no CUDA", ""}; }
std::unique_ptr<CudaDevice> make_cuda_device(const Gpu&, bool) { return nullptr; }
#endif

#ifdef WITH_NCCL
constexpr bool built_with_nccl = true;
#else
constexpr bool built_with_nccl = false;
std::unique_ptr<Transport> make_nccl_transport(CudaDevice&, Group&, int) { return nullptr; }
#endif

namespace {

// The libraries load their kernels, and NCCL makes its connections, only when they are first used.
constexpr i64 gpu_reserve = i64{768} << 20;

int count_equal(const std::vector<std::string>& all, const std::string& mine) {
  return static_cast<int>(std::count(all.begin(), all.end(), mine));
}

int count_distinct(const std::vector<std::string>& all) {
  return static_cast<int>(std::set(all.begin(), all.end()).size());
}

}  // namespace

Placement place_ranks(Group& group, Settings& settings) {
  Placement placement;
  const std::string host = host_name();
  const std::vector<std::string> hosts = group.collect(host);
  placement.hosts = count_distinct(hosts);
  placement.ranks_on_host = count_equal(hosts, host);
  const int local_rank = count_equal({hosts.begin(), hosts.begin() + group.rank()}, host);

  const Cores cores = find_cores();
  const int on_my_cores = count_equal(group.collect(host + cores.which), host + cores.which);
  const int share = std::max(1, std::min(cores.usable / on_my_cores, cores.quota / placement.ranks_on_host));
  placement.threads = settings.threads == unset ? share : static_cast<int>(settings.threads);

  group.agree([&] {
    if (settings.device == DeviceKind::cpu) return;
    placement.gpu = select_gpu(local_rank);
    const bool found = placement.gpu.index >= 0;
    if (settings.device == DeviceKind::automatic) {
      settings.device = found ? DeviceKind::cuda : DeviceKind::cpu;
      placement.why = found ? "a GPU was found" : placement.gpu.name;
    } else if (!found && !settings.plan) {
      throw Error("--device cuda needs a GPU, but ", placement.gpu.name, ". ",
                  built_with_cuda ? "Check nvidia-smi" : "Install the CUDA toolkit and run make again",
                  ", or use --device cpu.");
    }
  });

  // By bus address, since a scheduler may show each rank a different GPU as number 0.
  // NCCL takes ranks with different NCCL_HOSTIDs to be on different hosts, and then lets them share one.
  const std::string gpu = cat(host, " ", placement.gpu.address);
  const char* host_id = std::getenv("NCCL_HOSTID");
  const std::vector<std::string> gpus = group.collect(gpu);
  placement.gpus = count_distinct(gpus);
  placement.ranks_on_gpu = count_equal(gpus, gpu);
  placement.any_gpu_shared = count_distinct(group.collect(cat(gpu, " ", host_id ? host_id : ""))) < group.size();
  return placement;
}

Backend::Backend(Group& group, const Settings& settings, const Placement& placement) : placement_(placement) {
  group.agree([&] {
    if (settings.device == DeviceKind::cuda) {
      std::unique_ptr<CudaDevice> cuda = make_cuda_device(placement.gpu, settings.attention == AttentionKind::own);
      cuda_ = cuda.get();
      device_ = std::move(cuda);
    } else {
      device_ = make_cpu_device(placement.threads);
    }
    timeline_ = std::make_unique<Timeline>(*device_);
  });
  comm_ = std::make_unique<Communicator>(*device_, group, timeline_->watch(connect(group, settings)));

  // Every rank measures before any allocates.
  group.agree([&] {
    const int sharers = cuda_ ? placement.ranks_on_gpu : placement.ranks_on_host;
    const i64 available = cuda_ ? cuda_->free_bytes() : free_host_bytes();
    budget_ = {std::max<i64>(0, available / sharers - (cuda_ ? gpu_reserve : 0)),
               cat(in_bytes(available), " free on the ", cuda_ ? "GPU" : "host",
                   sharers > 1 ? cat(", shared by ", sharers, " ranks") : "",
                   cuda_ ? ", less a reserve for CUDA's libraries" : "")};
  });
  if (settings.memory_limit != unset) budget_ = {settings.memory_limit, "--memory-limit"};

  if (!built_with_cuda && has_nvidia_gpu() && !placement.why.empty()) {
    notices_.emplace_back(
        "WARNING: THIS MACHINE HAS AN NVIDIA GPU, BUT THIS BUILD HAS NO CUDA, so it trains on the CPU, far more "
        "slowly. "
        "Install the CUDA toolkit and run make again, without NO_CUDA=1.");
  }
  if (placement.hosts > 1 && settings.reduce == Reduce::ordered) {
    notices_.push_back(cat("This job spans ", placement.hosts,
                           " hosts. --reduce native may be faster there; it gives up identical bits."));
  }
}

std::unique_ptr<Transport> Backend::connect(Group& group, const Settings& settings) {
  if (group.size() == 1) return make_local_transport(*device_);
  if (cuda_ && built_with_nccl && !placement_.any_gpu_shared) {
    transport_name_ = ", NCCL";
    return make_nccl_transport(*cuda_, group, placement_.gpu.index);
  }
  transport_name_ = ", MPI";
  if (cuda_) {
    notices_.push_back(cat(placement_.any_gpu_shared ? "There are more ranks than GPUs" : "This build has no NCCL",
                           ", so ranks exchange through pinned host memory and MPI. That is correct, but slow."));
  }
  i64 largest = sizeof(Totals);
  for (const Unit& unit : gpt2_layout(settings.shape, group.size()).units) {
    largest = std::max(
        largest, unit.size * size_of(settings.slices_optimizer() ? settings.weight_type() : settings.gradient_type()));
  }
  std::unique_ptr<Transport> transport;
  group.agree([&] { transport = make_mpi_transport(*device_, group, largest); });
  return transport;
}

std::string Backend::describe(const Settings& settings) {
  const std::string why = placement_.why.empty() ? "" : cat(" (", placement_.why, ")");
  if (!cuda_) {
    return cat("cpu", why, ": ", cpu_matmul_library(), ", ", placement_.threads,
               placement_.threads == 1 ? " thread" : " threads", " a rank", transport_name_);
  }
  const bool cudnn = cuda_->uses_cudnn(settings.attention_shape(), settings.weight_type());
  return cat("cuda", why, ": ", placement_.gpu.name, ", ", cudnn ? "cuDNN's" : "our own", " attention",
             transport_name_);
}
