#include "src/model/model.h"

#include "src/model/head_rows.h"

// ---- Memory ----

Activations::Activations(Arena& arena, const TrainingConfig& config)
    : family(make_family(config.model)), config_(config), adapter_width_(adapter_scratch_width(config)) {
  family->take_constants(arena, config.longest_pass());
  if (config.lora.quantize == Quantize::nf4) {
    const i64 size = make_layout(config, 1).units[block_unit(0)].widened_size;
    widened_block = arena.take(&Bytes::buffers, config.sharding.weight_type(), 1, size);
  }
  start_ = arena;
  arena = arrange(config.data.micro_batch, config.longest_pass());
}

Arena Activations::arrange(i64 B, i64 T, const Tensor& positions) {
  const ModelConfig& model = config_.model;
  Arena arena = start_;
  const ActivationAllocator allocator{
      .arena = arena,
      .type = config_.sharding.weight_type(),
      .shape = model.attention_shape(B, T, bool{positions}),
      .positions = positions,
      .saved_blocks = config_.sharding.recompute == Recompute::block ? 1 : model.layers};
  family->take_activations(allocator);
  residual.resize(model.layers + 1);
  for (Tensor& input : residual) input = allocator.take(model.width);
  for (Tensor* tensor : {&normed, &d_residual, &d_normed}) *tensor = allocator.take(model.width);
  normed_stats = allocator.take_f32(2);
  adapter_scratch = arena.take(&Bytes::activations, allocator.type, round_up(B * T, 128), adapter_width_);
  // All M rows of logits could outweigh every other activation. This many let the head's products run at full speed.
  const i64 rows = std::min<i64>(B * T, config_.device.is_gpu() ? 8192 : 512);
  logits = arena.take(&Bytes::activations, allocator.type, rows, model.padded_vocab());
  return arena;
}

// A family asks for its tensors in the order in which it described them, so each call returns the next one.
TensorOf Model::tensors_in(i64 unit, const Tensor& flat) const {
  return [next = fsdp_.layout.units[unit].parameters.begin(), flat](const Parameter&) mutable {
    return next++->view(flat);
  };
}

// ---- The passes ----

// Computes a_.normed from (B, T) tokens. It leaves the root acquired, because the head needs the token table again.
Root Model::forward(const Tensor& tokens, const Tensor& positions, bool masked) {
  const i64 L = config_.model.layers;
  a_.arrange(tokens.rows, tokens.cols, masked ? positions : Tensor{});
  fsdp_.prefetch(root_unit);
  fsdp_.prefetch(block_unit(0));
  const Root root = family_.root(weights_of(root_unit));
  adapters_.acquire(a_.adapter_scratch);

  // Embedding: (B, T) tokens -> (M, C).
  Residual x{.in = a_.residual[0]};
  device_.run(Embedding{.out = x.in,
                        .tokens = tokens,
                        .token_table = root.token_table,
                        .position_table = root.position_table,
                        .positions = positions});

  // The blocks. Block l + 1 travels while block l computes, so no more than two are ever whole on this rank.
  // After the last block comes the head's unit, if it has one.
  for (i64 l = 0; l < L; ++l) {
    if (l + 1 < L || !config_.model.tied) fsdp_.prefetch(block_unit(l + 1));
    const Tensor weights = acquire_block(l);
    x = family_.forward(adapters_.runner(l, weights), l, tensors_in(block_unit(l), weights), x, false);
    x.sum = a_.residual[l + 1];
    fsdp_.release(block_unit(l));
  }

  // The final norm.
  device_.run(Norm{.out = a_.normed,
                   .stats = a_.normed_stats,
                   .sum = x.sum,
                   .in = x.in,
                   .branch = x.branch,
                   .weight = root.norm_weight,
                   .bias = root.norm_bias,
                   .kind = root.norm_kind,
                   .epsilon = static_cast<float>(config_.model.norm_epsilon)});
  return root;
}

