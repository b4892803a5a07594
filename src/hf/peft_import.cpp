// Reading an adapter that PEFT saved. Its tensors say which modules it adapts.
#include <set>

#include "src/base/words.h"
#include "src/hf/config_keys.h"
#include "src/hf/peft.h"
#include "src/model/lora.h"

namespace {

// PEFT has many variants of LoRA, and gains more. Each is off while its key is null, false or empty. So a key must be
// off unless it is one of these, which we either read or know to leave the arithmetic alone.
// clang-format off
const std::set<std::string> known_keys = {
    "auto_mapping", "base_model_name_or_path", "bias", "ensure_weight_tying", "eva_config", "exclude_modules",
    "fan_in_fan_out", "inference_mode", "init_lora_weights", "layers_pattern", "layers_to_transform", "lora_alpha",
    "lora_dropout", "megatron_core", "peft_type", "peft_version", "qalora_group_size", "r", "revision",
    "runtime_config", "target_modules", "task_type", "use_rslora"};
// clang-format on

std::string merge_advice(const fs::path& folder) {
  return cat("To make a model of it, which --model takes, run: scripts/merge.py ", shell_word(folder),
             " FOLDER --with-peft");
}

LoraConfig read_adapter_config(const Keys& keys) {
  const Json& json = keys.json;
  if (keys.has("lora_parameters"))
    throw Error(keys.path.string(), " is mlx-lm's, and not PEFT's. Merge it with mlx_lm.fuse.");
  const std::string remedy = merge_advice(keys.path.parent_path());
  const auto require = [&](const char* key, const Json& usual, const std::vector<Json>& accepted) {
    if (std::ranges::count(accepted, json.value(key, usual)) > 0) return;
    keys.refuse(key, cat("train_gpt computes only plain LoRA, in which that is ", to_text(accepted[0]), ". ", remedy));
  };
  if (keys.has("num_virtual_tokens")) keys.refuse("peft_type", "a learned prompt is no LoRA, and cannot be merged");
  require("peft_type", nullptr, {"LORA"});
  require("task_type", nullptr, {"CAUSAL_LM", nullptr});
  require("bias", "none", {"none"});
  // The other ways to start, such as PiSSA, change the base's weights too.
  require("init_lora_weights", true, {true, false, "gaussian", "eva", "orthogonal"});
  if (keys.flag("use_dora")) keys.refuse("use_dora", "that is DoRA, and train_gpt computes only plain LoRA. " + remedy);
  for (const auto& [key, value] : json.items()) {
    if (known_keys.contains(key) || value.empty() || value == false) continue;
    throw Error(keys.path.string(), " has \"", key, "\": ", to_text(value).substr(0, 80),
                ", but train_gpt reads only plain LoRA, which has no such setting. ",
                adapter_advice(keys.path.parent_path()));
  }

  LoraConfig config{.rank = keys.size("r", 8), .alpha = keys.positive("lora_alpha", 8)};
  if (config.rank > most_lora_rank) keys.refuse("r", cat("the most that train_gpt takes is ", most_lora_rank));
  if (config.alpha > most_lora_alpha)
    keys.refuse("lora_alpha", cat("the most that train_gpt takes is ", most_lora_alpha));
  // rsLoRA divides by the root of the rank, which is the same as having a larger alpha.
  if (keys.flag("use_rslora")) config.alpha *= std::sqrt(static_cast<double>(config.rank));
  return config;
}

}  // namespace

std::string adapter_advice(const fs::path& folder) {
  return cat("scripts/merge.py and scripts/finetune.sh take adapters as they come. For one that --adapter takes, run: ",
             "scripts/convert.py ", shell_word(folder), " FOLDER --plain-adapter");
}

PeftAdapter::PeftAdapter(const fs::path& folder, const ModelConfig& model)
    : files{folder / adapter_config_name, folder / adapter_weights_name} {
  if (!is_there(files[0])) {
    throw Error("--adapter ", folder.string(), " has no ", adapter_config_name,
                ". Name a folder that PEFT saved, or that --export-adapter wrote.");
  }
  use_json(files[0], read_file(files[0], most_json_bytes), [&](const Json& json) {
    config = read_adapter_config({files[0], json});
    if (!is_there(files[1])) {
      throw Error(folder.string(), " has no ", adapter_weights_name, ". ",
                  is_there(folder / "adapter_model.bin") ? "Its weights are in a pickle. " + adapter_advice(folder)
                                                         : "Fetch that file too.");
    }
    refuse_lfs_pointer(files[1]);
    for (const auto& [name, entry] : reader_.emplace(files[1]).entries()) tensors_[bare_name(name)] = name;
    const Json base = json.value("base_model_name_or_path", Json());
    remedy_ = cat(" --model must be the model that it adapts",
                  base.is_string() ? ", which it calls " + to_text(base) : "", ".");
    check_tensors();
    find_modules(json, model);
  });
  check_shapes(model);
}

