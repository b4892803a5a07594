#include "src/train/backend.h"

#include <set>

#include "kernels/cpu/device.h"
#include "kernels/cuda/workspace.h"
#include "src/base/host.h"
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
void warm_up(Device& device, Communicator& comm, const Layout& layout, const ShardingConfig& config) {
  constexpr i64 most = i64{32} << 20;
  std::set<i64> shares;
  for (const Unit& unit : layout.units) shares.insert(round_up(std::min(unit.size, most) / comm.size(), chunk_size));
  const i64 bytes = std::max<i64>(2 * *shares.rbegin() * comm.size() * size_of(Type::f32), sizeof(StepTotals));
  const Allocation memory = comm.allocate_on_all(bytes);
  device.fill({memory.get(), Type::byte, 1, bytes}, 0, Stream::comm);

  for (const i64 share : shares) {
    const Tensor whole{memory.get(), config.weight_type(), comm.size(), share};
    comm.all_gather(whole, whole.row_range(comm.rank(), 1));
    if (config.reduce == Reduce::ordered) {
      comm.all_to_all(whole.view(whole.size(), comm.size(), share), whole, 0);
    } else if (config.slices_optimizer()) {
      comm.reduce_scatter(whole);
    } else {
      comm.all_reduce(whole);
    }
  }
  comm.all_reduce({memory.get(), Type::int64, 1, sizeof(StepTotals) / sizeof(i64)});
  comm.host();  // This waits for them, so that the memory can be freed.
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
  if (group.size() > 1) connect(group, config);
  if (!comm_) comm_ = std::make_unique<Communicator>(*device_, group);

  if (!cuda_ && !placement_.why.empty() && (placement_.gpu.present || has_nvidia_gpu())) {
    messages.push_back(cat("WARNING: THIS MACHINE HAS AN NVIDIA GPU, BUT THE RUN IS ON THE CPU, which is far slower: ",
                           placement_.why, ". See docs/gpu.md. If you want the CPU, --device cpu silences this."));
  }
  if (!cuda_ && !cpu_fuses()) {
    messages.push_back(cat("This build has no fused multiply-add, so its hashes are not those of other builds. ",
                           "If the processor has AVX2, build it again with make CPU_ARCH=-march=x86-64-v3."));
  }
  if (placement_.hosts > 1 && config.sharding.reduce == Reduce::ordered) {
    messages.push_back(cat("This job spans ", placement_.hosts,
                           " hosts. --reduce native may be faster there; it gives up identical bits."));
  }
}

// NCCL carries the collectives if each rank has a GPU to itself. Otherwise MPI does, through host memory.
void Backend::connect(Group& group, const TrainingConfig& config) {
  const Layout layout = make_layout(config, group.size());
  const ShardingConfig& sharding = config.sharding;

  if (cuda_ && !placement_.any_gpu_shared) comm_ = connect_with_nccl(*cuda_, group, placement_.gpu.index);
  if (comm_) {
    carrier_ = ", NCCL";
    return warm_up(*device_, *comm_, layout, sharding);
  }
  carrier_ = ", MPI";
  if (cuda_) {
    messages.push_back(cat(placement_.any_gpu_shared ? "There are more ranks than GPUs" : "This build has no NCCL",
                           ", so ranks exchange through pinned host memory and MPI. That is correct, but slow. ",
                           placement_.any_gpu_shared ? cat("Start one rank a GPU: mpirun -np ", placement_.gpus, ".")
                                                     : "Install NCCL and run make again."));
  }
  // Stage 0 also gathers the summed gradients, whose type may be the wider one.
  const Type widest = sharding.slices_optimizer() ? sharding.weight_type() : sharding.gradient_type();
  const i64 largest = std::ranges::max(layout.units, {}, &Unit::size).size * size_of(widest);
  group.agree([&] { comm_ = connect_with_mpi(*device_, group, std::max<i64>(largest, sizeof(StepTotals))); });
}

void Backend::settle_kernels(const TrainingConfig& config) {
  const Group::Facts kernels = cuda_ ? settle_on_gpu(config) : settle_on_cpu(config.sharding.weight_type());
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
  if (type == Type::f32 && cpu_offers_amx()) description += "; --precision bf16 would use AMX, which is much faster";

  const std::string refusal = cat("Host ", host_name(), " has AMX, but ", unit.why_not_amx, ". It multiplies with ",
                                  unit.name, ", which give the same bits and are slower.");
  for (const std::string& message : group.collect(unit.why_not_amx.empty() ? "" : refusal)) {
    if (!message.empty() && std::ranges::count(messages, message) == 0) messages.push_back(message);
  }
  return {{"the arithmetic", cpu_arithmetic(type)}};
}

Group::Facts Backend::settle_on_gpu(const TrainingConfig& config) {
  const Type type = config.sharding.weight_type();
  std::string attention_result;
  comm_->host().agree([&] {
    libraries = cuda_->libraries();
    // Each length is planned and checked now, so that no step waits for cuDNN or meets an untried kernel.
    why_not_cudnn.clear();
    for (const i64 T : gpu_pass_lengths(config)) {
      const std::string why_not = cuda_->why_not_cudnn(config.attention_shape(T), type);
      if (why_not.empty()) {
        attention_result += repeat_attention(*cuda_, config, T);
      } else {
        why_not_cudnn = why_not;
      }
    }
  });
  const std::string attention = why_not_cudnn.empty() ? "cuDNN's" : "our own";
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
