// The Llama family: its parameters, and one block's forward and backward pass.
//
//   x += out_proj(attention(rotary(qkv(rmsnorm(x)))))
//   x += down(swiglu(gate_up(rmsnorm(x))))
//
// Unlike GPT-2, it has no position table: rotary position embeddings (RoPE) rotate the queries and keys instead. It has
// grouped-query attention (GQA), with K key and value heads for H query heads. Its MLP, of width F, is gated (SwiGLU).
// Mistral is the same model, Qwen2 adds a bias to q, k and v, and Qwen3 normalises each query and key head (QK-norm).
// Phi-4 only stores its tensors under other names, and SmolLM3 leaves RoPE out of some layers.
//
// The two passes mirror each other. Read one list downwards and the other upwards.
#include <algorithm>

#include "src/model/family.h"

namespace llama {

// A block's weights, or their gradients. Matrices are (outputs, inputs). Those that the model lacks are left empty.
struct Block {
  Tensor norm1_weight, qkv_weight, qkv_bias, q_norm_weight, k_norm_weight, out_weight, out_bias;
  Tensor norm2_weight, up_weight, up_bias, down_weight, down_bias;
};

// What a block's forward pass leaves for its backward pass.
struct Saved {
  Tensor norm1, norm1_stats;   // (M, C) and (M, 2)
  Tensor projected, qkv;       // (M, (H + 2 K) D): before and after RoPE. Without QK-norm they are one tensor.
  Tensor attended, logsumexp;  // (M, H D), and one value for each head and position
  Tensor middle;               // (M, C): the residual stream between attention and the MLP
  Tensor norm2, norm2_stats;   // (M, C) and (M, 2)
  Tensor gate_up, gated;       // (M, 2 F) and (M, F): before and after SwiGLU
};

// YaRN's share of a pair's frequency that is kept. It falls evenly between the pairs that made two numbers of rotations
// within the original context.
double kept_by_yarn(const RopeConfig& rope, i64 i, i64 D) {
  const auto pair_with = [&](double rotations) {
    return D / 2.0 * portable::log(rope.original_context / (2 * M_PI * rotations)) / portable::log(rope.theta);
  };
  const double first = std::max(std::floor(pair_with(rope.high_factor)), 0.0);
  const double last = std::min(std::ceil(pair_with(rope.low_factor)), D - 1.0);
  return 1 - std::clamp((i - first) / (last == first ? 0.001 : last - first), 0.0, 1.0);
}

// RoPE's frequency for pair i of a head: the angle by which it rotates from one position to the next. The first pairs
// rotate fast and tell neighbours apart. This is in fp32 on purpose, since pretrained models learned that rounding.
float rope_frequency(const RopeConfig& rope, i64 i, i64 D) {
  const float exponent = static_cast<float>(2 * i) / static_cast<float>(D);
  const float frequency = 1 / static_cast<float>(portable::pow(static_cast<float>(rope.theta), exponent));
  // To extend the context, "linear" divides every frequency by the factor. "llama3" divides only those that made few
  // whole rotations within the original context, and blends into the high ones, which it leaves alone.
  const double rotations = static_cast<double>(rope.original_context) * frequency / (2 * M_PI);
  const double blend = std::clamp((rotations - rope.low_factor) / (rope.high_factor - rope.low_factor), 0.0, 1.0);
  double kept = rope.type == "linear" ? 0 : 1;
  if (rope.type == "llama3") kept = blend;
  if (rope.type == "yarn") kept = kept_by_yarn(rope, i, D);
  return static_cast<float>(frequency * (kept + (1 - kept) / rope.factor));
}

class Llama final : public Family {
 public:
  explicit Llama(const ModelConfig& config)
      : config_(config),
        shape_(config.attention_shape(1, 1)),
        C(config.width),
        F(config.mlp_width),
        D(shape_.D),
        epsilon_(static_cast<float>(config.norm_epsilon)) {}

  // ---- Parameters. q, k and v are one matrix, and so are gate and up, so that each takes a single product. ----

  Root root(const TensorOf& tensor) const override {
    Root root;
    root.token_table =
        tensor(table("model.embed_tokens.weight", config_.vocab, config_.padded_vocab(), C, config_.tied));
    root.norm_weight = tensor(vector("model.norm.weight", C, ones));
    root.norm_kind = NormKind::rms_norm;
    return root;
  }

