#include "src/train/backend.h"

#include <set>

#include "kernels/cpu/device.h"
#include "kernels/cuda/workspace.h"
#include "src/base/host.h"
#include "src/comm/two_levels.h"
#include "src/model/batch.h"
#include "src/model/lora.h"
#include "src/train/attention_check.h"
#include "src/train/totals.h"

#ifndef WITH_CUDA
Gpu select_gpu(int) { return {-1, "this build has no CUDA; install the CUDA toolkit and run make again", ""}; }
std::unique_ptr<CudaDevice> make_cuda_device(const Gpu&, bool) { return nullptr; }
#endif
#ifndef WITH_NCCL
std::unique_ptr<Communicator> connect_with_nccl(CudaDevice&, Group&, int) { return nullptr; }
#endif

namespace {

// NCCL takes its buffers, which can be gigabytes, only when a collective is first used, and the size of the message
// decides which ones. So before free memory is measured, each collective runs once at each of the run's sizes. Past
// 128 MB a larger message makes no difference.
void warm_up(Device& device, Communicator& all, const Layout& layout, const ShardingConfig& config) {
  constexpr i64 most = i64{32} << 20;
  std::set<i64> sizes;
  for (const Unit& unit : layout.units) sizes.insert(round_up(std::min(unit.size, most), all.size() * chunk_size));
  const i64 bytes = std::max<i64>(2 * *sizes.rbegin() * size_of(Type::f32), sizeof(StepTotals));
  const Allocation memory = all.allocate_on_all(bytes);
  device.fill({memory.get(), Type::byte, 1, bytes}, 0, Stream::comm);

  const auto rehearse = [&](Communicator& comm, i64 size, Type gradient_type, bool scatters) {
    const Tensor weights{memory.get(), config.weight_type(), comm.size(), size / comm.size()};
    const Tensor gradient{memory.get(), gradient_type, weights.rows, weights.cols};
    comm.all_gather(weights, weights.row_range(comm.rank(), 1));
    if (config.reduce == Reduce::ordered) {
      comm.all_to_all(gradient.view(size, gradient.rows, gradient.cols), gradient, 0);
    } else if (scatters) {
      comm.reduce_scatter(gradient);
    } else {
      comm.all_reduce(gradient);
    }
  };
  for (const i64 size : sizes) {
    rehearse(all.shard_group(), size, config.weight_type(), config.slices_optimizer());
    if (auto* levels = dynamic_cast<TwoLevels*>(&all))
      rehearse(levels->peers(), size / all.shard_group().size(), config.gradient_type(), true);
  }
  all.all_reduce({memory.get(), Type::int64, 1, sizeof(StepTotals) / sizeof(i64)});
  all.host();  // This waits for them, so that the memory can be freed.
}

}  // namespace

Backend::Backend(Group& group, const TrainingConfig& config, Placement placement) : placement_(std::move(placement)) {
  group.agree([&] {
    if (config.device.is_gpu()) {
      device_ = make_cuda_device(placement_.gpu, config.device.attention == AttentionKind::own);
      cuda_ = static_cast<CudaDevice*>(device_.get());
    } else {
      device_ = make_cpu_device(placement_.threads);
    }
  });
  connect(group, config);

  if (!cuda_ && !placement_.why.empty() && (placement_.gpu.present || has_nvidia_gpu())) {
    messages.push_back(cat("WARNING: THIS MACHINE HAS AN NVIDIA GPU, BUT THE RUN IS ON THE CPU, which is far slower: ",
                           placement_.why, ". See docs/gpu.md. If you want the CPU, --device cpu silences this."));
  }
  if (!cuda_ && !cpu_fuses()) {
    messages.push_back(cat("This build has no fused multiply-add, so its hashes are not those of other builds. ",
                           "If the processor has AVX2, build it again with make CPU_ARCH=-march=x86-64-v3."));
  }
}

