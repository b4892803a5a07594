// What a family of models must supply. Every model here has the same outline, which model.cpp runs:
//
//   x = embedding(tokens)
//   for each block:   x += attention(norm(x));   x += mlp(norm(x))
//   logits = head(norm(x))
//
// A family says which tensors there are, and what happens inside a block. It knows nothing of ranks.
//
// Shapes use these letters:  B sequences,  T positions,  M = B * T rows,  C the model's width,  H heads,
// D the size of a head,  V the vocabulary.  d_x is the gradient of the loss with respect to x.
#pragma once

#include "src/config/config.h"
#include "src/fsdp/arena.h"
#include "src/fsdp/layout.h"

// A family describes each parameter once, by calling a TensorOf function with it, and keeps the tensor that it gets
// back. One such function only collects the descriptions, to make the layout. Another returns each parameter's place
// inside a unit's flat array, be that of weights or of gradients.
using TensorOf = std::function<Tensor(const Parameter&)>;

constexpr Init zeros{0, 0}, ones{1, 0}, normal{0, 0.02F};

// The weight of a Linear. Its backward pass overwrites the gradient, which saves zeroing that and reading it back.
inline Parameter matrix(std::string name, i64 outputs, i64 inputs, Init init = normal) {
  return {.name = std::move(name),
          .rows = outputs,
          .cols = inputs,
          .init = init,
          .decayed = true,
          .overwritten = true,
          .is_matrix = true};
}

// A table of embeddings. If it is the head too, then it is also the weight of a Linear.
inline Parameter table(std::string name, i64 rows, i64 padded_rows, i64 C, bool is_head) {
  return {.name = std::move(name),
          .rows = rows,
          .cols = C,
          .init = normal,
          .decayed = true,
          .padded_rows = padded_rows,
          .overwritten = is_head,
          .is_matrix = true};
}

// A bias or a norm's weight. These get no weight decay.
inline Parameter vector(std::string name, i64 size, Init init) { return {std::move(name), 1, size, init}; }

inline Parameter stored_as(const StoredForm& form, Parameter parameter) {
  parameter.stored = form;
  return parameter;
}

// The parameters outside the blocks: the embeddings and the final norm. A family may leave out the position table
// and the bias. The token table is also the output head, unless the model is untied.
struct Root {
  Tensor token_table, position_table, norm_weight, norm_bias;
  NormKind norm_kind = NormKind::layer_norm;
};

// The residual stream between two blocks, (M, C). A block does not add its last branch to the stream. It leaves that
// to the next norm, which must read the stream anyway, and which stores in + branch in `sum`.
struct Residual {
  Tensor in, branch = {}, sum = {};

  Tensor value() const { return branch ? sum : in; }
};

// Hands a family the memory for its activations, for one size of batch.
struct ActivationAllocator {
  Arena& arena;
  Type type;
  AttentionShape shape;
  Tensor positions = {};  // If the sequences are packed. See ops.h.
  i64 saved_blocks;       // How many blocks keep their activations at once: all, or with checkpointing one.

  // Each of these takes one row for each of the M positions.
  Tensor take(i64 cols) const { return arena.take(&Bytes::activations, type, shape.B * shape.T, cols); }
  Tensor take_f32(i64 cols) const { return arena.take(&Bytes::activations, Type::f32, shape.B * shape.T, cols); }
};

// A block hands its operations to this. It passes them straight on to the device, unless LoRA has something to add.
struct Runner {
  std::function<void(const Op&)> run;
};

// One block's backward pass. The gradients of frozen weights are empty tensors, which the operations then skip.
struct BlockBackward {
  i64 layer;
  TensorOf weights, gradients;
  Tensor input;       // (M, C): the residual stream as the block received it.
  Tensor d_residual;  // (M, C): it comes in as the gradient of the block's output, and leaves as that of its input.
  Tensor d_normed;    // (M, C): scratch.
};

class Family {
 public:
  virtual ~Family() = default;

  // The parameters. Names are Hugging Face's, and those of block 3 begin with block_prefix() and "3.".
  virtual Root root(const TensorOf& tensor) const = 0;
  virtual void describe_block(const TensorOf& tensor) const = 0;
  virtual const char* block_prefix() const = 0;
  virtual const char* stored_prefix() const { return ""; }  // Files have this before every name.

  // For tables that never change and are no parameters. They are taken once, for sequences of up to T tokens.
  virtual void take_constants(Arena&, i64 /* T */) {}
  virtual void upload_constants(Device&) const {}

  // Takes the memory in which the blocks' forward passes leave what their backward passes need.
  virtual void take_activations(const ActivationAllocator& allocator) = 0;

  // `again` means that the block is being recomputed for its backward pass, which does not need its output.
  virtual Residual forward(const Runner& ops, i64 layer, const TensorOf& weights, const Residual& x,
                           bool again) const = 0;
  virtual void backward(const Runner& ops, const BlockBackward& pass) const = 0;
};

std::unique_ptr<Family> make_gpt2(const ModelConfig& config);
std::unique_ptr<Family> make_llama(const ModelConfig& config);
inline std::unique_ptr<Family> make_family(const ModelConfig& config) {
  constexpr decltype(&make_gpt2) makers[] = {make_gpt2, make_llama};  // In the order of FamilyKind.
  return makers[static_cast<int>(config.family)](config);
}

// Unit 0 is the root, and the blocks follow it. An untied head is one more unit, after the last block.
constexpr i64 root_unit = 0;
constexpr i64 block_unit(i64 layer) { return layer + 1; }

inline std::vector<Unit> make_units(const ModelConfig& config) {
  const std::unique_ptr<Family> family = make_family(config);
  std::vector<Unit> units(block_unit(config.layers));
  const auto collect = [&](i64 unit, const std::string& prefix) -> TensorOf {
    return [&units, &family, unit, prefix](Parameter parameter) {
      parameter.name = prefix + parameter.name;
      parameter.stored.prefix = family->stored_prefix();
      units[unit].parameters.push_back(parameter);
      return Tensor{};
    };
  };
  // The token table is needed at both ends of a pass, so the root stays gathered in between.
  units[root_unit].resident = true;
  family->root(collect(root_unit, ""));
  for (i64 l = 0; l < config.layers; ++l) {
    family->describe_block(collect(block_unit(l), family->block_prefix() + std::to_string(l) + "."));
  }
  // The head can be several times a block's size. It is resident too, so that it does not set the size of their
  // buffers.
  const Parameter head = table("lm_head.weight", config.vocab, config.padded_vocab(), config.width, true);
  if (!config.tied) units.push_back({.parameters = {head}, .resident = true});
  return units;
}

// Of the model by itself, without any adapters.
inline Layout make_layout(const ModelConfig& config, i64 ranks) { return {make_units(config), ranks}; }