  Block block(const TensorOf& tensor) const {
    const auto only_if = [&](bool present, const Parameter& parameter) {
      return present ? tensor(parameter) : Tensor{};
    };
    StoredForm qkv{.fused = "qkv", .parts = {{"q", shape_.H * D}, {"k", shape_.K * D}, {"v", shape_.K * D}}};
    StoredForm gate_up{.fused = "gate_up", .parts = {{"gate", F}, {"up", F}}};
    if (config_.is_stored_fused) qkv = gate_up = {};
    return {
        .norm1_weight = tensor(vector("input_layernorm.weight", C, ones)),
        .qkv_weight = tensor(stored_as(qkv, matrix("self_attn.qkv_proj.weight", shape_.qkv_width(), C))),
        .qkv_bias =
            only_if(config_.qkv_bias, stored_as(qkv, vector("self_attn.qkv_proj.bias", shape_.qkv_width(), zeros))),
        .q_norm_weight = only_if(config_.head_norms, vector("self_attn.q_norm.weight", D, ones)),
        .k_norm_weight = only_if(config_.head_norms, vector("self_attn.k_norm.weight", D, ones)),
        .out_weight = tensor(matrix("self_attn.o_proj.weight", C, shape_.H * D)),
        .out_bias = only_if(config_.out_bias, vector("self_attn.o_proj.bias", C, zeros)),
        .norm2_weight = tensor(vector("post_attention_layernorm.weight", C, ones)),
        .up_weight = tensor(stored_as(gate_up, matrix("mlp.gate_up_proj.weight", 2 * F, C))),
        .up_bias = only_if(config_.mlp_bias, stored_as(gate_up, vector("mlp.gate_up_proj.bias", 2 * F, zeros))),
        .down_weight = tensor(matrix("mlp.down_proj.weight", C, F)),
        .down_bias = only_if(config_.mlp_bias, vector("mlp.down_proj.bias", C, zeros)),
    };
  }
  void describe_block(const TensorOf& tensor) const override { block(tensor); }
  const char* block_prefix() const override { return "model.layers."; }

  // ---- The RoPE table, and the activations ----

  void take_constants(Arena& arena, i64 T) override { rope_table_ = arena.take(&Bytes::activations, Type::f32, T, D); }

  void upload_constants(Device& device) const override {
    std::vector<float> values(rope_table_.size());
    for (i64 i = 0; i < D / 2; ++i) {
      const float frequency = rope_frequency(config_.rope, i, D);
      for (i64 t = 0; t < rope_table_.rows; ++t) {
        values[t * D + i] = static_cast<float>(portable::cos(static_cast<float>(t) * frequency));
        values[t * D + D / 2 + i] = static_cast<float>(portable::sin(static_cast<float>(t) * frequency));
      }
    }
    for (float& value : values) value *= static_cast<float>(config_.rope.attention_factor);  // It is 1, except in YaRN.
    device.upload(rope_table_, values.data());
  }

  void take_activations(const ActivationAllocator& allocator) override {
    shape_ = allocator.shape;
    positions_ = allocator.positions;
    saved_.resize(allocator.saved_blocks);
    for (Saved& s : saved_) {
      const Tensor qkv = allocator.take(shape_.qkv_width());
      s = {.norm1 = allocator.take(C),
           .norm1_stats = allocator.take_f32(2),
           .projected = config_.head_norms ? allocator.take(qkv.cols) : qkv,
           .qkv = qkv,
           .attended = allocator.take(shape_.H * D),
           .logsumexp = allocator.take_f32(shape_.H),
           .middle = allocator.take(C),
           .norm2 = allocator.take(C),
           .norm2_stats = allocator.take_f32(2),
           .gate_up = allocator.take(2 * F),
           .gated = allocator.take(F)};
    }
    branch_ = allocator.take(C);
    d_wide_ = allocator.take(std::max(2 * F, shape_.qkv_width()));
    d_inner_ = allocator.take(std::max(F, shape_.H * D));
  }

  // ---- The two passes. w holds the block's weights, d their gradients, and s its saved activations. ----

  // clang-format off
  Residual forward(const Runner& ops, i64 layer, const TensorOf& weights, const Residual& x,
                   bool again) const override {
    const Block w = block(weights);
    const Saved& s = saved_[layer % saved_.size()];

    // Attention: (M, C) -> q, k and v (M, (H + 2 K) D) -> attended (M, H D) -> branch (M, C).
    ops.run(Norm{.out = s.norm1, .stats = s.norm1_stats, .sum = x.sum, .in = x.in, .branch = x.branch,
                 .weight = w.norm1_weight, .kind = NormKind::rms_norm, .epsilon = epsilon_});
    ops.run(Linear{.out = s.projected, .in = s.norm1, .weight = w.qkv_weight, .bias = w.qkv_bias});
    if (has_rope(layer)) {
      ops.run(Rotary{.out = s.qkv, .in = s.projected, .rope_table = rope_table_, .shape = shape_,
                     .q_weight = w.q_norm_weight, .k_weight = w.k_norm_weight, .epsilon = epsilon_,
                     .positions = positions_});
    }
    ops.run(Attention{.out = s.attended, .logsumexp = s.logsumexp, .qkv = s.qkv, .shape = shape_,
                      .positions = positions_});
    ops.run(Linear{.out = branch_, .in = s.attended, .weight = w.out_weight, .bias = w.out_bias});

    // MLP: (M, C) -> gate and up (M, 2 F) -> (M, F) -> branch (M, C). Its norm first adds attention's branch.
    ops.run(Norm{.out = s.norm2, .stats = s.norm2_stats, .sum = s.middle, .in = x.value(), .branch = branch_,
                 .weight = w.norm2_weight, .kind = NormKind::rms_norm, .epsilon = epsilon_});
    ops.run(Linear{.out = s.gate_up, .in = s.norm2, .weight = w.up_weight, .bias = w.up_bias});
    ops.run(Swiglu{.out = s.gated, .in = s.gate_up});
    if (!again) ops.run(Linear{.out = branch_, .in = s.gated, .weight = w.down_weight, .bias = w.down_bias});
    return {.in = s.middle, .branch = branch_};
  }

