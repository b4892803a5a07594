// Each family's loss in float64, on one unsharded set of named weights.
#pragma once

#include <map>

#include "dev/tests/reference/ops.h"
#include "src/config/config.h"

namespace reference {

using Weights = std::map<std::string, Values>;

inline Values llama_logits(const Weights& weights, const ModelConfig& model, i64 T, const std::vector<int>& tokens) {
  const i64 C = model.width, F = model.mlp_width;
  const AttentionShape shape = model.attention_shape(std::ssize(tokens) / T, T);
  const auto optional = [&](const std::string& name) { return weights.contains(name) ? weights.at(name) : Values{}; };
  const auto norm = [&](const Values& x, const std::string& name) {
    return rmsnorm(x, weights.at(name + ".weight"), model.norm_epsilon);
  };
  const auto project = [&](const Values& x, const std::string& name, i64 inputs) {
    return linear(x, weights.at(name + ".weight"), optional(name + ".bias"), inputs);
  };

  Values x = embedding(tokens, weights.at("model.embed_tokens.weight"), Values(T * C), T, C);
  for (i64 l = 0; l < model.layers; ++l) {
    const std::string h = "model.layers." + std::to_string(l) + ".";
    const Values qkv = rotary(project(norm(x, h + "input_layernorm"), h + "self_attn.qkv_proj", C),
                              rope_table(T, shape.D, model.rope.theta), shape, optional(h + "self_attn.q_norm.weight"),
                              optional(h + "self_attn.k_norm.weight"), model.norm_epsilon);
    x = add(x, project(attention(qkv, shape), h + "self_attn.o_proj", shape.H * shape.D));
    const Values gate_up = project(norm(x, h + "post_attention_layernorm"), h + "mlp.gate_up_proj", C);
    x = add(x, project(swiglu(gate_up, F), h + "mlp.down_proj", F));
  }
  return project(norm(x, "model.norm"), model.tied ? "model.embed_tokens" : "lm_head", C);
}

// Replaces each matrix W that has adapters by W + s B A. `rows` are those of each module in a matrix of that name.
inline Weights merged(Weights weights, const LoraConfig& lora, const std::map<std::string, std::vector<i64>>& rows) {
  for (const auto& [name, modules] : rows) {
    Values& w = weights.at(name + ".weight");
    const Values &a = weights.at(name + ".lora_A.weight"), &b = weights.at(name + ".lora_B.weight");
    const i64 r = lora.rank, inputs = std::ssize(a) / r / std::ssize(modules);
    for (i64 module = 0, row = 0; module < std::ssize(modules); ++module) {
      for (const i64 end = row + modules[module]; row < end; ++row) {
        for (i64 i = 0; i < inputs * r; ++i)
          w[row * inputs + i % inputs] += lora.alpha / r * b[row * r + i / inputs] * a[module * r * inputs + i];
      }
    }
  }
  return weights;
}

// The mean over whole sequences of length T.
inline double loss(const Weights& weights, const ModelConfig& shape, i64 T, const std::vector<int>& tokens,
                   const std::vector<int>& targets) {
  if (shape.family == FamilyKind::llama)
    return cross_entropy(llama_logits(weights, shape, T, tokens), targets, shape.vocab) / std::ssize(tokens);
  const i64 C = shape.width;
  const auto norm = [&](const Values& x, const std::string& name) {
    return layernorm(x, weights.at(name + ".weight"), weights.at(name + ".bias"));
  };
  const auto project = [&](const Values& x, const std::string& name, i64 inputs) {
    return linear(x, weights.at(name + ".weight"), weights.at(name + ".bias"), inputs);
  };

  Values x = embedding(tokens, weights.at("wte.weight"), weights.at("wpe.weight"), T, C);
  for (i64 l = 0; l < shape.layers; ++l) {
    const std::string h = "h." + std::to_string(l) + ".";
    const Values qkv = project(norm(x, h + "ln_1"), h + "attn.c_attn", C);
    x = add(x,
            project(attention(qkv, {std::ssize(tokens) / T, T, shape.heads, C / shape.heads}), h + "attn.c_proj", C));
    x = add(x, project(gelu(project(norm(x, h + "ln_2"), h + "mlp.c_fc", C)), h + "mlp.c_proj", 4 * C));
  }
  return cross_entropy(linear(norm(x, "ln_f"), weights.at("wte.weight"), {}, C), targets, shape.vocab) /
         std::ssize(tokens);
}

}  // namespace reference
