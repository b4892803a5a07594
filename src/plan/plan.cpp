#include "src/plan/plan.h"

#include "src/base/words.h"
#include "src/train/memory.h"

namespace {

// This counts the collectives that fsdp.cpp and model.cpp make. A test holds it equal to what a step really sends.
Plan with_traffic(Plan plan, const TrainingConfig& config, const Layout& layout) {
  const ShardingConfig& sharding = config.sharding;
  const i64 rounds = config.data.accumulation_rounds(layout.ranks);
  double elements = 0,
         frozen_elements = 0;  // What a rank sends to gather or scatter the trained units once, and the others.
  for (const Unit& unit : layout.units) {
    double& sum = unit.frozen ? frozen_elements : elements;
    sum += sent_by_each(unit.size, layout.ranks);
  }
  const double model = elements * size_of(sharding.weight_type());
  const double block = sent_by_each(layout.units[block_unit(0)].size, layout.ranks) * size_of(sharding.weight_type());

  // Stages 1 and 2 gather the trained units once. Stage 3 gathers the frozen ones too, and the blocks again for
  // every further pass, forward or backward, except for the two that the pass before left in the buffers.
  double weights = sharding.slices_optimizer() ? model : 0;
  if (sharding.slices_weights()) {
    weights += frozen_elements * size_of(sharding.weight_type());
    weights += block * (2 * rounds - 1) * std::max<i64>(config.model.layers - 2, 0);
  }

  const bool ordered = sharding.reduce == Reduce::ordered;
  double gradients = model * (ordered || sharding.slices_gradients() ? rounds : 1);
  if (!sharding.slices_optimizer()) gradients += ordered ? elements * size_of(sharding.gradient_type()) : model;

  plan.wire_bytes = weights + gradients + 2 * sent_by_each(sizeof(StepTotals), layout.ranks);
  plan.all_to_all_bytes = ordered ? model * rounds : 0;
  return plan;
}

}  // namespace

Plan make_plan(const TrainingConfig& config, i64 ranks) {
  const Layout layout = make_layout(config, ranks);
  return with_traffic({layout.parameter_count, layout.trained_count, Memory(config, layout).arena.used, 0}, config,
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

std::string idle_ranks(const DataConfig& data, i64 ranks) {
  const i64 G = data.micro_batches();
  if (G % ranks == 0) return "";
  return cat("A step has ", G, " micro-batches, so ", ranks - G % ranks, " of ", ranks,
             " ranks idle in its last round. ", "--batch-tokens ", round_up(G, ranks) * data.micro_batch_tokens(),
             " would fill them.");
}