  void backward(const Runner& ops, const BlockBackward& pass) const override {
    const Block w = block(pass.weights), d = block(pass.gradients);
    const Saved& s = saved_[pass.layer % saved_.size()];
    // The MLP's gradients are used up before attention's begin, so the two halves share their scratch.
    const auto like = [](const Tensor& tensor, const Tensor& in) { return in.view(0, tensor.rows, tensor.cols); };
    const Tensor d_gated = like(s.gated, d_inner_), d_gate_up = like(s.gate_up, d_wide_);
    const Tensor d_attended = like(s.attended, d_inner_), d_qkv = like(s.qkv, d_wide_);
    const Tensor d_residual = pass.d_residual, d_norm = pass.d_normed;

    // MLP. As in GPT-2, the norm also takes the bias gradients of the two projections that add into the stream.
    ops.run(LinearBackward{.d_in = d_gated, .d_weight = d.down_weight, .d_out = d_residual, .in = s.gated,
                           .weight = w.down_weight, .overwrite = true});
    ops.run(SwigluBackward{.d_in = d_gate_up, .d_out = d_gated, .in = s.gate_up});
    ops.run(LinearBackward{.d_in = d_norm, .d_weight = d.up_weight, .d_bias = d.up_bias, .d_out = d_gate_up,
                           .in = s.norm2, .weight = w.up_weight, .overwrite = true});
    ops.run(NormBackward{.d_x = d_residual, .d_weight = d.norm2_weight, .d_out = d_norm, .x = s.middle,
                         .stats = s.norm2_stats, .weight = w.norm2_weight,
                         .d_later_bias = d.down_bias, .d_earlier_bias = d.out_bias, .kind = NormKind::rms_norm});

    // Attention.
    ops.run(LinearBackward{.d_in = d_attended, .d_weight = d.out_weight, .d_out = d_residual, .in = s.attended,
                           .weight = w.out_weight, .overwrite = true});
    ops.run(AttentionBackward{.d_qkv = d_qkv, .d_out = d_attended, .out = s.attended, .logsumexp = s.logsumexp,
                              .qkv = s.qkv, .shape = shape_, .positions = positions_});
    if (has_rope(pass.layer)) {
      ops.run(RotaryBackward{.gradient = d_qkv, .d_q_weight = d.q_norm_weight, .d_k_weight = d.k_norm_weight,
                             .in = s.projected, .rope_table = rope_table_, .shape = shape_,
                             .q_weight = w.q_norm_weight, .k_weight = w.k_norm_weight, .epsilon = epsilon_,
                             .positions = positions_});
    }
    ops.run(LinearBackward{.d_in = d_norm, .d_weight = d.qkv_weight, .d_bias = d.qkv_bias, .d_out = d_qkv,
                           .in = s.norm1, .weight = w.qkv_weight, .overwrite = true});
    ops.run(NormBackward{.d_x = d_residual, .d_weight = d.norm1_weight, .d_out = d_norm, .x = pass.input,
                         .stats = s.norm1_stats, .weight = w.norm1_weight, .kind = NormKind::rms_norm});
  }
  // clang-format on

 private:
  bool has_rope(i64 layer) const { return config_.has_rope.empty() || config_.has_rope[layer]; }

  const ModelConfig config_;
  AttentionShape shape_;
  Tensor positions_;
  const i64 C, F, D;
  const float epsilon_;
  std::vector<Saved> saved_;
  Tensor rope_table_;  // (T, D): for each position, the cosines and then the sines of its D / 2 angles.
  Tensor branch_;      // (M, C): the output of attention or of the MLP, until the next norm adds it to the stream.
  Tensor d_wide_, d_inner_;
};

}  // namespace llama

std::unique_ptr<Family> make_llama(const ModelConfig& config) { return std::make_unique<llama::Llama>(config); }
