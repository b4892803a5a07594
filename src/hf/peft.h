// LoRA's adapters in PEFT's form, a folder with an adapter_config.json and an adapter_model.safetensors, and their
// merging into the model that they adapt.
#pragma once

#include "src/hf/hugging_face.h"

constexpr const char* adapter_config_name = "adapter_config.json";
constexpr const char* adapter_weights_name = "adapter_model.safetensors";

class PeftAdapter {
 public:
  // Refuses an adapter that we would compute differently, naming the key, and one that does not fit the model.
  PeftAdapter(const fs::path& folder, const ModelConfig& model);

  // This is a Source.
  void read(const Piece& piece, std::span<float> values) const;

  LoraConfig config;
  const std::vector<fs::path> files;  // The config, and then the weights.

 private:
  void check_tensors() const;
  void find_modules(const Json& json, const ModelConfig& model);
  void check_shapes(const ModelConfig& model) const;

  std::optional<SafetensorsReader> reader_;
  std::map<std::string, std::string> tensors_;  // From a bare name to the name in the file.
  std::string remedy_;                          // For an adapter that does not fit.
};

// The commands that take an adapter which is plain LoRA, but is not in the one form that train_gpt reads.
std::string adapter_advice(const fs::path& folder);

// The shortest list for --lora-modules that selects just these of the model's modules. For all of them it is empty.
std::string list_modules(const ModelConfig& model, const std::function<bool(const std::string&)>& is_selected);

// `base` is the name or the folder of the model that is adapted, or empty if PEFT could not open that.
Json exported_adapter_config(const ModelConfig& model, const LoraConfig& lora, const std::string& base);

// Like export_weights, this is collective and returns the file's checksum. It writes W + s B A, one parameter at a
// time. W comes from `base`, since the engine's copy may have been rounded, and must still have that fingerprint, if
// there is one.
std::string export_merged(const Fsdp& fsdp, const LoraConfig& lora, const Source& base, const std::string& fingerprint,
                          Type type, const fs::path& file);
