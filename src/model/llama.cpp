// The Llama family: its parameters, and one block's forward and backward pass.
//
//   x += mix(attention(rotary(qkv(rmsnorm(x)))))
//   x += down(swiglu(gate_up(rmsnorm(x))))
//
// Beside GPT-2, it has no position table, because queries and keys are turned by their positions instead. It has fewer
// key and value heads, K, than query heads, H. And its MLP, of width F, is gated. Mistral is the same model, Qwen2 adds
// a bias to q, k and v, and Qwen3 normalises each query and key head.
//
// The two passes mirror each other. Read one list downwards and the other upwards.
#include <algorithm>

#include "src/model/family.h"

namespace llama {

// A block's weights, or their gradients. Matrices are (outputs, inputs). Those that the model lacks are left empty.
struct Block {
  Tensor norm1_weight, qkv_weight, qkv_bias, q_norm_weight, k_norm_weight, mix_weight, mix_bias;
  Tensor norm2_weight, up_weight, up_bias, down_weight, down_bias;
};

// What a block's forward pass leaves for its backward pass.
struct Saved {
  Tensor norm1, norm1_stats;  // (M, C) and (M, 2)
  Tensor projected, qkv;      // (M, (H + 2 K) D): before and after the turn. Without head norms they are one tensor.
  Tensor attended, log_sums;  // (M, H D), and one value for each head and position
  Tensor middle;              // (M, C): the residual stream between attention and the MLP
  Tensor norm2, norm2_stats;  // (M, C) and (M, 2)
  Tensor gate_up, gated;      // (M, 2 F) and (M, F): before and after SwiGLU
};

// The angle by which pair i of a head turns from one position to the next. The first pairs turn fast and tell
// neighbours apart, and the last turn slowly. This is in fp32 on purpose, since pretrained models learned that
// rounding.
float turning_speed(const RopeConfig& rope, i64 i, i64 D) {
  const float exponent = static_cast<float>(2 * i) / static_cast<float>(D);
  const float speed = 1 / static_cast<float>(portable::pow(static_cast<float>(rope.theta), exponent));
  // To stretch the context, "linear" slows all pairs by the factor. "llama3" slows only those that made few whole
  // turns within the original context, and blends into the fast ones, which it leaves alone.
  const double turns = static_cast<double>(rope.original_context) * speed / (2 * M_PI);
  const double blend = std::clamp((turns - rope.low_factor) / (rope.high_factor - rope.low_factor), 0.0, 1.0);
  const double kept = rope.type == "llama3" ? blend : rope.type == "linear" ? 0 : 1;
  return static_cast<float>(speed * (kept + (1 - kept) / rope.factor));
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

  Root root(const Tensors& tensor) const override {
    Root root;
    root.token_table =
        tensor(table("model.embed_tokens.weight", config_.vocab, config_.padded_vocab(), C, config_.tied));
    root.norm_weight = tensor(vector("model.norm.weight", C, ones));
    root.rms_norm = true;
    return root;
  }

  Block block(const Tensors& tensor) const {
    const auto only_if = [&](bool present, const Parameter& parameter) {
      return present ? tensor(parameter) : Tensor{};
    };
    const StoredForm qkv{.fused = "qkv", .parts = {{"q", shape_.H * D}, {"k", shape_.K * D}, {"v", shape_.K * D}}};
    const StoredForm gate_up{.fused = "gate_up", .parts = {{"gate", F}, {"up", F}}};
    return {
        .norm1_weight = tensor(vector("input_layernorm.weight", C, ones)),
        .qkv_weight = tensor(stored_as(qkv, matrix("self_attn.qkv_proj.weight", shape_.qkv_width(), C))),
        .qkv_bias =
            only_if(config_.qkv_bias, stored_as(qkv, vector("self_attn.qkv_proj.bias", shape_.qkv_width(), zeros))),
        .q_norm_weight = only_if(config_.head_norms, vector("self_attn.q_norm.weight", D, ones)),
        .k_norm_weight = only_if(config_.head_norms, vector("self_attn.k_norm.weight", D, ones)),
        .mix_weight = tensor(matrix("self_attn.o_proj.weight", C, shape_.H * D)),
        .mix_bias = only_if(config_.mix_bias, vector("self_attn.o_proj.bias", C, zeros)),
        .norm2_weight = tensor(vector("post_attention_layernorm.weight", C, ones)),
        .up_weight = tensor(stored_as(gate_up, matrix("mlp.gate_up_proj.weight", 2 * F, C))),
        .up_bias = only_if(config_.mlp_bias, stored_as(gate_up, vector("mlp.gate_up_proj.bias", 2 * F, zeros))),
        .down_weight = tensor(matrix("mlp.down_proj.weight", C, F)),
        .down_bias = only_if(config_.mlp_bias, vector("mlp.down_proj.bias", C, zeros)),
    };
  }
  void describe_block(const Tensors& tensor) const override { block(tensor); }
  const char* block_prefix() const override { return "model.layers."; }

  // ---- The table of rotary positions, and the activations ----

  void take_constants(Arena& arena, i64 T) override { turns_ = arena.take(&Bytes::activations, Type::f32, T, D); }

  void upload_constants(Device& device) const override {
    std::vector<float> turns(turns_.size());
    for (i64 i = 0; i < D / 2; ++i) {
      const float speed = turning_speed(config_.rope, i, D);
      for (i64 t = 0; t < turns_.rows; ++t) {
        turns[t * D + i] = static_cast<float>(portable::cos(static_cast<float>(t) * speed));
        turns[t * D + D / 2 + i] = static_cast<float>(portable::sin(static_cast<float>(t) * speed));
      }
    }
    device.upload(turns_, turns.data());
  }

  void take_activations(const Room& room) override {
    shape_ = room.shape;
    positions_ = room.positions;
    saved_.resize(room.saved_blocks);
    for (Saved& s : saved_) {
      const Tensor qkv = room.take(shape_.qkv_width());
      s = {.norm1 = room.take(C),
           .norm1_stats = room.take_f32(2),
           .projected = config_.head_norms ? room.take(qkv.cols) : qkv,
           .qkv = qkv,
           .attended = room.take(shape_.H * D),
           .log_sums = room.take_f32(shape_.H),
           .middle = room.take(C),
           .norm2 = room.take(C),
           .norm2_stats = room.take_f32(2),
           .gate_up = room.take(2 * F),
           .gated = room.take(F)};
    }
    branch_ = room.take(C);
    d_wide_ = room.take(std::max(2 * F, shape_.qkv_width()));
    d_inner_ = room.take(std::max(F, shape_.H * D));
  }

  // ---- The two passes. w holds the block's weights, d their gradients, and s its saved activations. ----

  // clang-format off
  Residual forward(const Runner& device, i64 layer, const Tensors& weights, const Residual& x,
                   bool again) const override {
    const Block w = block(weights);
    const Saved& s = saved_[layer % saved_.size()];

    // Attention: (M, C) -> q, k and v (M, (H + 2 K) D) -> attended (M, H D) -> branch (M, C).
    device.run(LayerNorm{.out = s.norm1, .stats = s.norm1_stats, .sum = x.sum, .in = x.in, .branch = x.branch,
                         .weight = w.norm1_weight, .rms = true, .epsilon = epsilon_});
    device.run(Linear{.out = s.projected, .in = s.norm1, .weight = w.qkv_weight, .bias = w.qkv_bias});
    device.run(Rotary{.out = s.qkv, .in = s.projected, .turns = turns_, .shape = shape_,
                      .q_weight = w.q_norm_weight, .k_weight = w.k_norm_weight, .epsilon = epsilon_,
                      .positions = positions_});
    device.run(Attention{.out = s.attended, .log_sums = s.log_sums, .qkv = s.qkv, .shape = shape_,
                         .positions = positions_});
    device.run(Linear{.out = branch_, .in = s.attended, .weight = w.mix_weight, .bias = w.mix_bias});

    // MLP: (M, C) -> gate and up (M, 2 F) -> (M, F) -> branch (M, C). Its norm first adds attention's branch.
    device.run(LayerNorm{.out = s.norm2, .stats = s.norm2_stats, .sum = s.middle, .in = x.value(), .branch = branch_,
                         .weight = w.norm2_weight, .rms = true, .epsilon = epsilon_});
    device.run(Linear{.out = s.gate_up, .in = s.norm2, .weight = w.up_weight, .bias = w.up_bias});
    device.run(Swiglu{.out = s.gated, .in = s.gate_up});
    if (!again) device.run(Linear{.out = branch_, .in = s.gated, .weight = w.down_weight, .bias = w.down_bias});
    return {.in = s.middle, .branch = branch_};
  }

  void backward(const Runner& device, const BlockBackward& pass) const override {
    const Block w = block(pass.weights), d = block(pass.gradients);
    const Saved& s = saved_[pass.layer % saved_.size()];
    // The MLP's gradients are used up before attention's begin, so the two halves share their scratch.
    const auto like = [](const Tensor& tensor, const Tensor& in) { return in.view(0, tensor.rows, tensor.cols); };
    const Tensor d_gated = like(s.gated, d_inner_), d_gate_up = like(s.gate_up, d_wide_);
    const Tensor d_attended = like(s.attended, d_inner_), d_qkv = like(s.qkv, d_wide_);
    const Tensor d_residual = pass.d_residual, d_norm = pass.d_normed;

    // MLP. As in GPT-2, the norm also takes the bias gradients of the two projections that add into the stream.
    device.run(LinearBackward{.d_in = d_gated, .d_weight = d.down_weight, .d_out = d_residual, .in = s.gated,
                              .weight = w.down_weight, .overwrite = true});
    device.run(SwigluBackward{.d_in = d_gate_up, .d_out = d_gated, .in = s.gate_up});
    device.run(LinearBackward{.d_in = d_norm, .d_weight = d.up_weight, .d_bias = d.up_bias, .d_out = d_gate_up,
                              .in = s.norm2, .weight = w.up_weight, .overwrite = true});
    device.run(LayerNormBackward{.d_x = d_residual, .d_weight = d.norm2_weight, .d_out = d_norm, .x = s.middle,
                                 .stats = s.norm2_stats, .weight = w.norm2_weight,
                                 .d_later_bias = d.down_bias, .d_earlier_bias = d.mix_bias, .rms = true});

    // Attention.
    device.run(LinearBackward{.d_in = d_attended, .d_weight = d.mix_weight, .d_out = d_residual, .in = s.attended,
                              .weight = w.mix_weight, .overwrite = true});
    device.run(AttentionBackward{.d_qkv = d_qkv, .d_out = d_attended, .out = s.attended, .log_sums = s.log_sums,
                                 .qkv = s.qkv, .shape = shape_, .positions = positions_});
    device.run(RotaryBackward{.gradient = d_qkv, .d_q_weight = d.q_norm_weight, .d_k_weight = d.k_norm_weight,
                              .in = s.projected, .turns = turns_, .shape = shape_,
                              .q_weight = w.q_norm_weight, .k_weight = w.k_norm_weight, .epsilon = epsilon_,
                              .positions = positions_});
    device.run(LinearBackward{.d_in = d_norm, .d_weight = d.qkv_weight, .d_bias = d.qkv_bias, .d_out = d_qkv,
                              .in = s.norm1, .weight = w.qkv_weight, .overwrite = true});
    device.run(LayerNormBackward{.d_x = d_residual, .d_weight = d.norm1_weight, .d_out = d_norm, .x = pass.input,
                                 .stats = s.norm1_stats, .weight = w.norm1_weight, .rms = true});
  }
  // clang-format on

 private:
  const ModelConfig config_;
  AttentionShape shape_;
  Tensor positions_;
  const i64 C, F, D;
  const float epsilon_;
  std::vector<Saved> saved_;
  Tensor turns_;   // (T, D): for each position, the cosines and then the sines of its D / 2 angles.
  Tensor branch_;  // (M, C): the output of attention or of the MLP, until the next norm adds it to the stream.
  Tensor d_wide_, d_inner_;
};

}  // namespace llama

std::unique_ptr<Family> make_llama(const ModelConfig& config) { return std::make_unique<llama::Llama>(config); }
