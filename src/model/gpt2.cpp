// GPT-2: its parameters, and one block's forward and backward pass.
//
//   x += out_proj(attention(qkv(layernorm(x))))
//   x += down(gelu(up(layernorm(x))))
//
// The two passes mirror each other. Read one list downwards and the other upwards.
#include "src/model/family.h"

namespace gpt2 {

// A block's weights, or their gradients. Matrices are (outputs, inputs).
struct Block {
  Tensor ln1_weight, ln1_bias, qkv_weight, qkv_bias, out_weight, out_bias;
  Tensor ln2_weight, ln2_bias, up_weight, up_bias, down_weight, down_bias;
};

// What a block's forward pass leaves for its backward pass.
struct Saved {
  Tensor ln1, ln1_stats;       // (M, C) and (M, 2)
  Tensor qkv;                  // (M, 3 C)
  Tensor attended, logsumexp;  // (M, C), and one value for each head and position
  Tensor middle;               // (M, C): the residual stream between attention and the MLP
  Tensor ln2, ln2_stats;       // (M, C) and (M, 2)
  Tensor up, gelu;             // (M, 4 C): before and after the GELU
};

class Gpt2 final : public Family {
 public:
  explicit Gpt2(const ModelConfig& config) : config_(config), C(config.width) {}

  // ---- Parameters. Sizes, offsets, initial values, weight decay and stored names all come from these two lists. ----

  Root root(const TensorOf& tensor) const override {
    return {
        .token_table = tensor(table("wte.weight", config_.vocab, config_.padded_vocab(), C, true)),
        .position_table = tensor(table("wpe.weight", config_.context, config_.context, C, false)),
        .norm_weight = tensor(vector("ln_f.weight", C, ones)),
        .norm_bias = tensor(vector("ln_f.bias", C, zeros)),
    };
  }

  Block block(const TensorOf& tensor) const {
    // With L layers, 2 L branches add into the residual stream. Starting them smaller keeps the stream's variance
    // the same at any depth.
    const Init branch{0, normal.deviation / std::sqrt(2.F * static_cast<float>(config_.layers))};
    const StoredForm transposed{.transposed = true};  // GPT-2's files have these matrices as (inputs, outputs).
    return {
        .ln1_weight = tensor(vector("ln_1.weight", C, ones)),
        .ln1_bias = tensor(vector("ln_1.bias", C, zeros)),
        .qkv_weight = tensor(stored_as(transposed, matrix("attn.c_attn.weight", 3 * C, C))),
        .qkv_bias = tensor(vector("attn.c_attn.bias", 3 * C, zeros)),
        .out_weight = tensor(stored_as(transposed, matrix("attn.c_proj.weight", C, C, branch))),
        .out_bias = tensor(vector("attn.c_proj.bias", C, zeros)),
        .ln2_weight = tensor(vector("ln_2.weight", C, ones)),
        .ln2_bias = tensor(vector("ln_2.bias", C, zeros)),
        .up_weight = tensor(stored_as(transposed, matrix("mlp.c_fc.weight", 4 * C, C))),
        .up_bias = tensor(vector("mlp.c_fc.bias", 4 * C, zeros)),
        .down_weight = tensor(stored_as(transposed, matrix("mlp.c_proj.weight", C, 4 * C, branch))),
        .down_bias = tensor(vector("mlp.c_proj.bias", C, zeros)),
    };
  }
  void describe_block(const TensorOf& tensor) const override { block(tensor); }
  const char* block_prefix() const override { return "h."; }
  const char* stored_prefix() const override { return "transformer."; }

  // ---- Activations ----

  void take_activations(const ActivationAllocator& allocator) override {
    shape_ = allocator.shape;
    positions_ = allocator.positions;
    saved_.resize(allocator.saved_blocks);
    for (Saved& s : saved_) {
      s = {.ln1 = allocator.take(C),
           .ln1_stats = allocator.take_f32(2),
           .qkv = allocator.take(3 * C),
           .attended = allocator.take(C),
           .logsumexp = allocator.take_f32(shape_.H),
           .middle = allocator.take(C),
           .ln2 = allocator.take(C),
           .ln2_stats = allocator.take_f32(2),
           .up = allocator.take(4 * C),
           .gelu = allocator.take(4 * C)};
    }
    branch_ = allocator.take(C);
    d_wide_ = allocator.take(4 * C);
  }

  // ---- The two passes. w holds the block's weights, d their gradients, and s its saved activations. ----

