#include "src/plan/plan.h"

#include "src/base/words.h"
#include "src/train/memory.h"

namespace {

// This counts the collectives that fsdp.cpp, replicas.cpp and model.cpp make. A test holds it equal to what a step
// really sends.
Plan with_traffic(Plan plan, const TrainingConfig& config, const Layout& layout) {
  const ShardingConfig& sharding = config.sharding;
  const i64 S = sharding.shard_size(layout.ranks), K = layout.ranks / S;
  const i64 rounds = config.accumulation_rounds(layout.ranks), turns = ceil_div(sharding.replicas, K);
  const i64 weight_size = size_of(sharding.weight_type()), sum_size = size_of(sharding.gradient_type());

  // The elements that a rank sends to gather or scatter all trained units once, the same for the frozen ones, and for
  // the trained ones among its peers.
  double trained = 0, frozen = 0, to_peers = 0;
  for (const Unit& unit : layout.units) {
    (unit.frozen ? frozen : trained) += sent_by_each(unit.size, S);
    if (!unit.frozen) to_peers += sent_by_each(unit.size / S, K);
  }
  const double model = trained * weight_size, block = sent_by_each(layout.units[block_unit(0)].size, S) * weight_size;

  // Stages 1 and 2 gather the trained units once. Stage 3 gathers the frozen ones too, and the blocks again for
  // every further pass, forward or backward, except for the two that the pass before left in the buffers.
  if (sharding.slices_weights()) {
    plan.in_rounds.ring =
        model + frozen * weight_size + block * (2 * rounds - 1) * std::max<i64>(config.model.layers - 2, 0);
  } else if (sharding.slices_optimizer()) {
    plan.once.ring = model;
  }

  const bool ordered = sharding.reduce == Reduce::ordered;
  if (ordered) {
    plan.in_rounds.direct = model * rounds;
  } else if (sharding.slices_gradients()) {
    plan.in_rounds.ring += model * rounds;
  } else {
    plan.once.ring += model * turns * (sharding.slices_optimizer() ? 1 : 2);
  }
  if (!sharding.slices_optimizer() && (ordered || sharding.replicas > 1)) plan.once.ring += trained * sum_size;
  plan.once.ring += 2 * sent_by_each(sizeof(StepTotals), S);

  // Peers exchange a sum in each turn, and then gather the new weights, or in stage 0 the total.
  Traffic& peers = plan.among_peers;
  (ordered ? peers.direct : peers.ring) = to_peers * turns * sum_size;
  peers.ring +=
      to_peers * (sharding.slices_optimizer() ? weight_size : sum_size) + 2 * sent_by_each(sizeof(StepTotals), K);
  return plan;
}

}  // namespace

Plan make_plan(const TrainingConfig& config, i64 ranks) {
  const Layout layout = make_layout(config, ranks);
  return with_traffic({layout.parameter_count, layout.trained_count, Memory(config, layout).arena.used}, config,
                      layout);
}

// This is llm.c's formula, so that the figures compare. It counts the head's padding, and half of the usual attention
// term. An untied token table is left out, since nothing is multiplied by it. A frozen weight takes two
// products, where a trained one takes three.
double flops_per_token(const TrainingConfig& config) {
  const ModelConfig& model = config.model;
  const AttentionShape shape = config.attention_shape();
  const i64 rows_to_add = model.padded_vocab() - model.vocab * (model.tied ? 1 : 2);
  const double weights = make_layout(model, 1).parameter_count + rows_to_add * model.width;
  return (config.lora.is_on() ? 4 * weights + 6.0 * make_layout(config, 1).trained_count : 6 * weights) +
         6.0 * model.layers * shape.H * shape.D * shape.T;
}

std::string idle_ranks(const TrainingConfig& config, i64 ranks) {
  const i64 G = config.data.micro_batches(), R = config.sharding.replicas, S = config.sharding.shard_size(ranks);
  const i64 passes = config.accumulation_rounds(ranks) * ranks, full_replicas = round_up(R, ranks / S);
  if (passes == G) return "";
  const std::string idle =
      R == 1 ? cat(passes - G, " of ", ranks, " ranks idle in its last round")
             : cat("with --replicas ", R, " the ranks idle in ", passes - G, " of their ", passes, " passes");
  const i64 tokens = round_up(G, full_replicas * S) * config.data.micro_batch_tokens();
  const std::string cure = cat(full_replicas == R ? "" : cat(" --replicas ", full_replicas), " --batch-tokens ", tokens,
                               " would fill them.");
  return cat("A step has ", G, G == 1 ? " micro-batch" : " micro-batches", ", so ", idle, ".",
             tokens > INT32_MAX ? "" : cure);
}
