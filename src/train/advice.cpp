#include "src/train/advice.h"

#include "src/base/words.h"

namespace {

// By bisection, the largest number up to `most` for which a test holds, or 0. It must hold for all smaller ones too.
i64 last_where(i64 most, const std::function<bool(i64)>& holds) {
  i64 found = 0;
  for (i64 step = i64{1} << 30; step > 0; step /= 2) {
    if (found + step <= most && holds(found + step)) found += step;
  }
  return found;
}

// A run that might be recommended, and the memory that it must fit in.
struct Trial {
  TrainingConfig config;
  i64 ranks, budget;

  Bytes bytes() const { return make_plan(config, ranks).bytes; }
  bool fits() const { return bytes().total() <= budget; }

  // A GPU that has peers loses some of its memory to NCCL.
  Trial on(i64 count) const {
    const i64 lost = config.device.is_gpu() ? library_allowance(count) - library_allowance(ranks) : 0;
    return {config, count, budget - lost};
  }

  // Returns 0 if no number of ranks is enough.
  i64 fewest_ranks() const {
    constexpr i64 most = 1 << 16;
    const i64 too_few = last_where(most, [&](i64 more) { return !on(ranks + more).fits(); });
    return too_few == most ? 0 : ranks + too_few + 1;
  }

  // Each of these lowers one setting until the run fits, and returns whether it then does.
  bool lower_micro_batch() {
    if (fits()) return true;
    const i64 B = largest_micro_batch(config, ranks, budget, true);
    if (B > 0) config.data.micro_batch = B;
    return B > 0;
  }
  bool halve_sequences() {
    i64& T = config.data.seq_len;
    while (T > 1 && !fits()) T = largest_divisor(T, T / 2);
    return fits();
  }
};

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

// What a user pays for those flags, apart from a little speed.
std::string price_between(const TrainingConfig& from, const TrainingConfig& to) {
  std::string price;
  if (to.sharding.precision != from.sharding.precision && to.sharding.precision == Precision::bf16_lean)
    price += " That precision keeps no fp32 copy of the weights, and sums the gradients in bf16.";
  if (to.device.attention != from.device.attention) price += " Our own attention is much slower than cuDNN's.";
  return price;
}

// The changes that need no other flag, where one of them is enough.
std::string with_one_flag(const Trial& given) {
  Trial sharded = given;
  while (sharded.config.sharding.stage < 3) {
    ++sharded.config.sharding.stage;
    if (!sharded.fits()) continue;
    return cat("Too much state is replicated on every rank: --stage ", sharded.config.sharding.stage,
               " is the lowest stage that fits.");
  }

  const std::string cause = "The activations are too large, and sharding will not help with those: ";
  Trial smaller = given, recomputed = given;
  recomputed.config.sharding.recompute = Recompute::block;
  if (smaller.lower_micro_batch()) {
    return cat(cause, "--micro-batch ", smaller.config.data.micro_batch, " fits",
               recomputed.fits() ? ", and so does --recompute block." : ".");
  }
  return recomputed.fits() ? cause + "--recompute block fits." : "";
}

// The innermost loop tries the cheapest change first. Recomputation costs a third more time, a lower precision changes
// the arithmetic, and our own attention costs most of the speed.
std::string with_several_flags(const Trial& given) {
  const TrainingConfig& config = given.config;
  std::vector<Precision> precisions{config.sharding.precision};
  if (precisions.back() == Precision::fp32) precisions.push_back(Precision::bf16);
  if (precisions.back() == Precision::bf16) precisions.push_back(Precision::bf16_lean);

  for (const AttentionKind attention : {config.device.attention, AttentionKind::own}) {
    for (const Precision precision : precisions) {
      for (const Recompute recompute : {config.sharding.recompute, Recompute::block}) {
        Trial trial = given;
        trial.config.device.attention = attention;
        trial.config.sharding = {3, config.sharding.reduce, recompute, precision};
        if (!trial.lower_micro_batch()) continue;
        trial.config.sharding.stage = config.sharding.stage;
        while (!trial.fits()) ++trial.config.sharding.stage;
        return cat("On the same ranks, it fits with", flags_between(config, trial.config), ".",
                   price_between(config, trial.config));
      }
    }
  }
  return "";
}

// LoRA trains something else than was asked for, so it is offered beside the other advice and never in its place.
std::string with_lora(const Trial& given) {
  const TrainingConfig& config = given.config;
  if (config.lora.is_on()) return "";
  Trial trial = given;
  trial.config.lora.rank = 16;
  trial.config.sharding.stage = 3;
  if (!trial.lower_micro_batch()) trial.config.sharding.recompute = Recompute::block;
  if (!trial.lower_micro_batch()) return "";
  return cat(" Or fine-tune with LoRA, which fits on the same ranks: --lora-rank 16",
             flags_between(config, trial.config), ".");
}

std::string with_more_ranks(const Trial& given) {
  Trial trial = given;
  trial.config.sharding.stage = 3;
  const Bytes bytes = given.bytes();
  if (const i64 ranks = trial.fewest_ranks(); ranks > 0 && bytes.lasting() >= bytes.activations) {
    return cat("The model's state is too large for ", counted(given.ranks, "rank"), ": it fits with --stage 3 on ",
               ranks, " ranks that each have this much memory.");
  }
  trial.config.sharding.recompute = Recompute::block;
  trial.config.data.micro_batch = 1;
  const i64 ranks = trial.fewest_ranks();
  if (ranks == 0) return "";
  return cat("Both the state and the activations are too large: it fits with --stage 3 --recompute block ",
             "--micro-batch 1 on ", ranks, " ranks that each have this much memory.");
}

// No number of ranks helps, so what does not shrink with them is too large: the buffers, or a single sequence.
std::string beyond_sharding(const Trial& given) {
  Trial trial = given;
  trial.config.sharding.stage = 3;
  trial.config.sharding.recompute = Recompute::block;
  trial.config.data.micro_batch = 1;
  // Every GPU that we support could hold 4 GB of buffers, so below that it is the budget that is at fault.
  const std::string more_memory = "Give each rank more memory, or choose a smaller model.";
  if (const i64 buffers = trial.on(2).bytes().buffers; buffers > trial.budget) {
    return cat("The buffers for the layers in flight alone take ", in_bytes(buffers), ", on any number of ranks. ",
               buffers > 4e9 ? "On a device of this size, such layers need tensor parallelism." : more_memory);
  }
  if (!trial.halve_sequences()) return "No number of ranks is enough at this length. " + more_memory;
  return cat("A single sequence is too long for any number of ranks. It fits with",
             flags_between(given.config, trial.config), ".");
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
    if ((!batch_is_fixed || sequences % B == 0) && bytes_at(B).total() <= budget) return B;
  }
  return 0;
}

std::string diagnose(const TrainingConfig& config, i64 ranks, const Budget& budget) {
  const Trial given{config, ranks, budget.bytes};
  if (given.fits()) return "";
  std::string advice = with_one_flag(given);
  const std::string offer = advice.empty() ? with_lora(given) : "";
  for (const auto advise : {with_several_flags, with_more_ranks, beyond_sharding}) {
    if (advice.empty()) advice = advise(given);
  }
  const Bytes bytes = given.bytes();
  const std::string scratch =
      bytes.attention_scratch > 0 ? ", cuDNN's scratch " + in_bytes(bytes.attention_scratch) : "";
  return cat("each rank needs ", in_bytes(bytes.total()), " of memory (state ", in_bytes(bytes.lasting()), ", buffers ",
             in_bytes(bytes.buffers), ", activations ", in_bytes(bytes.activations), scratch, ") but has ",
             in_bytes(budget.bytes), " (", budget.source, "). ", budget.remedy, advice, offer);
}
