#include "src/setup/lora_flags.h"

#include "src/fsdp/quantized.h"
#include "src/hf/peft.h"
#include "src/model/lora.h"

LoraConfig normalized_lora(const Settings& settings) {
  LoraConfig lora = settings.lora;
  if (lora.modules.empty()) return lora;
  std::string words = lora.modules;
  std::ranges::replace(words, ',', ' ');
  std::istringstream entries(words);
  const std::vector<std::string> modules = module_names(settings.model);
  std::string list;
  for (std::string entry; entries >> entry; list += entry + ",") {
    if (std::ranges::any_of(modules, [&](const std::string& module) { return is_adapted(module, entry); })) continue;
    const Json all = exported_adapter_config(settings.model, {}, "")["target_modules"];
    throw Error("--lora-modules: the model's blocks have no module named ", entry, ". They have ", to_text(all),
                ". Leave the flag out to adapt them all.");
  }
  if (list.empty()) throw Error("--lora-modules names no module. Leave it out to adapt them all.");
  lora.modules = list_modules(settings.model, [&](const std::string& module) { return is_adapted(module, list); });
  return lora;
}

void check_lora_flags(const Settings& settings, const Weights& model, const Past& past) {
  if (past.asked.contains("adapter") && (past.resumed || model.settings.lora.is_on())) {
    // A resume may repeat the run's whole command, even after the first adapter has gone.
    const std::string &given = past.asked.at("adapter"), &first = model.settings.adapter;
    if (!past.resumed || first.empty() || (is_there(given) && !is_same_place(given, first)))
      throw Error("--adapter cannot apply: the run's weights come from ", model.name, ". Leave it out.");
  }
  const auto needs_lora = [&](bool is_given, const char* flag) {
    if (is_given && !settings.lora.is_on())
      throw Error(flag, " is for a run with LoRA. Add --lora-rank 16, or leave it out.");
  };
  needs_lora(settings.lora.alpha != LoraConfig{}.alpha, "--lora-alpha");
  needs_lora(!settings.lora.modules.empty(), "--lora-modules");
  needs_lora(settings.lora.quantize == Quantize::nf4, "--quantize");
  needs_lora(!settings.output.export_adapter_to.empty(), "--export-adapter");

  const bool starts_afresh = settings.resume && !past.resumed;  // The same command serves once there is a checkpoint.
  if (!settings.moved_base.empty() && model.found.base.folder.empty() && !starts_afresh)
    throw Error("--base names the frozen model of a LoRA checkpoint, once that has moved. Here, use --model.");
}

void check_quantize(const Settings& settings) {
  if (settings.lora.quantize == Quantize::none) return;
  const std::string obstacle = unquantizable_in(make_units(settings.model)[block_unit(0)]);
  if (!obstacle.empty())
    throw Error("--quantize nf4 needs rows that are multiples of 64, but ", obstacle, ". Leave it out.");
}
