// Everything that describes a run. cli/flags.cpp says what each field means, and cli/defaults.cpp fills
// in those that are `unset`. Past start-up, none is.
#pragma once

#include <string>

#include "kernels/ops.h"

constexpr i64 unset = -2;

struct ModelShape {
  i64 layers = unset, heads = unset, width = unset, context = unset, vocab = unset;

  i64 padded_vocab() const { return round_up(vocab, 128); }
  bool operator==(const ModelShape&) const = default;
};

enum class Schedule { cosine, linear, constant, wsd };
enum class Reduce { ordered, native };
enum class Recompute { none, block };
enum class DeviceKind { automatic, cuda, cpu };
enum class Precision { fp32, bf16, bf16_lean, by_device };
enum class AttentionKind { automatic, own };

struct Settings {
  std::string model = "tiny";
  ModelShape shape;
  i64 seed = 42;
  std::string tokenizer;  // Not a flag: "bytes", a folder that holds a vocabulary, or empty if none is known.

  std::string train_data, val_data;
  i64 seq_len = unset, micro_batch = 4, batch_tokens = unset;
  bool no_shuffle = false, overfit = false;

  i64 steps = 200, warmup = unset;
  Schedule schedule = Schedule::cosine;
  double lr = unset, final_lr_fraction = 0.1, weight_decay = 0.1, beta1 = 0.9, beta2 = 0.95, clip = 1;

  i64 stage = 3;
  Reduce reduce = Reduce::ordered;
  Recompute recompute = Recompute::none;
  DeviceKind device = DeviceKind::automatic;
  Precision precision = Precision::by_device;
  AttentionKind attention = AttentionKind::automatic;
  i64 threads = unset, memory_limit = unset, plan_ranks = unset;
  double timeout = 600;
  bool plan = false, json = false;

  std::string out, export_to, trace, prompt;
  i64 checkpoint_every = 100, keep = 2, stop_after = unset;
  i64 val_every = 50, val_batches = 8, generate = unset, sample_every = 0;
  double temperature = 1;
  bool resume = false;

  // The ZeRO stages are these three facts.
  bool slices_optimizer() const { return stage >= 1; }
  bool slices_gradients() const { return stage >= 2; }
  bool slices_weights() const { return stage >= 3; }

  Type weight_type() const { return precision == Precision::fp32 ? Type::f32 : Type::bf16; }
  Type gradient_type() const { return precision == Precision::bf16_lean ? Type::bf16 : Type::f32; }
  bool has_master() const { return precision == Precision::bf16; }

  i64 last_step() const { return stop_after == unset || stop_after > steps ? steps : stop_after; }
  i64 micro_batches() const { return batch_tokens / (micro_batch * seq_len); }  // G, in one step
  i64 rounds(i64 ranks) const { return ceil_div(micro_batches(), ranks); }
  AttentionShape attention_shape() const { return {micro_batch, seq_len, shape.heads, shape.width / shape.heads}; }
};