  // clang-format off
  Residual forward(const Runner& ops, i64 layer, const TensorOf& weights, const Residual& x,
                   bool again) const override {
    const Block w = block(weights);
    const Saved& s = saved_[layer % saved_.size()];

    // Attention: (M, C) -> q, k and v (M, 3 C) -> attended (M, C) -> branch (M, C).
    ops.run(Norm{.out = s.ln1, .stats = s.ln1_stats, .sum = x.sum, .in = x.in, .branch = x.branch,
                 .weight = w.ln1_weight, .bias = w.ln1_bias});
    ops.run(Linear{.out = s.qkv, .in = s.ln1, .weight = w.qkv_weight, .bias = w.qkv_bias});
    ops.run(Attention{.out = s.attended, .logsumexp = s.logsumexp, .qkv = s.qkv, .shape = shape_,
                      .positions = positions_});
    ops.run(Linear{.out = branch_, .in = s.attended, .weight = w.out_weight, .bias = w.out_bias});

    // MLP: (M, C) -> (M, 4 C) -> branch (M, C). Its norm first adds attention's branch to the stream.
    ops.run(Norm{.out = s.ln2, .stats = s.ln2_stats, .sum = s.middle, .in = x.value(), .branch = branch_,
                 .weight = w.ln2_weight, .bias = w.ln2_bias});
    ops.run(Linear{.out = s.up, .gelu = s.gelu, .in = s.ln2, .weight = w.up_weight, .bias = w.up_bias});
    if (!again) ops.run(Linear{.out = branch_, .in = s.gelu, .weight = w.down_weight, .bias = w.down_bias});
    return {.in = s.middle, .branch = branch_};
  }

  void backward(const Runner& ops, const BlockBackward& pass) const override {
    const Block w = block(pass.weights), d = block(pass.gradients);
    const Saved& s = saved_[pass.layer % saved_.size()];
    // These gradients are needed one after another, so they share two pieces of scratch.
    const Tensor d_residual = pass.d_residual, d_ln = pass.d_normed, d_attended = pass.d_normed;
    const Tensor d_up = d_wide_, d_qkv = d_wide_.view(0, s.qkv.rows, s.qkv.cols);

    // MLP. A branch was added to the stream, so its gradient is the stream's. The norm adds to d_residual,
    // because its input also flowed straight past the branch. A bias's gradient is the column sums of its
    // projection's d_out, so it is taken by whichever operation passes over that tensor anyway.
    ops.run(LinearBackward{.d_in = d_up, .d_weight = d.down_weight, .d_out = d_residual, .in = s.gelu,
                           .weight = w.down_weight, .overwrite = true});
    ops.run(GeluBackward{.gradient = d_up, .in = s.up, .d_bias = d.up_bias});
    ops.run(LinearBackward{.d_in = d_ln, .d_weight = d.up_weight, .d_out = d_up, .in = s.ln2,
                           .weight = w.up_weight, .overwrite = true});
    ops.run(NormBackward{.d_x = d_residual, .d_weight = d.ln2_weight, .d_bias = d.ln2_bias, .d_out = d_ln,
                         .x = s.middle, .stats = s.ln2_stats, .weight = w.ln2_weight,
                         .d_later_bias = d.down_bias, .d_earlier_bias = d.out_bias});

    // Attention.
    ops.run(LinearBackward{.d_in = d_attended, .d_weight = d.out_weight, .d_out = d_residual, .in = s.attended,
                           .weight = w.out_weight, .overwrite = true});
    ops.run(AttentionBackward{.d_qkv = d_qkv, .d_out = d_attended, .out = s.attended, .logsumexp = s.logsumexp,
                              .qkv = s.qkv, .shape = shape_, .positions = positions_});
    ops.run(LinearBackward{.d_in = d_ln, .d_weight = d.qkv_weight, .d_bias = d.qkv_bias, .d_out = d_qkv,
                           .in = s.ln1, .weight = w.qkv_weight, .overwrite = true});
    ops.run(NormBackward{.d_x = d_residual, .d_weight = d.ln1_weight, .d_bias = d.ln1_bias, .d_out = d_ln,
                         .x = pass.input, .stats = s.ln1_stats, .weight = w.ln1_weight});
  }
  // clang-format on

 private:
  const ModelConfig config_;
  const i64 C;
  AttentionShape shape_{};
  Tensor positions_;
  std::vector<Saved> saved_;
  Tensor branch_;  // (M, C): the output of attention or of the MLP, until the next norm adds it to the stream.
  Tensor d_wide_;  // (M, 4 C)
};

}  // namespace gpt2

std::unique_ptr<Family> make_gpt2(const ModelConfig& config) { return std::make_unique<gpt2::Gpt2>(config); }
