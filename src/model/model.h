// The part of a model that all families share: the embedding, the loop over the blocks, the head and the loss.
//
// This is where the model meets FSDP. It borrows each unit's weights from the engine just before it needs them, and
// hands each unit's gradient over as soon as that is complete. It never learns how many ranks there are.
#pragma once

#include "src/fsdp/quantized.h"
#include "src/model/batch.h"
#include "src/model/lora.h"

// The memory that a pass works in. Sharding does not shrink it: every rank computes whole micro-batches.
class Activations {
 public:
  // Takes room for one micro-batch.
  Activations(Arena& arena, const TrainingConfig& config);

  // Arranges the same memory for B sequences of T tokens, which must be no more than a micro-batch has.
  // Returns the arena as it stands after the last tensor.
  Arena arrange(i64 B, i64 T, const Tensor& positions = {});

  std::unique_ptr<Family> family;         // It holds the activations inside the blocks.
  std::vector<Tensor> residual;           // (M, C) each: the input of every block, and then that of the final norm.
  Tensor normed, normed_stats;            // (M, C) and (M, 2): the final norm's output.
  Tensor logits;                          // (some of the M rows, V)
  Tensor d_residual, d_normed;            // (M, C)
  Tensor adapter_scratch, widened_block;  // Only LoRA has these.

 private:
  TrainingConfig config_;
  i64 adapter_width_;
  Arena start_;
};

class Model {
 public:
  Model(Fsdp& fsdp, Activations& activations, const TrainingConfig& config)
      : device_(fsdp.device),
        fsdp_(fsdp),
        a_(activations),
        family_(*activations.family),
        config_(config),
        adapters_(fsdp, config) {
    family_.upload_constants(device_);
  }

  // `train` is a forward and a backward pass, and `evaluate` only a forward pass. Both add the loss of each position
  // to `loss`, unless that is null.
  void train(const Batch& batch, ExactSum* loss);
  void evaluate(const Batch& batch, ExactSum* loss);

  // For one sequence of tokens, returns the (1, V) logits of the token that follows `position`.
  Tensor predict(const Tensor& tokens, i64 position);

 private:
  Root forward(const Tensor& tokens, const Tensor& positions = {}, bool masked = false);
  void head(const Root& root, const Root* d_root, const Batch& batch, ExactSum* loss);
  void backward(const Root& root, const Root& d_root, const Batch& batch);
  void release_root();

  // These borrow a unit's flat array from the engine, and find the family's tensors in it.
  TensorOf weights_of(i64 unit) { return tensors_in(unit, fsdp_.acquire(unit)); }
  TensorOf gradients_of(i64 unit) { return tensors_in(unit, fsdp_.acquire_gradient(unit)); }
  TensorOf tensors_in(i64 unit, const Tensor& flat) const;
  // This is the engine's `acquire`, unless the block is held in 4 bits.
  Tensor acquire_block(i64 layer) { return acquire_widened(fsdp_, block_unit(layer), a_.widened_block); }

  // Only an untied model has this unit. Its one parameter is the head's matrix.
  i64 head_unit() const { return block_unit(config_.model.layers); }
  Tensor head_in(const Tensor& flat) const { return fsdp_.layout.units[head_unit()].parameters[0].view(flat); }

  Device& device_;
  Fsdp& fsdp_;
  Activations& a_;
  const Family& family_;
  const TrainingConfig& config_;
  Adapters adapters_;  // These do nothing without LoRA.
};
