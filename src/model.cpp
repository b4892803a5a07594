#include "src/model.h"

Model::Model(Device& device, Fsdp& fsdp, const Settings& settings, const Activations& activations)
    : device_(device),
      fsdp_(fsdp),
      settings_(settings),
      a_(activations),
      layers_(settings.shape.layers),
      root_table_(root_table(settings.shape)),
      block_table_(block_table(settings.shape)) {}

// ---- One block. Read one list downwards and the other upwards. ----

// A block leaves its output in two parts, `middle` and `branch`, and the norm that follows adds them into
// residual[l] on its way. That is skipped if residual[l] is already stored.
void Model::norm_input(i64 l, const Tensor& out, const Tensor& stats, const Tensor& weight, const Tensor& bias,
                       bool stored) {
  if (stored) {
    device_.run(LayerNorm{.out = out, .stats = stats, .in = a_.residual[l], .weight = weight, .bias = bias});
  } else {
    device_.run(LayerNorm{.out = out,
                          .stats = stats,
                          .sum = a_.residual[l],
                          .in = a_.saved[l - 1].middle,
                          .branch = a_.branch,
                          .weight = weight,
                          .bias = bias});
  }
}

// `again` is for recomputation: backward needs what the block saves, but not its output.
void Model::block_forward(i64 l, const Block& w, bool again) {
  const Saved& s = a_.saved[l];
  norm_input(l, s.ln1, s.ln1_stats, w.ln1_weight, w.ln1_bias, l == 0 || again);
  device_.run(Linear{.out = s.qkv, .in = s.ln1, .weight = w.qkv_weight, .bias = w.qkv_bias});
  device_.run(Attention{.out = s.attended, .log_sums = s.log_sums, .qkv = s.qkv, .shape = a_.shape});
  device_.run(Linear{.out = a_.branch, .in = s.attended, .weight = w.mix_weight, .bias = w.mix_bias});

  device_.run(LayerNorm{.out = s.ln2,
                        .stats = s.ln2_stats,
                        .sum = s.middle,
                        .in = a_.residual[l],
                        .branch = a_.branch,
                        .weight = w.ln2_weight,
                        .bias = w.ln2_bias});
  device_.run(Linear{.out = s.up, .gelu = s.gelu, .in = s.ln2, .weight = w.up_weight, .bias = w.up_bias});
  if (!again) device_.run(Linear{.out = a_.branch, .in = s.gelu, .weight = w.down_weight, .bias = w.down_bias});
}

// d_residual comes in as the gradient of the block's output, and leaves as that of its input.
void Model::block_backward(i64 l, const Block& w, const Block& d) {
  const Saved& s = a_.saved[l];
  const Tensor &d_residual = a_.d_residual, &d_up = a_.d_wide, &d_ln = a_.d_narrow, &d_attended = a_.d_narrow;
  const Tensor d_qkv = a_.d_wide.view(0, s.qkv.rows, s.qkv.cols);

  // Each list is: the gradients that are produced, the gradient that is given, then what forward read.
  device_.run(LinearBackward{d_up, d.down_weight, d.down_bias, d_residual, s.gelu, w.down_weight});
  device_.run(GeluBackward{d_up, s.up});
  device_.run(LinearBackward{d_ln, d.up_weight, d.up_bias, d_up, s.ln2, w.up_weight});
  device_.run(LayerNormBackward{d_residual, d.ln2_weight, d.ln2_bias, d_ln, s.middle, s.ln2_stats, w.ln2_weight});

  device_.run(LinearBackward{d_attended, d.mix_weight, d.mix_bias, d_residual, s.attended, w.mix_weight});
  device_.run(AttentionBackward{d_qkv, d_attended, s.attended, s.log_sums, s.qkv, a_.shape});
  device_.run(LinearBackward{d_ln, d.qkv_weight, d.qkv_bias, d_qkv, s.ln1, w.qkv_weight});
  device_.run(LayerNormBackward{d_residual, d.ln1_weight, d.ln1_bias, d_ln, a_.residual[l], s.ln1_stats, w.ln1_weight});
}

// ---- The whole model ----

