// config.json, in both directions. A key that is left out has the value that transformers would give it.
#include "kernels/elementary.h"
#include "src/hf/config_keys.h"
#include "src/hf/hugging_face.h"

namespace {

// transformers also takes each of GPT-2's sizes under the name that other models use, and that name wins.
ModelConfig read_gpt2(const Keys& keys) {
  const ModelConfig model{.layers = keys.size("num_hidden_layers", keys.size("n_layer", 12)),
                          .heads = keys.size("num_attention_heads", keys.size("n_head", 12)),
                          .width = keys.size("hidden_size", keys.size("n_embd", 768)),
                          .context = keys.size("max_position_embeddings", keys.size("n_positions", 1024)),
                          .vocab = keys.size("vocab_size", 50257)};
  keys.require("activation_function", {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"});
  keys.require("n_inner", {4 * model.width, nullptr});
  keys.require("layer_norm_epsilon", {1e-5});
  keys.require("tie_word_embeddings", {true});
  keys.require("scale_attn_weights", {true});
  keys.require("scale_attn_by_inverse_layer_idx", {false});
  keys.require("add_cross_attention", {false});
  keys.require("pruned_heads", {Json::object()});
  return model;
}

// The types of the Llama family, with transformers' name for the model and its defaults.
struct Dialect {
  const char *type, *architecture;
  i64 layers, heads, kv_heads, width, mlp_width, context, vocab;  // With 0 key heads, it has as many as query heads.
  double epsilon = 1e-6, theta = 1e4;
  i64 padding_token = -1;
};
// clang-format off
constexpr Dialect dialects[] = {
    {"llama",   "Llama",   32, 32, 0,  4096, 11008, 2048,   32000},
    {"mistral", "Mistral", 32, 32, 8,  4096, 14336, 131072, 32000},
    {"qwen2",   "Qwen2",   32, 32, 32, 4096, 22016, 32768,  151936},
    {"qwen3",   "Qwen3",   32, 32, 32, 4096, 22016, 32768,  151936},
    {"phi3",    "Phi3",    32, 32, 0,  3072, 8192,  4096,   32064,  1e-5, 1e4, 32000},
    {"smollm3", "SmolLM3", 36, 16, 4,  2048, 11008, 32768,  128256, 1e-6, 2e6, 128004},
};
// clang-format on

const Dialect* dialect_of(const std::string& type) {
  const Dialect* found = std::ranges::find(dialects, type, &Dialect::type);
  return found == std::end(dialects) ? nullptr : found;
}

// YaRN has names of its own for the numbers of rotations between which frequencies are blended.
void read_yarn(const Keys& keys, i64 context, RopeConfig& rope) {
  rope.factor = keys.positive("factor", static_cast<double>(context) / rope.original_context);
  rope.low_factor = keys.positive("beta_slow", 1);
  rope.high_factor = keys.positive("beta_fast", 32);
  rope.attention_factor = keys.positive("attention_factor", 1 + 0.1 * portable::log(std::max(rope.factor, 1.0)));
  if (rope.high_factor <= rope.low_factor) keys.refuse("beta_fast", "that must be above beta_slow");
  if (rope.theta <= 1) keys.refuse("rope_theta", "YaRN needs more than 1");
  for (const char* key : {"mscale", "mscale_all_dim"}) keys.require(key, {nullptr});
  keys.require("truncate", {true});
}

// Version 4 of transformers writes rope_theta and rope_scaling. Version 5 writes rope_parameters, with theta inside.
RopeConfig read_rope(const Keys& keys, const Dialect& dialect, i64 context) {
  const char* name =
      keys.has("rope_scaling") && !keys.json["rope_scaling"].empty() ? "rope_scaling" : "rope_parameters";
  const Json json = keys.has(name) ? keys.json[name] : Json::object();
  const Keys inner{keys.path, json};
  const char* original = "original_max_position_embeddings";  // Unlike theta, this one wins at the top level.
  RopeConfig rope{.theta = inner.positive("rope_theta", keys.positive("rope_theta", dialect.theta)),
                  .type = json.value("rope_type", json.value("type", "default")),
                  .factor = inner.positive("factor", 1),
                  .low_factor = inner.positive("low_freq_factor", 1),
                  .high_factor = inner.positive("high_freq_factor", 4),
                  .original_context = keys.size(original, inner.size(original, context))};
  // Phi's configs say "yarn" where they mean longrope.
  if (rope.type != "default" && dialect.type == std::string("phi3"))
    keys.refuse(name, "train_gpt computes phi3 only with the rope_type default, and not " + rope.type);
  if (rope.type != "default" && rope.type != "linear" && rope.type != "llama3" && rope.type != "yarn")
    keys.refuse(name, "train_gpt computes only the rope_type default, linear, llama3 or yarn, and not " + rope.type);
  if (rope.type == "yarn") read_yarn(inner, context, rope);
  if (rope.high_factor <= rope.low_factor) keys.refuse(name, "high_freq_factor must be above low_freq_factor");
  for (const Keys& place : {keys, inner}) place.require("partial_rotary_factor", {1, nullptr});
  return rope;
}

// Despite its name, no_rope_layers has a 1 for each layer that has rotary positions.
std::vector<bool> read_rope_layers(const Keys& keys, i64 layers) {
  const char* key = "no_rope_layers";
  const i64 interval = keys.size("no_rope_layer_interval", 4);
  const Json listed = keys.json.value(key, Json());
  const auto is_bit = [](const Json& entry) { return entry == 0 || entry == 1; };
  if (keys.has(key) && (!listed.is_array() || std::ssize(listed) < layers || !std::ranges::all_of(listed, is_bit)))
    keys.refuse(key, "that must list a 0 or a 1 for each layer");
  std::vector<bool> has_rope(std::min(layers, largest_model.layers));
  for (i64 l = 0; l < std::ssize(has_rope); ++l) has_rope[l] = keys.has(key) ? listed[l] == 1 : (l + 1) % interval != 0;
  return has_rope;
}

// Returns how far back the most short-sighted layer looks.
i64 read_window(const Keys& keys, const std::string& type, const ModelConfig& model) {
  const Json& json = keys.json;
  const bool is_listed = keys.has("layer_types") && std::ranges::count(json["layer_types"], "sliding_attention") > 0;
  if (type == "phi3") return keys.size("sliding_window", INT64_MAX);
  if (type == "smollm3") {
    const bool by_default = keys.flag("use_sliding_window") && std::ranges::count(model.has_rope, false) > 0;
    return (keys.has("layer_types") ? is_listed : by_default) ? keys.size("sliding_window", INT64_MAX) : INT64_MAX;
  }
  const bool slides = keys.has("layer_types") ? is_listed : model.layers > json.value("max_window_layers", 28);
  const bool has_window = type == "mistral" || (type.starts_with("qwen") && keys.flag("use_sliding_window") && slides);
  return !has_window ? INT64_MAX : keys.size("sliding_window", json.contains("sliding_window") ? INT64_MAX : 4096);
}

ModelConfig read_llama(const Keys& keys, const Dialect& usual) {
  const std::string type = usual.type;
  ModelConfig model{.layers = keys.size("num_hidden_layers", usual.layers),
                    .heads = keys.size("num_attention_heads", usual.heads),
                    .width = keys.size("hidden_size", usual.width),
                    .context = keys.size("max_position_embeddings", usual.context),
                    .vocab = keys.size("vocab_size", usual.vocab),
                    .family = FamilyKind::llama};
  // A null means as many as the query heads, whatever the type.
  const bool like_heads = usual.kv_heads == 0 || keys.json.contains("num_key_value_heads");
  model.kv_heads = keys.size("num_key_value_heads", like_heads ? model.heads : usual.kv_heads);
  model.mlp_width = keys.size("intermediate_size", usual.mlp_width);
  model.head_size = keys.size("head_dim", type == "qwen3" ? 128 : std::max<i64>(model.width / model.heads, 1));
  model.tied = keys.flag("tie_word_embeddings", type == "smollm3");
  model.norm_epsilon = keys.positive("rms_norm_eps", usual.epsilon);
  model.rope = read_rope(keys, usual, model.context);
  model.context = std::min(model.context, largest_model.context);  // It only limits --seq-len.
  if (type == "smollm3") model.has_rope = read_rope_layers(keys, model.layers);
  model.window = read_window(keys, type, model);
  model.head_norms = type == "qwen3";
  model.is_stored_fused = type == "phi3";
  const bool may_have_biases = type == "llama" || type == "smollm3";
  model.out_bias = (may_have_biases || type == "qwen3") && keys.flag("attention_bias");
  model.qkv_bias = model.out_bias || type == "qwen2";
  model.mlp_bias = may_have_biases && keys.flag("mlp_bias");
  keys.require("hidden_act", {"silu", "swish"});
  return model;
}

}  // namespace

ModelConfig read_config(const fs::path& path, const Json& json) {
  const Keys keys{path, json};
  if (keys.has("quantization_config"))
    keys.refuse("quantization_config",
                "a quantised model cannot be trained. Use the model that it was made from, which an adapter fits too. "
                "For 4 bits, that is: --model ORIGINAL --lora-rank 16 --quantize nf4");
  for (const char* key : {"num_local_experts", "num_experts", "n_routed_experts"}) keys.require(key, {0, nullptr});
  keys.require("is_causal", {true});  // Otherwise transformers lets each token see those after it.
  const std::string type = json.value("model_type", "gpt2");
  const Dialect* dialect = dialect_of(type);
  if (!dialect && type != "gpt2")
    keys.refuse("model_type", "train_gpt computes only gpt2, llama, mistral, qwen2, qwen3, phi3 and smollm3");

  ModelConfig model = dialect ? read_llama(keys, *dialect) : read_gpt2(keys);
  check_model(model, path.string() + ": ");
  model.source = to_text(json);
  return model;
}

Json write_config(const ModelConfig& model) {
  Json json = model.source.empty() ? Json::object() : try_json(model.source);
  for (const char* stale : {"rope_parameters", "dtype", "transformers_version", "_name_or_path"}) json.erase(stale);
  // These name files of the source, its weights and its code, which an export does not have.
  for (const char* stale : {"transformers_weights", "auto_map"}) json.erase(stale);
  json.update({{"vocab_size", model.vocab}, {"tie_word_embeddings", model.tied}});

  if (model.family == FamilyKind::gpt2) {
    // We train without dropout, and transformers would otherwise assume 0.1.
    json.update({{"model_type", "gpt2"},
                 {"architectures", {"GPT2LMHeadModel"}},
                 {"n_layer", model.layers},
                 {"n_head", model.heads},
                 {"n_embd", model.width},
                 {"n_positions", model.context},
                 {"n_ctx", model.context},
                 {"activation_function", "gelu_new"},
                 {"layer_norm_epsilon", 1e-5},
                 {"attn_pdrop", 0.0},
                 {"embd_pdrop", 0.0},
                 {"resid_pdrop", 0.0}});
    return json;
  }
  // These are version 4's keys, which version 5 reads too. Version 4 would silently ignore version 5's.
  const RopeConfig& rope = model.rope;
  Json scaling;
  if (rope.type != "default") scaling = {{"rope_type", rope.type}, {"factor", rope.factor}};
  if (rope.type == "llama3") {
    scaling.update({{"low_freq_factor", rope.low_factor},
                    {"high_freq_factor", rope.high_factor},
                    {"original_max_position_embeddings", rope.original_context}});
  }
  if (rope.type == "yarn") {
    scaling.update({{"beta_slow", rope.low_factor},
                    {"beta_fast", rope.high_factor},
                    {"attention_factor", rope.attention_factor},
                    {"original_max_position_embeddings", rope.original_context}});
  }
  if (!model.has_rope.empty()) json["no_rope_layers"] = std::vector<int>(model.has_rope.begin(), model.has_rope.end());
  const std::string type = json.value("model_type", "llama");
  json.update({{"model_type", type},
               {"num_hidden_layers", model.layers},
               {"num_attention_heads", model.heads},
               {"num_key_value_heads", model.kv_heads},
               {"hidden_size", model.width},
               {"intermediate_size", model.mlp_width},
               {"head_dim", model.attention_shape(1, 1).D},
               {"rms_norm_eps", model.norm_epsilon},
               {"rope_theta", rope.theta},
               {"rope_scaling", scaling}});
  json.emplace("max_position_embeddings", model.context);
  const Dialect& dialect = *dialect_of(type);
  json["architectures"] = {cat(dialect.architecture, "ForCausalLM")};
  if (dialect.padding_token >= model.vocab) json.emplace("pad_token_id", nullptr);  // transformers would fail on it.
  return json;
}
