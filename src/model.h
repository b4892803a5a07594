// GPT-2's forward and backward passes. The model knows nothing of ranks: it borrows each unit's weights
// from the engine just before it needs them, and hands each unit's gradient over as soon as it is complete.
#pragma once

#include "src/fsdp.h"
#include "src/parameters.h"

class Model {
 public:
  Model(Device& device, Fsdp& fsdp, const Settings& settings, const Activations& activations);

  // These add each position's loss to `loss`, unless it is null.
  void train(const Batch& batch, ExactSum* loss);
  void evaluate(const Batch& batch, ExactSum* loss);

  // The logits that follow one position, as (1, V).
  Tensor predict(const Tensor& tokens, i64 position);

 private:
  Root forward(const Tensor& tokens);
  void head(const Root& root, const Root* d_root, const Tensor& targets, ExactSum* loss);
  void backward(const Root& root, const Root& d_root, const Batch& batch);

  void norm_input(i64 l, const Tensor& out, const Tensor& stats, const Tensor& weight, const Tensor& bias, bool stored);
  void block_forward(i64 l, const Block& w, bool again);
  void block_backward(i64 l, const Block& w, const Block& d);

  Root as_root(const Tensor& flat) const { return name_tensors(root_table_, fsdp_.layout().units[root_unit], flat); }
  Block as_block(const Tensor& flat) const {
    return name_tensors(block_table_, fsdp_.layout().units[block_unit(0)], flat);
  }

  Device& device_;
  Fsdp& fsdp_;
  const Settings& settings_;
  const Activations& a_;
  const i64 layers_;
  const Table<Root> root_table_;
  const Table<Block> block_table_;
};