// Leaves the root acquired: the token table is needed again for the head.
Root Model::forward(const Tensor& tokens) {
  fsdp_.prefetch(root_unit);
  fsdp_.prefetch(block_unit(0));
  const Root root = as_root(fsdp_.acquire(root_unit));
  device_.run(Embedding{a_.residual[0], tokens, root.token_table, root.position_table});

  // Block l + 1 travels while block l computes.
  for (i64 l = 0; l < layers_; ++l) {
    if (l + 1 < layers_) fsdp_.prefetch(block_unit(l + 1));
    block_forward(l, as_block(fsdp_.acquire(block_unit(l))), false);
    fsdp_.release(block_unit(l));
  }

  norm_input(layers_, a_.normed, a_.normed_stats, root.ln_weight, root.ln_bias, false);
  return root;
}

// The output head and the loss, and with d_root their backward pass too. A few rows go all the way
// through before the next begin, so the (M, V) logits never exist at once.
void Model::head(const Root& root, const Root* d_root, const Tensor& targets, ExactSum* loss) {
  // The step's loss is a mean over all its tokens. Scaling here leaves the ranks only to add.
  const float gradient_scale = d_root ? static_cast<float>(1.0 / settings_.batch_tokens) : 0;
  for (i64 first = 0; first < a_.normed.rows; first += a_.logits.rows) {
    const i64 rows = std::min(a_.logits.rows, a_.normed.rows - first);
    const Tensor normed = a_.normed.row_range(first, rows), logits = a_.logits.row_range(0, rows);
    device_.run(Linear{.out = logits, .in = normed, .weight = root.token_table});
    device_.run(CrossEntropy{logits, loss, targets.slice(first, rows), settings_.shape.vocab, gradient_scale});
    if (!d_root) continue;
    device_.run(LinearBackward{.d_in = a_.d_narrow.row_range(first, rows),
                               .d_weight = d_root->token_table,
                               .d_out = logits,
                               .in = normed,
                               .weight = root.token_table});
  }
}

void Model::backward(const Root& root, const Root& d_root, const Batch& batch) {
  device_.fill(a_.d_residual, 0);
  device_.run(LayerNormBackward{a_.d_residual, d_root.ln_weight, d_root.ln_bias, a_.d_narrow, a_.residual[layers_],
                                a_.normed_stats, root.ln_weight});

  // Forward left the last two blocks in the buffers. While block l - 1 computes, block l - 2 arrives and
  // the gradient of block l leaves. The gather goes first: compute will be waiting for it sooner.
  for (i64 l = layers_ - 1; l >= 0; --l) {
    const Block weights = as_block(fsdp_.acquire(block_unit(l)));
    if (settings_.recompute == Recompute::block && l + 1 < layers_) block_forward(l, weights, true);
    block_backward(l, weights, as_block(fsdp_.acquire_gradient(block_unit(l))));
    fsdp_.release(block_unit(l));
    if (l >= 2) fsdp_.prefetch(block_unit(l - 2));
    fsdp_.reduce_gradient(block_unit(l));
  }

  device_.run(EmbeddingBackward{d_root.token_table, d_root.position_table, a_.d_residual, batch.tokens, batch.order});
}

void Model::train(const Batch& batch, ExactSum* loss) {
  const Root root = forward(batch.tokens);
  const Root d_root = as_root(fsdp_.acquire_gradient(root_unit));
  head(root, &d_root, batch.targets, loss);
  backward(root, d_root, batch);
  fsdp_.release(root_unit);
  fsdp_.reduce_gradient(root_unit);
}

void Model::evaluate(const Batch& batch, ExactSum* loss) {
  head(forward(batch.tokens), nullptr, batch.targets, loss);
  fsdp_.release(root_unit);
}

Tensor Model::predict(const Tensor& tokens, i64 position) {
  const Root root = forward(tokens);
  const Tensor logits = a_.logits.row_range(0, 1);
  device_.run(Linear{.out = logits, .in = a_.normed.row_range(position, 1), .weight = root.token_table});
  fsdp_.release(root_unit);
  return logits;
}
