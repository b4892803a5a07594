// config.json, in both directions. A key that is left out has the value that transformers would give it.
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

// Version 4 of transformers writes rope_theta and rope_scaling. Version 5 writes rope_parameters, with theta inside.
RopeConfig read_rope(const Keys& keys, i64 context) {
  const char* name =
      keys.has("rope_scaling") && !keys.json["rope_scaling"].empty() ? "rope_scaling" : "rope_parameters";
  const Json json = keys.has(name) ? keys.json[name] : Json::object();
  const Keys inner{keys.path, json};
  const char* original = "original_max_position_embeddings";  // Unlike theta, this one wins at the top level.
  const RopeConfig rope{.theta = inner.positive("rope_theta", keys.positive("rope_theta", 1e4)),
                        .type = json.value("rope_type", json.value("type", "default")),
                        .factor = inner.positive("factor", 1),
                        .low_factor = inner.positive("low_freq_factor", 1),
                        .high_factor = inner.positive("high_freq_factor", 4),
                        .original_context = keys.size(original, inner.size(original, context))};
  if (rope.type != "default" && rope.type != "linear" && rope.type != "llama3")
    keys.refuse(name, "train_gpt computes only the rope_type default, linear or llama3, and not " + rope.type);
  if (rope.high_factor <= rope.low_factor) keys.refuse(name, "high_freq_factor must be above low_freq_factor");
  for (const Keys& place : {keys, inner}) place.require("partial_rotary_factor", {1, nullptr});
  return rope;
}

// Returns how far back the most short-sighted layer looks.
i64 read_window(const Keys& keys, const std::string& type, i64 layers) {
  const Json& json = keys.json;
  const bool slides = keys.has("layer_types") ? std::ranges::count(json["layer_types"], "sliding_attention") > 0
                                              : layers > json.value("max_window_layers", 28);
  const bool has_window = type == "mistral" || (type.starts_with("qwen") && keys.flag("use_sliding_window") && slides);
  return !has_window ? INT64_MAX : keys.size("sliding_window", json.contains("sliding_window") ? INT64_MAX : 4096);
}

ModelConfig read_llama(const Keys& keys, const std::string& type) {
  const bool llama = type == "llama", qwen = type.starts_with("qwen");
  ModelConfig model{.layers = keys.size("num_hidden_layers", 32),
                    .heads = keys.size("num_attention_heads", 32),
                    .width = keys.size("hidden_size", 4096),
                    .context = keys.size("max_position_embeddings", llama  ? 2048
                                                                    : qwen ? 32768
                                                                           : 131072),
                    .vocab = keys.size("vocab_size", qwen ? 151936 : 32000),
                    .family = FamilyKind::llama};
  // A null means as many as the query heads, whatever the type.
  const bool like_heads = llama || keys.json.contains("num_key_value_heads");
  model.kv_heads = keys.size("num_key_value_heads", like_heads ? model.heads : qwen ? 32 : 8);
  model.mlp_width = keys.size("intermediate_size", llama ? 11008 : qwen ? 22016 : 14336);
  model.head_size = keys.size("head_dim", type == "qwen3" ? 128 : std::max<i64>(model.width / model.heads, 1));
  model.context = std::min(model.context, largest_model.context);  // It only limits --seq-len.
  model.tied = keys.flag("tie_word_embeddings");
  model.norm_epsilon = keys.positive("rms_norm_eps", 1e-6);
  model.rope = read_rope(keys, model.context);
  model.window = read_window(keys, type, model.layers);
  model.head_norms = type == "qwen3";
  model.out_bias = (llama || type == "qwen3") && keys.flag("attention_bias");
  model.qkv_bias = model.out_bias || type == "qwen2";
  model.mlp_bias = llama && keys.flag("mlp_bias");
  keys.require("hidden_act", {"silu", "swish"});
  return model;
}

}  // namespace

ModelConfig read_config(const fs::path& path, const Json& json) {
  const Keys keys{path, json};
  if (keys.has("quantization_config"))
    keys.refuse("quantization_config",
                "a quantised model cannot be trained. Name the model that it was made from as --model. An adapter fits "
                "that too");
  for (const char* key : {"num_local_experts", "num_experts", "n_routed_experts"}) keys.require(key, {0, nullptr});
  keys.require("is_causal", {true});  // Otherwise transformers lets each token see those after it.
  const std::string type = json.value("model_type", "gpt2");
  const bool is_llama = type == "llama" || type == "mistral" || type == "qwen2" || type == "qwen3";
  if (!is_llama && type != "gpt2")
    keys.refuse("model_type", "train_gpt computes only gpt2, llama, mistral, qwen2 and qwen3");

  ModelConfig model = is_llama ? read_llama(keys, type) : read_gpt2(keys);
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
  std::string type = json.value("model_type", "llama");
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
  type[0] = static_cast<char>(std::toupper(type[0]));
  json["architectures"] = {type + "ForCausalLM"};
  return json;
}
