#include "src/plan/advice.h"

#include "src/base/words.h"
#include "src/fsdp/quantized.h"
#include "src/model/family.h"
#include "src/plan/shard_ranks.h"

namespace {

// By bisection, the largest number up to `most` for which a test holds, or 0. It must hold for all smaller ones too.
i64 last_where(i64 most, const std::function<bool(i64)>& holds) {
  i64 found = 0;
  for (i64 step = i64{1} << 30; step > 0; step /= 2) {
    if (found + step <= most && holds(found + step)) found += step;
  }
  return found;
}

constexpr i64 all_ranks = INT32_MAX;  // As --shard-ranks, for any number of ranks.

// A run that might be recommended, and the memory that it must fit in.
struct Trial {
  TrainingConfig config;
  i64 ranks, budget;

  Bytes bytes() const { return make_plan(config, ranks).bytes; }
  bool fits() const { return bytes().total() <= budget; }
  i64 shard_size() const { return config.sharding.shard_size(ranks); }

  // A GPU that has peers loses some of its memory to NCCL.
  Trial on(i64 count) const {
    const i64 lost = config.device.is_gpu() ? library_allowance(count) - library_allowance(ranks) : 0;
    return {config, count, budget - lost};
  }

  // The same with the largest micro-batch that fits, and then the lowest stage.
  Trial squeezed() const {
    Trial trial = *this;
    trial.config.sharding.stage = 3;
    const i64 B = trial.fits() ? 0 : largest_micro_batch(trial.config, ranks, budget, true);
    if (B > 0) trial.config.data.micro_batch = B;
    trial.config.sharding.stage = config.sharding.stage;
    while (trial.config.sharding.stage < 3 && !trial.fits()) ++trial.config.sharding.stage;
    return trial;
  }
  Trial on_more_ranks() const {
    return on(ranks + 1 + last_where(1 << 16, [&](i64 more) { return !on(ranks + more).fits(); }));
  }
};

// What a user might run instead, cheapest first. Activation checkpointing costs a third more time, a lower precision
// changes the arithmetic, our own attention costs most of the speed, and more ranks cost money.
std::vector<Trial> alternatives_to(const Trial& given) {
  Trial trial = given;
  TrainingConfig& config = trial.config;
  std::vector<Trial> all{trial.squeezed()};
  // A larger shard group holds less on each rank, and sends more.
  for (const i64 S : divisors_of(given.ranks, given.shard_size() + 1)) {
    config.sharding.shard_ranks = S;
    if (trial.squeezed().fits()) return {all[0], trial.squeezed()};
  }
  config.sharding.recompute = Recompute::block;
  for (const AttentionKind attention : {given.config.device.attention, AttentionKind::own}) {
    for (const Precision precision : {Precision::fp32, Precision::bf16, Precision::bf16_lean}) {
      config.device.attention = attention;
      config.sharding.precision = precision;
      if (precision >= given.config.sharding.precision) all.push_back(trial.squeezed());
    }
  }

  // Sharding does not shrink the activations, so more ranks alone help only where the state is the larger part.
  trial = given;
  config.sharding.stage = 3;
  config.sharding.shard_ranks = all_ranks;
  if (given.bytes().state() >= given.bytes().activations) all.push_back(trial.on_more_ranks());
  config.sharding.recompute = Recompute::block;
  config.data.micro_batch = 1;
  all.push_back(trial.on_more_ranks());
  for (i64& T = config.data.seq_len; T > 1 && !trial.fits();) T = largest_divisor(T, T / 2);
  all.push_back(trial);
  return all;
}

// The flags that turn one run into the other.
std::string flags_between(const TrainingConfig& from, const TrainingConfig& to) {
  std::string flags;
  if (to.sharding.stage != from.sharding.stage) flags += cat(" --stage ", to.sharding.stage);
  if (to.sharding.recompute != from.sharding.recompute) flags += " --recompute block";
  if (to.data.micro_batch != from.data.micro_batch) flags += cat(" --micro-batch ", to.data.micro_batch);
  if (to.data.seq_len != from.data.seq_len) flags += cat(" --seq-len ", to.data.seq_len);
  if (to.sharding.precision != from.sharding.precision)
    flags += to.sharding.precision == Precision::bf16 ? " --precision bf16" : " --precision bf16-lean";
  if (to.device.attention != from.device.attention) flags += " --attention own";
  return flags;
}

std::string describe(const Trial& given, const Trial& changed) {
  const TrainingConfig &from = given.config, &to = changed.config;
  std::string flags = flags_between(from, to);
  if (given.shard_size() < given.ranks && changed.shard_size() != given.shard_size())
    flags += cat(" --shard-ranks ", changed.shard_size());
  std::string text = cat("It fits", flags.empty() ? "" : " with", flags);
  text += changed.ranks == given.ranks ? "." : cat(" on ", changed.ranks, " ranks that each have this much memory.");
  if (to.sharding.precision != from.sharding.precision && to.sharding.precision == Precision::bf16_lean)
    text += " That precision keeps no fp32 copy of the weights, and sums the gradients in bf16.";
  if (to.device.attention != from.device.attention) text += " Our own attention is much slower than cuDNN's.";
  return text;
}

// The cheapest form of a run that fits on the same ranks and in the same precision, if there is one.
std::optional<Trial> on_same_ranks(Trial trial) {
  if (!trial.squeezed().fits()) trial.config.sharding.recompute = Recompute::block;
  trial = trial.squeezed();
  return trial.fits() ? std::optional(trial) : std::nullopt;
}

// LoRA trains something other than was asked for, and a base in 4 bits is another model. So these are offered beside
// the other advice, and never in its place.
std::string offer_lora(const Trial& given) {
  Trial trial = given;
  const bool has_lora = given.config.lora.is_on();
  if (!has_lora) trial.config.lora.rank = 16;
  if (const auto fitting = on_same_ranks(trial); fitting && !has_lora) {
    return cat(" Or fine-tune with LoRA, which fits on the same ranks: --lora-rank 16",
               flags_between(given.config, fitting->config), ".");
  }
  if (!unquantizable_in(make_units(given.config.model)[block_unit(0)]).empty()) return "";
  trial.config.lora.quantize = Quantize::nf4;
  const auto fitting = on_same_ranks(trial);
  if (!fitting || given.config.lora.quantize == Quantize::nf4) return "";
  return cat(" Or ", has_lora ? "" : "fine-tune with LoRA, and ",
             "round the frozen weights to 4 bits, which changes the ",
             "result and fits on the same ranks:", has_lora ? "" : " --lora-rank 16", " --quantize nf4",
             flags_between(given.config, fitting->config), ".");
}

std::string advise(const Trial& given) {
  const std::vector<Trial> all = alternatives_to(given);
  const auto first = std::ranges::find_if(all, &Trial::fits);
  // The first two alternatives keep the precision and the hardware, so they need no other offer.
  if (first != all.end()) return describe(given, *first) + (first - all.begin() < 2 ? "" : offer_lora(given));

  // Every GPU that we support could hold 4 GB of buffers, so below that it is the budget that is at fault.
  const i64 buffers = all.back().on(2).bytes().buffers;
  return cat(
      "No number of ranks is enough, since the buffers for the layers in flight take ", in_bytes(buffers), " on each. ",
      buffers > std::max(4e9, 1.0 * given.budget) ? "On a device of this size, such layers need tensor parallelism."
                                                  : "Give each rank more memory, or choose a smaller model.",
      offer_lora(given));
}

}  // namespace

