// The model sizes that have names, and what makes a set of sizes valid.
#include <numeric>

#include "kernels/error.h"
#include "src/config/config.h"

namespace {

// Layers, heads and width. GPT-2's sizes are named by their depth and GPT-3's by their width, as in llm.c.
constexpr i64 gpt2_sizes[][3] = {{6, 6, 384},    {12, 12, 768},  {24, 16, 1024}, {36, 20, 1280},
                                 {48, 25, 1600}, {60, 30, 1920}, {72, 30, 2880}, {84, 36, 3456}};
constexpr i64 gpt3_sizes[][3] = {{6, 6, 384},    {12, 12, 768},  {24, 16, 1024}, {24, 16, 1536}, {24, 16, 2048},
                                 {32, 32, 2560}, {32, 32, 4096}, {40, 40, 5120}, {40, 40, 5140}, {96, 96, 12288}};

// These are the shapes of SmolLM2-135M, Llama 3.2 1B, Llama 3.1 8B, Llama 2 13B and Llama 3.1 70B, after a tiny one.
// Each has its layers, heads, width, context and vocabulary, then its key and value heads and the width of its MLP.
constexpr FamilyKind llama = FamilyKind::llama;
constexpr bool tied = true, untied = false;
const std::pair<const char*, ModelConfig> llama_sizes[] = {
    {"llama:tiny", {4, 4, 128, 128, unset, llama, 2, 384, tied}},
    {"llama:135m", {30, 9, 576, 8192, 49152, llama, 3, 1536, tied, {1e5}}},
    {"llama:1b", {16, 32, 2048, 131072, 128256, llama, 8, 8192, tied, {5e5, "llama3", 32}}},
    {"llama:8b", {32, 32, 4096, 131072, 128256, llama, 8, 14336, untied, {5e5, "llama3", 8}}},
    {"llama:13b", {40, 40, 5120, 4096, 32000, llama, 40, 13824, untied}},
    {"llama:70b", {80, 64, 8192, 131072, 128256, llama, 8, 28672, untied, {5e5, "llama3", 8}}},
};

}  // namespace

std::optional<ModelConfig> named_model(const std::string& name) {
  if (name == "tiny") return ModelConfig{4, 4, 128, 128, unset};
  for (const auto& [layers, heads, width] : gpt2_sizes) {
    if (name == cat("d", layers) || name == cat("gpt2:d", layers))
      return ModelConfig{layers, heads, width, 1024, 50257};
  }
  for (const auto& [layers, heads, width] : gpt3_sizes) {
    if (name == cat("gpt3:c", width)) return ModelConfig{layers, heads, width, 2048, 50257};
  }
  for (const auto& [its_name, model] : llama_sizes) {
    if (name == its_name) return model;
  }
  return {};
}

std::string nearest_multiples(i64 value, i64 of) {
  const i64 below = value / of * of;
  return below > 0 ? cat(below, " or ", below + of) : cat(of);
}

void check_model(const ModelConfig& model, const std::string& where) {
  for (const auto size : {&ModelConfig::layers, &ModelConfig::heads, &ModelConfig::width, &ModelConfig::context,
                          &ModelConfig::vocab, &ModelConfig::kv_heads, &ModelConfig::mlp_width}) {
    if (!model.facts().has_inner_sizes && (size == &ModelConfig::kv_heads || size == &ModelConfig::mlp_width)) {
      if (model.*size == unset) continue;
      throw Error(where,
                  "--kv-heads and --mlp-width are for the Llama family, as in --model llama:tiny. Leave them out.");
    }
    if (model.*size >= 1 && model.*size <= largest_model.*size) continue;
    throw Error(where, "the model has a size of ", model.*size, " where 1 to ", largest_model.*size, " is possible.");
  }
  if (model.head_size == unset && model.width % model.heads != 0) {
    throw Error(where, "--width ", model.width, " is not a multiple of --heads ", model.heads, ". Use --width ",
                nearest_multiples(model.width, model.heads), ".");
  }
  if (model.kv_heads != unset && model.heads % model.kv_heads != 0) {
    throw Error(where, "--heads ", model.heads, " is not a multiple of --kv-heads ", model.kv_heads,
                " (num_key_value_heads). Use --kv-heads ", std::gcd(model.heads, model.kv_heads), ".");
  }
  if (!model.facts().has_rotary_positions) return;
  if (const i64 D = model.attention_shape(1, 1).D; D % 2 != 0 || D * model.heads > largest_model.width) {
    throw Error(where, "a head has ", D, " elements (head_dim), and rotary positions need an even number, of at most ",
                largest_model.width / model.heads, ". Use --width ", nearest_multiples(model.width, 2 * model.heads),
                ".");
  }
}
