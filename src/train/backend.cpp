#include "src/train/backend.h"

#include <set>

#include "kernels/cpu/device.h"
#include "kernels/cuda/workspace.h"
#include "src/base/host.h"
#include "src/model/family.h"
#include "src/train/attention_check.h"

#ifndef WITH_CUDA
Gpu select_gpu(int) { return {-1, "this build has no CUDA; install the CUDA toolkit and run make again", ""}; }
std::unique_ptr<CudaDevice> make_cuda_device(const Gpu&, bool) { return nullptr; }
#endif
#ifndef WITH_NCCL
std::unique_ptr<Communicator> connect_with_nccl(CudaDevice&, Group&, int) { return nullptr; }
#endif

namespace {

// How the ranks compare in some respect, such as their host's name.
struct Census {
  Census(Group& group, const std::string& mine) {
    const std::vector<std::string> all = group.collect(mine);
    kinds = static_cast<int>(std::set(all.begin(), all.end()).size());
    like_me = static_cast<int>(std::ranges::count(all, mine));
    like_me_before_me = static_cast<int>(std::count(all.begin(), all.begin() + group.rank(), mine));
  }
  int kinds, like_me, like_me_before_me;
};

// NCCL takes its buffers, which can be gigabytes, only when a collective is first used, and the size of the message
// decides which ones. So before free memory is measured, each collective runs once at each of the run's sizes. Past
// 128 MB a larger message makes no difference.
void warm_up(Device& device, Communicator& comm, const Layout& layout, const ShardingConfig& config) {
  constexpr i64 most = i64{32} << 20;
  std::set<i64> shares;
  for (const Unit& unit : layout.units) shares.insert(round_up(std::min(unit.size, most) / comm.size(), chunk_size));
  const i64 bytes = std::max<i64>(2 * *shares.rbegin() * comm.size() * size_of(Type::f32), sizeof(Totals));
  const Allocation memory = comm.allocate_on_all(bytes);
  device.fill({memory.get(), Type::byte, 1, bytes}, 0, Stream::comm);

  for (const i64 share : shares) {
    const Tensor whole{memory.get(), config.weight_type(), comm.size(), share};
    comm.all_gather(whole, whole.row_range(comm.rank(), 1));
    if (config.reduce == Reduce::ordered) {
      comm.all_to_all(whole.view(whole.size(), comm.size(), share), whole, 0);
    } else {
      config.slices_optimizer() ? comm.reduce_scatter(whole) : comm.all_reduce(whole);
    }
  }
  comm.all_reduce({memory.get(), Type::int64, 1, sizeof(Totals) / sizeof(i64)});
  comm.host();  // This waits for them, so that the memory can be freed.
}

}  // namespace

Placement place_ranks(Group& group, DeviceConfig& config, bool only_planning) {
  Placement placement;
  const std::string host = host_name();
  const Census hosts(group, host);
  placement.hosts = hosts.kinds;
  placement.ranks_on_host = hosts.like_me;

  // Ranks that may run on the same cores divide them, and all the ranks of a host divide its container's quota.
  const Cores cores = find_cores();
  const int share = std::min(cores.usable / Census(group, host + cores.which).like_me, cores.quota / hosts.like_me);
  placement.threads = config.threads == unset ? std::max(1, share) : static_cast<int>(config.threads);

  group.agree([&] {
    if (config.kind == DeviceKind::cpu) return;
    placement.gpu = select_gpu(hosts.like_me_before_me);
    config.card = placement.gpu.kind;
    const bool found = placement.gpu.index >= 0;
    if (config.kind == DeviceKind::automatic) {
      config.kind = found ? DeviceKind::cuda : DeviceKind::cpu;
      placement.why = found ? "a GPU was found" : placement.gpu.name;
    } else if (!found && !only_planning) {
      throw Error("--device cuda needs a GPU, but ", placement.gpu.name, ". To train without one, use --device cpu.");
    }
  });

  // GPUs are told apart by their bus addresses, since a scheduler may show each rank a different one as number 0.
  const std::string gpu = cat(host, " ", placement.gpu.address);
  const Census gpus(group, gpu);
  placement.gpus = gpus.kinds;
  placement.ranks_on_gpu = gpus.like_me;
  // NCCL takes ranks with different NCCL_HOSTIDs to be on different hosts, and then lets them share a GPU.
  const char* host_id = std::getenv("NCCL_HOSTID");
  placement.any_gpu_shared = Census(group, cat(gpu, " ", host_id ? host_id : "")).kinds < group.size();
  return placement;
}

Backend::Backend(Group& group, const TrainingConfig& config, Placement placement) : placement_(std::move(placement)) {
  group.agree([&] {
    if (config.device.is_gpu()) {
      device_ = make_cuda_device(placement_.gpu, config.device.attention == AttentionKind::own);
      cuda_ = static_cast<CudaDevice*>(device_.get());
    } else {
      device_ = make_cpu_device(placement_.threads);
    }
  });
  if (group.size() > 1) connect(group, config);
  if (!comm_) comm_ = std::make_unique<Communicator>(*device_, group);

  if (!cuda_ && !placement_.why.empty() && (placement_.gpu.present || has_nvidia_gpu())) {
    notices.push_back(cat("WARNING: THIS MACHINE HAS AN NVIDIA GPU, BUT THE RUN IS ON THE CPU, which is far slower: ",
                          placement_.why, ". See docs/gpu.md. If you want the CPU, --device cpu silences this."));
  }
  if (placement_.hosts > 1 && config.sharding.reduce == Reduce::ordered) {
    notices.push_back(cat("This job spans ", placement_.hosts,
                          " hosts. --reduce native may be faster there; it gives up identical bits."));
  }
}

