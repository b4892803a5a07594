// What describes a run, as plain structs. Each part of the program receives only the struct that it needs.
// src/setup/flags.cpp says what each field means. A field whose default depends on other things starts as `unset`,
// and start-up fills it in.
#pragma once

#include <array>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "kernels/cuda/card.h"
#include "kernels/ops.h"

constexpr i64 unset = -2;

enum class FamilyKind { gpt2, llama };

// What start-up must know of a family. All that it computes is in its file under src/model.
struct FamilyFacts {
  const char* name;              // In checkpoints and metrics.
  i64 longest_default_sequence;  // Llama's contexts reach 131,072, which nobody wants by default.
  i64 least_bpe_vocab;           // A model with a smaller vocabulary, and no tokenizer, is taken to read bytes.
  bool has_usual_tokenizer;      // data/prepare.py uses it unless it is told another.
  bool flags_describe_it;        // Otherwise a checkpoint stores its config.json too.
  bool has_inner_sizes;          // --kv-heads and --mlp-width apply.
  bool has_rotary_positions;
  bool may_be_untied;
};

// In the order of FamilyKind.
constexpr FamilyFacts families[] = {
    {.name = "gpt2",
     .longest_default_sequence = INT64_MAX,
     .least_bpe_vocab = 50257,
     .has_usual_tokenizer = true,
     .flags_describe_it = true,
     .has_inner_sizes = false,
     .has_rotary_positions = false,
     .may_be_untied = false},
    {.name = "llama",
     .longest_default_sequence = 2048,
     .least_bpe_vocab = 257,
     .has_usual_tokenizer = false,
     .flags_describe_it = false,
     .has_inner_sizes = true,
     .has_rotary_positions = true,
     .may_be_untied = true},
};

// The frequencies of rotary position embeddings (RoPE). src/model/llama.cpp has the formulas.
struct RopeConfig {
  double theta = 1e4;
  std::string type = "default";  // Or "linear", which uses only the factor, or "llama3", or "yarn".
  double factor = 1, low_factor = 1, high_factor = 4;
  i64 original_context = 8192;
  double attention_factor = 1;
};

struct ModelConfig {
  i64 layers = unset, heads = unset, width = unset, context = unset, vocab = unset;
  FamilyKind family = FamilyKind::gpt2;

  // GPT-2 leaves all of these as they are. Llama's dialects, such as Mistral and Qwen, have some of them switched on.
  i64 kv_heads = unset, mlp_width = unset;
  bool tied = true;  // Is the token table the output head too?
  RopeConfig rope = {};
  double norm_epsilon = 1e-5;
  i64 head_size = unset;  // If it is unset, the heads share out the width.
  bool qkv_bias = false, out_bias = false, mlp_bias = false, head_norms = false;
  bool is_stored_fused = false;     // Do its files have q, k and v as one tensor, and gate and up, as we do?
  std::vector<bool> has_rope = {};  // For each layer. If it is empty, all have rotary positions.
  // The model's attention looks back only this far. Ours sees all, so sequences must be no longer.
  i64 window = INT64_MAX;

  std::string source = {};  // A pretrained model's config.json, whose other keys an export passes on.

  const FamilyFacts& facts() const { return families[static_cast<int>(family)]; }
  // The token table gets extra rows, so that the head's matrix products have sizes that a GPU likes.
  i64 padded_vocab() const { return round_up(vocab, 128); }
  AttentionShape attention_shape(i64 B, i64 T, bool packed = false) const {
    return {.B = B,
            .T = T,
            .H = heads,
            .D = head_size == unset ? width / heads : head_size,
            .K = kv_heads == unset ? heads : kv_heads,
            .packed = packed};
  }
};

// Sizes are bounded so that no product of them overflows 64 bits.
inline const ModelConfig largest_model{.layers = 10'000,
                                       .heads = 1 << 14,
                                       .width = 1 << 17,
                                       .context = 1 << 20,
                                       .vocab = 1 << 24,
                                       .kv_heads = 1 << 14,
                                       .mlp_width = 1 << 19};
constexpr i64 most_micro_batch_tokens = 1 << 24;

// The size that a name such as "d12" stands for, if any. The two tiny ones leave the vocabulary to the data.
std::optional<ModelConfig> named_model(const std::string& name);

// Throws if the sizes do not make a model. `where` starts the message.
void check_model(const ModelConfig& model, const std::string& where);

// Such as "4608 or 5120", for a message about a value that is no multiple of something.
std::string nearest_multiples(i64 value, i64 of);

enum class Quantize { none, nf4 };

// With a rank above 0, the model is frozen, and small adapters are trained in its place. See src/model/lora.h.
struct LoraConfig {
  i64 rank = 0;
  double alpha = 32;
  std::string modules = {};  // The ends of the adapted modules' names, between commas. If it is empty, all are adapted.
  Quantize quantize = Quantize::none;  // How the frozen blocks' matrices are held.

  bool is_on() const { return rank > 0; }
  float scale() const { return static_cast<float>(alpha / rank); }
};
constexpr i64 most_lora_rank = 4096, most_lora_alpha = 1'000'000;

// What decides attention's shape in a pass on a GPU: its length, and whether conversations must be kept apart.
struct PassKind {
  i64 T;
  bool masked;