i64 largest_micro_batch(const TrainingConfig& config, i64 ranks, i64 budget, bool batch_is_fixed) {
  const i64 T = config.data.seq_len, sequences = config.data.batch_tokens / T;
  const auto bytes_at = [&](i64 B) {
    Trial trial{config, ranks, budget};
    trial.config.data.micro_batch = B;
    if (!batch_is_fixed) trial.config.data.batch_tokens = config.data.micro_batches() * B * T;
    return trial.bytes();
  };
  // cuDNN's scratch rises and falls with the micro-batch's divisors, so the bisection must leave it out.
  const i64 most = std::min(most_micro_batch_tokens / T, batch_is_fixed ? sequences : INT64_MAX);
  const i64 without_scratch = last_where(most, [&](i64 B) {
    const Bytes bytes = bytes_at(B);
    return bytes.total() - bytes.attention_scratch <= budget;
  });
  for (i64 B = without_scratch; B > 0; --B) {
    if ((!batch_is_fixed || sequences % (B * config.sharding.replicas) == 0) && bytes_at(B).total() <= budget) return B;
  }
  return 0;
}

std::string diagnose(const TrainingConfig& config, i64 ranks, const Budget& budget) {
  const Trial given{config, ranks, budget.bytes};
  if (given.fits()) return "";
  const Bytes bytes = given.bytes();
  const std::string scratch =
      bytes.attention_scratch > 0 ? ", cuDNN's scratch " + in_bytes(bytes.attention_scratch) : "";
  return cat("each rank needs ", in_bytes(bytes.total()), " of memory (state ", in_bytes(bytes.state()), ", buffers ",
             in_bytes(bytes.buffers), ", activations ", in_bytes(bytes.activations), scratch, ") but has ",
             in_bytes(budget.bytes), " (", budget.source, "). ", budget.remedy, advise(given));
}

// Every rank measures here before any rank allocates.
i64 require_memory(Backend& backend, const TrainingConfig& config, const Placement& placement) {
  const i64 ranks = backend.comm().size(), limit = config.device.memory_limit;
  i64 spare = 0;
  backend.comm().host().agree([&] {
    const Budget budget = config.device.is_gpu() ? gpu_budget(placement, backend.free_gpu_bytes(), ranks, limit)
                                                 : host_budget(placement, limit);
    if (const std::string problem = diagnose(config, ranks, budget); !problem.empty()) throw Error(problem);
    spare = room_for_copy(placement, config.device, make_plan(config, ranks).bytes.total());
  });
  return spare;
}
