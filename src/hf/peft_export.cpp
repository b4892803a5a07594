// What a LoRA run exports besides the adapters' tensors: their config, and the merged model.
#include <set>

#include "kernels/cpu/gemm.h"
#include "src/hf/peft.h"
#include "src/model/lora.h"

namespace {

// For each selected module, the shortest end of its name that no other module has.
std::set<std::string> shortest_names(const ModelConfig& model,
                                     const std::function<bool(const std::string&)>& is_selected) {
  const std::vector<std::string> modules = module_names(model);
  std::set<std::string> taken, shortest;
  for (const std::string& module : modules) {
    if (!is_selected(module)) std::ranges::copy(name_endings(module), std::inserter(taken, taken.end()));
  }
  for (const std::string& module : modules) {
    if (!is_selected(module)) continue;
    const std::vector<std::string> endings = name_endings(module);
    shortest.insert(*std::ranges::find_if(endings, [&](const std::string& ending) { return !taken.contains(ending); }));
  }
  return shortest;
}

// W += s B A, for each module's rows of W. `adapters` is their whole unit.
void merge(float* weight, const Adapter& adapter, const std::vector<float>& adapters, const LoraConfig& lora) {
  const i64 r = lora.rank, inputs = adapter.matrix->cols;
  const float *a = &adapters[adapter.a->offset], *b = &adapters[adapter.b->offset];
  const cpu::Multiplier<float>& multiplier = cpu::vector_multiplier<float>();
  std::vector<float> scaled(r * inputs), packed(cpu::packed_size(r, inputs));
  for (const Range& outputs : adapter.outputs) {
    for (float& value : scaled) value = lora.scale() * *a++;
    const cpu::Panels panels = multiplier.pack_b(packed.data(), {scaled.data(), inputs}, r, inputs);
    constexpr i64 band = 48;  // The product walks down the rows, so it takes only as many as stay in the cache.
    for (i64 row = 0; row < outputs.size(); row += band) {
      multiplier.gemm(weight + (outputs.begin + row) * inputs, inputs, {b + row * r, r}, panels,
                      {std::min(band, outputs.size() - row), inputs, r, true});
    }
    b += outputs.size() * r;
  }
}

}  // namespace

std::string list_modules(const ModelConfig& model, const std::function<bool(const std::string&)>& is_selected) {
  if (std::ranges::all_of(module_names(model), is_selected)) return "";
  std::string list;
  for (const std::string& name : shortest_names(model, is_selected)) list += (list.empty() ? "" : ",") + name;
  return list;
}

Json exported_adapter_config(const ModelConfig& model, const LoraConfig& lora, const std::string& base) {
  const auto is_selected = [&](const std::string& module) { return is_adapted(module, lora.modules); };
  const bool is_whole = lora.alpha == std::floor(lora.alpha);
  return {{"peft_type", "LORA"},
          {"task_type", "CAUSAL_LM"},
          {"base_model_name_or_path", base.empty() ? Json() : Json(base)},
          {"r", lora.rank},
          {"lora_alpha", is_whole ? Json(static_cast<i64>(lora.alpha)) : Json(lora.alpha)},
          {"lora_dropout", 0.0},
          {"bias", "none"},
          {"target_modules", shortest_names(model, is_selected)},
          {"fan_in_fan_out", model.family == FamilyKind::gpt2}};
}

std::string export_merged(const Fsdp& fsdp, const LoraConfig& lora, const Source& base, const std::string& fingerprint,
                          Type type, const fs::path& file) {
  Group& group = fsdp.comm.host();
  const std::vector<Piece> parameters = fsdp.layout.pieces(-1, true);
  const std::vector<std::vector<Adapter>> of_unit = find_adapters(fsdp.layout, lora);
  const i64 unit = fsdp.layout.trained[0];
  const std::vector<float> adapters = group.join_on_leader(read_state(fsdp, State::master, unit, fsdp.owned(unit)));

  std::optional<WeightsWriter> writer;
  group.on_leader([&] { writer.emplace(file, parameters, type); });
  u64 hash = 0;
  for (const Piece& whole : parameters) {
    group.on_leader([&] {
      std::vector<float> values(whole.count);
      base(whole, values);
      hash += hash_piece(whole, State::master, values);
      for (const Adapter& adapter : of_unit[whole.unit]) {
        if (adapter.matrix == whole.parameter) merge(values.data(), adapter, adapters, lora);
      }
      writer->append(*whole.parameter, values);
    });
  }
  return group.ask_leader([&] {
    if (!fingerprint.empty() && hex(hash) != fingerprint)
      throw Error("the adapters were not merged: their base's weights have changed since the run began.");
    return writer->finish();
  });
}