// The output head and the loss: (M, C) -> (M, V) logits -> a loss for each row. If there is a d_root, this is their
// backward pass too. A few rows go all the way through before the next begin, so the logits never all exist at once.
void Model::head(const Root& root, const Root* d_root, const Batch& batch, ExactSum* loss) {
  const bool tied = config_.model.tied;
  const Tensor weight = tied ? root.token_table : head_in(fsdp_.acquire(head_unit()));
  Tensor d_weight;
  if (d_root) d_weight = tied ? d_root->token_table : head_in(fsdp_.acquire_gradient(head_unit()));

  // The step's loss is a mean over all of its tokens. Dividing here leaves the ranks nothing to do but add.
  // If some targets do not count, as in conversations, the update makes up for that: see Totals::recount.
  const float gradient_scale = d_root ? static_cast<float>(1.0 / config_.data.batch_tokens) : 0;
  const HeadRows all(device_, a_, batch);
  for (i64 first = 0; first < all.in.rows; first += a_.logits.rows) {
    const i64 rows = std::min(a_.logits.rows, all.in.rows - first);
    const Tensor normed = all.in.row_range(first, rows), logits = a_.logits.row_range(0, rows);
    device_.run(Linear{.out = logits, .in = normed, .weight = weight});
    device_.run(CrossEntropy{.logits = logits,
                             .loss = loss,
                             .targets = batch.targets.slice(first, rows),
                             .vocab = config_.model.vocab,
                             .gradient_scale = gradient_scale});
    if (!d_root) continue;
    // The cross-entropy has replaced the logits by their gradient.
    device_.run(LinearBackward{.d_in = all.d_in.row_range(first, rows),
                               .d_weight = d_weight,
                               .d_out = logits,
                               .in = normed,
                               .weight = weight,
                               .overwrite = first == 0});
  }
  if (d_root) all.return_gradient();
  if (!tied) fsdp_.release(head_unit());
  if (!tied && d_root) fsdp_.reduce_gradient(head_unit());
}

// Takes the gradient from a_.d_normed back to the embeddings.
void Model::backward(const Root& root, const Root& d_root, const Batch& batch) {
  const i64 L = config_.model.layers;

  // The final norm.
  device_.run(NormBackward{.d_x = a_.d_residual,
                           .d_weight = d_root.norm_weight,
                           .d_bias = d_root.norm_bias,
                           .d_out = a_.d_normed,
                           .x = a_.residual[L],
                           .stats = a_.normed_stats,
                           .weight = root.norm_weight,
                           .overwrite = true,
                           .kind = root.norm_kind});

  // The blocks, from the last to the first. The forward pass left the last two in the buffers. From then on, while one
  // block computes, the weights of the block below it arrive and the gradient of the block above it leaves.
  for (i64 l = L - 1; l >= 0; --l) {
    const Tensor weights = acquire_block(l);
    const Runner runner = adapters_.runner(l, weights);
    // With activation checkpointing all blocks save into the same memory, where only the last block's activations are
    // left.
    if (config_.sharding.recompute == Recompute::block && l + 1 < L) {
      family_.forward(runner, l, tensors_in(block_unit(l), weights), {.in = a_.residual[l]}, true);
    }
    family_.backward(runner, {.layer = l,
                              .weights = tensors_in(block_unit(l), weights),
                              .gradients = gradients_of(block_unit(l)),
                              .input = a_.residual[l],
                              .d_residual = a_.d_residual,
                              .d_normed = a_.d_normed});
    fsdp_.release(block_unit(l));
    // Block l - 2 takes the buffer that was just released. Its gather goes before the gradient, because compute needs
    // those weights before it needs the gradient's buffer again.
    if (l >= 2) fsdp_.prefetch(block_unit(l - 2));
    fsdp_.reduce_gradient(block_unit(l));
  }

  // The embedding.
  if (!d_root.token_table) return;  // It is frozen.
  device_.run(EmbeddingBackward{.d_token_table = d_root.token_table,
                                .d_position_table = d_root.position_table,
                                .d_out = a_.d_residual,
                                .tokens = batch.tokens,
                                .order = batch.order,
                                .positions = batch.positions,
                                .position_order = batch.position_order});
}

void Model::release_root() {
  fsdp_.release(root_unit);
  adapters_.release();
}

void Model::train(const Batch& batch, ExactSum* loss) {
  const Root root = forward(batch.tokens, batch.positions, batch.masked);
  const Root d_root = family_.root(gradients_of(root_unit));
  adapters_.acquire_gradient();
  head(root, &d_root, batch, loss);
  backward(root, d_root, batch);
  release_root();
  fsdp_.reduce_gradient(root_unit);
  adapters_.reduce_gradient();
}

void Model::evaluate(const Batch& batch, ExactSum* loss) {
  head(forward(batch.tokens, batch.positions, batch.masked), nullptr, batch, loss);
  release_root();
}

Tensor Model::predict(const Tensor& tokens, i64 position) {
  const Root root = forward(tokens);
  const Tensor logits = a_.logits.row_range(0, 1);
  const Tensor weight = config_.model.tied ? root.token_table : head_in(fsdp_.acquire(head_unit()));
  device_.run(Linear{.out = logits, .in = a_.normed.row_range(position, 1), .weight = weight});
  if (!config_.model.tied) fsdp_.release(head_unit());
  release_root();
  return logits;
}
