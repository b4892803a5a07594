// GPT-2's parameters, described once. Sizes, offsets, initial values, weight decay and the names in
// checkpoints and exports all come from these two tables.
#pragma once

#include <cmath>

#include "src/layout.h"
#include "src/settings.h"

// The embeddings and the final norm. The token table is also the output head.
struct Root {
  Tensor token_table, position_table, ln_weight, ln_bias;
};

struct Block {
  Tensor ln1_weight, ln1_bias, qkv_weight, qkv_bias, mix_weight, mix_bias;
  Tensor ln2_weight, ln2_bias, up_weight, up_bias, down_weight, down_bias;
};

constexpr i64 root_unit = 0;
constexpr i64 block_unit(i64 layer) { return layer + 1; }

template <class Fields>
using Table = std::vector<std::pair<Tensor Fields::*, Parameter>>;

namespace init {
constexpr Init zero{0, 0}, one{1, 0}, normal{0, 0.02F};
}
constexpr bool with_decay = true;

inline Table<Root> root_table(const ModelShape& shape) {
  const i64 C = shape.width;
  return {
      {&Root::token_table, {"wte.weight", shape.vocab, C, init::normal, with_decay, shape.padded_vocab()}},
      {&Root::position_table, {"wpe.weight", shape.context, C, init::normal, with_decay}},
      {&Root::ln_weight, {"ln_f.weight", 1, C, init::one}},
      {&Root::ln_bias, {"ln_f.bias", 1, C, init::zero}},
  };
}

inline Table<Block> block_table(const ModelShape& shape) {
  const i64 C = shape.width;
  // 2 L branches add into the residual stream. This keeps its variance the same at any depth.
  const Init branch{0, init::normal.deviation / std::sqrt(2.F * static_cast<float>(shape.layers))};
  return {
      {&Block::ln1_weight, {"ln_1.weight", 1, C, init::one}},
      {&Block::ln1_bias, {"ln_1.bias", 1, C, init::zero}},
      {&Block::qkv_weight, {"attn.c_attn.weight", 3 * C, C, init::normal, with_decay}},
      {&Block::qkv_bias, {"attn.c_attn.bias", 1, 3 * C, init::zero}},
      {&Block::mix_weight, {"attn.c_proj.weight", C, C, branch, with_decay}},
      {&Block::mix_bias, {"attn.c_proj.bias", 1, C, init::zero}},
      {&Block::ln2_weight, {"ln_2.weight", 1, C, init::one}},
      {&Block::ln2_bias, {"ln_2.bias", 1, C, init::zero}},
      {&Block::up_weight, {"mlp.c_fc.weight", 4 * C, C, init::normal, with_decay}},
      {&Block::up_bias, {"mlp.c_fc.bias", 1, 4 * C, init::zero}},
      {&Block::down_weight, {"mlp.c_proj.weight", C, 4 * C, branch, with_decay}},
      {&Block::down_bias, {"mlp.c_proj.bias", 1, C, init::zero}},
  };
}

inline Layout gpt2_layout(const ModelShape& shape, i64 ranks) {
  std::vector<Unit> units(block_unit(shape.layers));
  units[root_unit].resident = true;
  for (const auto& entry : root_table(shape)) units[root_unit].parameters.push_back(entry.second);
  for (i64 l = 0; l < shape.layers; ++l) {
    for (auto& [field, parameter] : block_table(shape)) {
      parameter.name = "h." + std::to_string(l) + "." + parameter.name;
      units[block_unit(l)].parameters.push_back(parameter);
    }
  }
  return {std::move(units), ranks};
}

// Names the tensors inside a unit's flat array, be it of weights or of gradients.
template <class Fields>
Fields name_tensors(const Table<Fields>& table, const Unit& unit, const Tensor& flat) {
  Fields fields;
  for (size_t i = 0; i < table.size(); ++i) fields.*table[i].first = unit.parameters[i].view(flat);
  return fields;
}