// These faults are the adapter's own, whichever model it is laid over.
void PeftAdapter::check_tensors() const {
  const std::string file = files[1];
  const auto is_empty = [&](const auto& tensor) {
    return std::ranges::count(reader_->entry(tensor.second).shape, 0) > 0;
  };
  if (tensors_.empty() || std::ranges::any_of(tensors_, is_empty)) {
    throw Error(
        file, tensors_.empty() ? " has no tensors" : " has tensors of size 0",
        ". A trainer with ZeRO-3 or FSDP saves that if it has not gathered the weights. Save the adapter again ",
        "from that run's checkpoint.");
  }
  for (const auto& [bare, name] : tensors_) {
    const bool is_lora = bare.find(".lora_") != std::string::npos;
    const bool is_in_block = bare.find("layers.") != std::string::npos || bare.find(".h.") != std::string::npos;
    if (is_lora && is_in_block) continue;
    throw Error(file, " has the tensor ", name,
                ", but train_gpt reads only an A and a B for each matrix in the blocks. ",
                is_lora ? merge_advice(files[1].parent_path()) : adapter_advice(files[1].parent_path()));
  }
}

// PEFT goes by its config, and only warns if the tensors are others. Where the config is a plain list, we can compare.
void PeftAdapter::find_modules(const Json& json, const ModelConfig& model) {
  const auto has_tensors = [&](const std::string& module) {
    return tensors_.contains(bare_name("base_model." + module + ".lora_A.weight"));
  };
  const std::vector<std::string> modules = module_names(model);
  if (std::ranges::none_of(modules, has_tensors))
    throw Error(files[1].string(), " adapts none of the model's modules, such as ", modules[0], ".", remedy_);
  config.modules = list_modules(model, has_tensors);

  const Json targets = json.value("target_modules", Json());
  if (!targets.is_array()) return;
  std::string list;
  for (const Json& target : targets) list += target.get<std::string>() + ",";
  const bool may_skip =
      !json.value("layers_to_transform", Json()).empty() || !json.value("exclude_modules", Json()).empty();
  for (const std::string& module : modules) {
    if (has_tensors(module) && !is_adapted(module, list))
      throw Error(files[1].string(), " adapts ", module, ", which \"target_modules\" in its config leaves out.");
    if (!has_tensors(module) && is_adapted(module, list) && !may_skip)
      throw Error(files[1].string(), " has no adapter for ", module, ", which \"target_modules\" includes.", remedy_);
  }
}

void PeftAdapter::check_shapes(const ModelConfig& model) const {
  TrainingConfig run;
  run.model = model;
  run.lora = config;
  const Layout layout = make_layout(run, 1);
  std::map<std::string, std::string> unused = tensors_;
  for (const Piece& whole : layout.pieces()) {
    for (const Stored& stored : stored_tensors(*whole.parameter)) {
      if (unused.erase(bare_name(stored.name)) == 0)
        throw Error(files[1].string(), " has no tensor named ", stored.name, ".");
      const Shape& shape = reader_->entry(tensors_.at(bare_name(stored.name))).shape;
      if (shape == stored.shape) continue;
      throw Error(files[1].string(), " has ", stored.name, " of shape ", to_text(Json(shape)),
                  ", but the model and \"r\" imply ", to_text(Json(stored.shape)), ".", remedy_);
    }
  }
  if (unused.empty()) return;
  throw Error(files[1].string(), " has the tensor ", unused.begin()->second,
              ", but train_gpt computes only an A and a B for each matrix in the model's blocks.", remedy_);
}

void PeftAdapter::read(const Piece& piece, std::span<float> values) const {
  read_stored(piece, values, [&](const std::string& name, i64 first, std::span<float> part) {
    reader_->read(tensors_.at(bare_name(name)), first, part);
    require_finite(part, cat(name, " in ", files[1].string()));
  });
}