// NCCL carries the collectives if each rank has a GPU to itself. Otherwise MPI does, through host memory.
void Backend::connect(Group& group, const TrainingConfig& config) {
  const Layout layout = make_layout(config, group.size());
  const ShardingConfig& sharding = config.sharding;
  const int S = static_cast<int>(sharding.shard_size(group.size()));
  bool uses_nccl = false;

  const auto connect_level = [&](Group& ranks, bool of_peers) {
    if (ranks.size() == 1) return std::make_unique<Communicator>(*device_, ranks);
    std::unique_ptr<Communicator> comm;
    if (cuda_ && !placement_.any_gpu_shared) comm = connect_with_nccl(*cuda_, ranks, placement_.gpu.index);
    uses_nccl = comm != nullptr;
    // Peers exchange summed gradients, and stage 0 gathers those. Their type may be the wider one.
    const Type widest = sharding.slices_optimizer() && !of_peers ? sharding.weight_type() : sharding.gradient_type();
    const i64 largest = std::ranges::max(layout.units, {}, &Unit::size).size * size_of(widest) / (of_peers ? S : 1);
    if (!comm)
      group.agree([&] { comm = connect_with_mpi(*device_, ranks, std::max<i64>(largest, sizeof(StepTotals))); });
    return comm;
  };
  if (sharding.replicas > 1) {
    comm_ = std::make_unique<TwoLevels>(*device_, group, placement_.place_by_host, S, connect_level);
  } else {
    comm_ = connect_level(group, false);
  }
  if (group.size() == 1) return;

  carrier_ = uses_nccl ? ", NCCL" : ", MPI";
  if (uses_nccl) {
    warm_up(*device_, *comm_, layout, sharding);
  } else if (cuda_) {
    messages.push_back(cat(placement_.any_gpu_shared ? "There are more ranks than GPUs" : "This build has no NCCL",
                           ", so ranks exchange through pinned host memory and MPI. That is correct, but slow. ",
                           placement_.any_gpu_shared ? cat("Start one rank a GPU: mpirun -np ", placement_.gpus, ".")
                                                     : "Install NCCL and run make again."));
  }
}

void Backend::settle_kernels(const TrainingConfig& config, bool makes_passes) {
  const Group::Facts kernels =
      cuda_ ? settle_on_gpu(config, makes_passes) : settle_on_cpu(config.sharding.weight_type());
  if (config.sharding.reduce == Reduce::native) return;
  comm_->host().require_same(kernels,
                             "Equal bits need the same kernels on every rank. Make the hosts alike, or give up equal "
                             "bits with --reduce native.");
}

// The ranks' processors may multiply with different units, because all of those give the same bits.
Group::Facts Backend::settle_on_cpu(Type type) {
  Group& group = comm_->host();
  const CpuUnit unit = cpu_unit(type);
  std::string units = unit.name;
  for (const std::string& name : group.collect(unit.name)) {
    if (units.find(name) == std::string::npos) units += " and " + name;
  }
  hardware = cat(processor_name(), ", ", unit.name, ", ", cpu_arithmetic(type));
  description =
      cat("cpu", why_this_device(), ": ", units, ", ", counted(placement_.threads, "thread"), " a rank", carrier_);
  if (const std::string offer = cpu_bf16_offer(); type == Type::f32 && !offer.empty())
    description += cat("; --precision bf16 would use ", offer, ", which is faster");

  const std::string refusal = cat("Host ", host_name(), " has ", unit.refusal, ". It multiplies with ", unit.name,
                                  " instead, more slowly and to the same bits.");
  for (const std::string& message : group.collect(unit.refusal.empty() ? "" : refusal)) {
    if (!message.empty() && std::ranges::count(messages, message) == 0) messages.push_back(message);
  }
  return {{"the arithmetic", cpu_arithmetic(type)}};
}

Group::Facts Backend::settle_on_gpu(const TrainingConfig& config, bool makes_passes) {
  const Type type = config.sharding.weight_type();
  const std::set<PassKind> passes = makes_passes ? gpu_pass_kinds(config) : std::set<PassKind>{};
  std::string attention_result;
  comm_->host().agree([&] {
    libraries = cuda_->libraries();
    // Each kind of pass is planned and checked now, so that no step waits for cuDNN or meets an untried kernel.
    why_not_cudnn.clear();
    for (const PassKind& pass : passes) {
      const std::string why_not = cuda_->why_not_cudnn(config.attention_shape(pass), type);
      if (why_not.empty()) {
        attention_result += repeat_attention(*cuda_, config, pass);
      } else {
        why_not_cudnn = why_not;
      }
    }
  });
  const std::string attention = passes.empty() ? "no" : why_not_cudnn.empty() ? "cuDNN's" : "our own";
  hardware = cat(placement_.gpu.name, ", ", libraries, ", ", attention, " attention");
  description = cat("cuda", why_this_device(), ": ", placement_.gpu.name, ", ", attention, " attention", carrier_);

  if (!why_not_cudnn.empty() && config.device.attention == AttentionKind::automatic) {
    // Where cuDNN could never have run, as in fp32, nothing is wrong with the machine.
    messages.push_back(cat(gpu::cudnn_supports(config.attention_shape(), type) ? "WARNING: " : "",
                           "Attention runs on our own kernel, which has no tensor cores and is much slower ",
                           "than cuDNN's: ", why_not_cudnn, ". --attention own silences this."));
  }
  return {{"the GPU", placement_.gpu.name},
          {"the list of libraries", libraries},
          {"the attention kernel", why_not_cudnn.empty() ? attention : cat(attention, ": ", why_not_cudnn)},
          {"the result of cuDNN's attention on a fixed input", attention_result}};
}