  auto operator<=>(const PassKind&) const = default;
};

// A step trains on batch_tokens tokens, cut into G micro-batches of B = micro_batch sequences of T = seq_len tokens.
// None of these depends on the number of ranks. The ranks only share the micro-batches out. If there are more of
// those than ranks, a step takes several rounds, which is gradient accumulation.
struct DataConfig {
  std::string train, val, watched;
  i64 seq_len = unset, micro_batch = 4, batch_tokens = unset;
  bool no_shuffle = false, overfit = false;
  // These are no flags. They say whether the data has rows of conversations, and whether a row may hold several.
  bool has_rows = false, packed = false;
  // Nor is this. If the rows have been read ahead, it holds the kind of pass that each would make by itself.
  std::optional<std::set<PassKind>> row_kinds = {};

  i64 micro_batch_tokens() const { return micro_batch * seq_len; }
  i64 micro_batches() const { return batch_tokens / micro_batch_tokens(); }
};

enum class Schedule { cosine, linear, constant, wsd };

struct OptimizerConfig {
  i64 steps = 200, warmup = unset;
  Schedule schedule = Schedule::cosine;
  double lr = unset, final_lr_fraction = 0.1, weight_decay = 0.1, beta1 = 0.9, beta2 = 0.95, clip = 1;

  bool operator==(const OptimizerConfig&) const = default;
};

enum class Reduce { ordered, native };
enum class Recompute { none, block };  // Activation checkpointing.
enum class Precision { fp32, bf16, bf16_lean, by_device };

// The choices that trade memory for traffic, time or precision.
struct ShardingConfig {
  i64 stage = 3;
  Reduce reduce = Reduce::ordered;
  Recompute recompute = Recompute::none;
  Precision precision = Precision::by_device;
  i64 replicas = 1, shard_ranks = unset;  // For hybrid sharding: see src/fsdp/replicas.h.

  // The ZeRO stages are no more than these three facts.
  bool slices_optimizer() const { return stage >= 1; }
  bool slices_gradients() const { return stage >= 2; }
  bool slices_weights() const { return stage >= 3; }

  // Activations, and each micro-batch's gradient, have the weights' type. gradient_type is that of the step's sum.
  Type weight_type() const { return precision == Precision::fp32 ? Type::f32 : Type::bf16; }
  Type gradient_type() const { return precision == Precision::bf16_lean ? Type::bf16 : Type::f32; }
  bool has_master() const { return precision == Precision::bf16; }

  // Of this many ranks, how many slice the weights among them. Without replicas, all do. Otherwise it is shard_ranks,
  // or the next number that cuts the ranks into equal groups, and into no more of those than there are replicas.
  i64 shard_size(i64 ranks) const {
    const i64 groups = std::min(replicas, ranks / std::clamp<i64>(shard_ranks, 1, ranks));
    return ranks / largest_divisor(ranks, groups);
  }
};

enum class DeviceKind { automatic, cuda, cpu };
enum class AttentionKind { automatic, own };

struct DeviceConfig {
  DeviceKind kind = DeviceKind::automatic;
  AttentionKind attention = AttentionKind::automatic;
  i64 threads = unset, memory_limit = unset;
  CardKind card = {};  // This is no flag: start-up asks the GPU.

  bool is_gpu() const { return kind == DeviceKind::cuda; }
};

// All that a training step depends on.
struct TrainingConfig {
  i64 seed = 42;
  ModelConfig model;
  LoraConfig lora;
  DataConfig data;
  OptimizerConfig optimizer;
  ShardingConfig sharding;
  DeviceConfig device;

  // How many micro-batches each of this many ranks computes in a step, idle ranks included.
  i64 accumulation_rounds(i64 ranks) const {
    const i64 S = sharding.shard_size(ranks), R = sharding.replicas;
    return ceil_div(R, ranks / S) * ceil_div(data.micro_batches() / R, S);
  }

  // cuDNN takes packed sequences only in multiples of 128.
  i64 longest_pass() const { return data.packed && device.is_gpu() ? round_up(data.seq_len, 128) : data.seq_len; }
  AttentionShape attention_shape(PassKind pass) const {
    return model.attention_shape(data.micro_batch, pass.T, pass.masked);
  }
  AttentionShape attention_shape() const { return attention_shape({longest_pass(), data.packed}); }
};

struct SamplingConfig {
  std::string prompt;
  i64 generate = unset, every = 0;
  double temperature = 1;
};

enum class ExportType { fp32, bf16 };

struct OutputConfig {
  std::string folder, export_to, export_adapter_to, trace;
  ExportType export_type = ExportType::fp32;
  bool export_best = false;
  i64 checkpoint_every = 100, keep = 2, keep_every = 0;
  i64 val_every = 50, val_batches = 8;
  bool val_from_start = false;

  bool exports() const { return !export_to.empty() || !export_adapter_to.empty(); }
  bool saves() const { return checkpoint_every > 0 || keep_every > 0; }
  bool is_milestone(i64 step) const { return keep_every > 0 && step % keep_every == 0; }
  // A save is due at the multiples of each of these that is not 0. Any validated step may prove to be the best.
  std::array<i64, 3> save_intervals() const {
    return {checkpoint_every, keep_every, export_best && checkpoint_every > 0 ? val_every : 0};
  }
};