// NCCL carries the collectives if each rank has a GPU to itself. Otherwise MPI does, through host memory.
void Backend::connect(Group& group, const TrainingConfig& config) {
  const Layout layout = make_layout(config.model, group.size());
  const ShardingConfig& sharding = config.sharding;

  if (cuda_ && !placement_.any_gpu_shared) comm_ = connect_with_nccl(*cuda_, group, placement_.gpu.index);
  if (comm_) {
    carrier_ = ", NCCL";
    return warm_up(*device_, *comm_, layout, sharding);
  }
  carrier_ = ", MPI";
  if (cuda_) {
    notices.push_back(cat(placement_.any_gpu_shared ? "There are more ranks than GPUs" : "This build has no NCCL",
                          ", so ranks exchange through pinned host memory and MPI. That is correct, but slow. ",
                          placement_.any_gpu_shared ? cat("Start one rank a GPU: mpirun -np ", placement_.gpus, ".")
                                                    : "Install NCCL and run make again."));
  }
  // Stage 0 also gathers the summed gradients, whose type may be the wider one.
  const Type widest = sharding.slices_optimizer() ? sharding.weight_type() : sharding.gradient_type();
  const i64 largest = std::ranges::max(layout.units, {}, &Unit::size).size * size_of(widest);
  group.agree([&] { comm_ = connect_with_mpi(*device_, group, std::max<i64>(largest, sizeof(Totals))); });
}

// Every rank measures here before any rank allocates.
void Backend::require_room(const TrainingConfig& config) {
  comm_->host().agree([&] {
    const int sharers = cuda_ ? placement_.ranks_on_gpu : placement_.ranks_on_host;
    const i64 available = cuda_ ? cuda_->free_bytes() : free_host_bytes();
    Budget budget{std::max<i64>(0, available / sharers - (cuda_ ? gpu_reserve : 0)),
                  cat(in_bytes(available), " free on the ", cuda_ ? "GPU" : "host",
                      sharers > 1 ? cat(", shared by ", sharers, " ranks") : "",
                      cuda_ ? ", less a reserve for CUDA's libraries" : "")};
    if (cuda_ && sharers > 1) {
      budget.remedy = cat("First, start one rank a GPU: mpirun -np ", placement_.gpus, ". Otherwise: ");
    } else if (cuda_ && placement_.gpu.bytes - available > library_allowance(comm_->size())) {
      budget.remedy = cat("The GPU has ", in_bytes(placement_.gpu.bytes),
                          ", so first stop the other programs that nvidia-smi shows on it. Otherwise: ");
    }
    // A host can swap, so there the user may know better. A GPU has what it has.
    const i64 limit = config.device.memory_limit;
    if (limit != unset && (!cuda_ || limit < budget.bytes)) budget = {limit, "--memory-limit"};
    if (const std::string problem = diagnose(config, comm_->size(), budget); !problem.empty()) throw Error(problem);
  });
}

void Backend::settle_kernels(const TrainingConfig& config) {
  const Type type = config.sharding.weight_type();
  std::string attention_result;
  comm_->host().agree([&] {
    libraries = cuda_ ? cuda_->libraries() : cpu_matmul_library();
    if (cuda_) why_not_cudnn = cuda_->why_not_cudnn(config.attention_shape(), type);
    if (cuda_ && why_not_cudnn.empty()) attention_result = repeat_attention(*cuda_, config);
  });
  const std::string attention = why_not_cudnn.empty() ? "cuDNN's" : "our own";
  hardware = cuda_ ? cat(placement_.gpu.name, ", ", libraries, ", ", attention, " attention")
                   : cat(processor_name(), ", ", libraries);
  const std::string why = placement_.why.empty() ? "" : cat(" (", placement_.why, ")");
  description =
      cuda_ ? cat("cuda", why, ": ", placement_.gpu.name, ", ", attention, " attention", carrier_)
            : cat("cpu", why, ": ", libraries, ", ", counted(placement_.threads, "thread"), " a rank", carrier_);

  if (!why_not_cudnn.empty() && config.device.attention == AttentionKind::automatic) {
    // Where cuDNN could never have run, as in fp32, nothing is wrong with the machine.
    notices.push_back(cat(gpu::cudnn_supports(config.attention_shape(), type) ? "WARNING: " : "",
                          "Attention runs on our own kernel, which has no tensor cores and is much slower ",
                          "than cuDNN's: ", why_not_cudnn, ". --attention own silences this."));
  }
  if (config.sharding.reduce == Reduce::native) return;
  comm_->host().require_same(
      {{"the GPU", cuda_ ? placement_.gpu.name : ""},
       {"the list of libraries", libraries},
       {"the attention kernel", why_not_cudnn.empty() ? attention : cat(attention, ": ", why_not_cudnn)},
       {"the result of cuDNN's attention on a fixed input", attention_result}},
      "Equal bits need the same kernels on every rank. Make the hosts alike, or give up equal "
      "bits with --reduce native.");
}
