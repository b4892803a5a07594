#include "src/setup/tokenizer_source.h"

#include "src/hf/peft.h"

namespace {

constexpr const char* generation_name = "generation_config.json";

bool has_tokenizer(const fs::path& folder) { return folder.is_absolute() && holds_vocabulary(folder); }

// Older releases kept no copy. For their checkpoints, the files are still where the run found them.
fs::path folder_of_model(const Run& run) {
  const Weights& model = run.model;
  if (!model.checkpoint) return model.name;
  if (model.checkpoint->manifest.status) return fs::absolute(model.checkpoint->tokenizer_folder());
  return has_tokenizer(model.found.chat_folder) ? model.found.chat_folder : model.found.tokenizer;
}

// The ids that generation stops on. As in transformers, the generation settings win over the model's config.
Json stops_of(const TokenizerFiles& files, const ModelConfig& model) {
  Json stops = settings_in(files, generation_name).value("eos_token_id", Json());
  if (const Json config = try_json(model.source); stops.empty() && config.is_object())
    stops = config.value("eos_token_id", Json());
  return stops.is_number() ? Json::array({stops}) : stops;
}

// PEFT saves a tokenizer without generation settings, and those of the model then apply.
TokenizerFiles with_generation_settings(TokenizerFiles files, const TokenizerFiles& of_model) {
  if (of_model.contains(generation_name)) files.emplace(generation_name, of_model.at(generation_name));
  return files;
}

// How a folder that cannot be taken whole differs from the model's, or nothing if it can be taken or left.
std::string fault_of(const fs::path& folder, const TokenizerFiles& of_model) {
  const TokenizerFiles own = read_tokenizer_folder(folder);
  if (!has_tokenizer(folder)) {
    const auto is_new = [&](const auto& file) {
      return !of_model.contains(file.first) || of_model.at(file.first) != file.second;
    };
    const auto found = std::ranges::find_if(own, is_new);
    return found == own.end() ? "" : cat("has a ", found->first, " of its own, but not the rest of a tokenizer");
  }
  const Json end = end_token_in(own), usual = end_token_in(of_model);
  if (own.contains(generation_name) || end.is_null() || usual.is_null() || end == usual) return "";
  return cat("ends its answers with ", to_text(end), ", but has no ", generation_name,
             " that would stop the model there");
}

// LoRA freezes the output head, and PEFT runs an adapter with the generation settings of its base.
void require_known_stop(const Run& run, const TokenizerFiles& of_rows, const TokenizerFiles& at_start) {
  const Json taught = stops_of(of_rows, {}), known = stops_of(at_start, run.settings.model);
  if (taught.empty() || known.empty() || std::ranges::count(known, taught[0]) > 0) return;
  if (!run.settings.adapter.empty() && !end_token_in(of_rows).is_null() &&
      end_token_in(of_rows) == end_token_in(at_start))
    return;  // The adapter has learned that token already.
  throw Error("the answers in ", run.data.train.name(), " end with token ", to_text(taught[0]),
              ", but the model stops only on ", to_text(known), ", so an adapter would not stop in PEFT. Prepare them ",
              "again, with: data/prepare.py --lora --tokenizer ", shell_word(folder_of_model(run)), " ...");
}

}  // namespace

TokenizerFiles choose_tokenizer_files(const Run& run, bool data_suits_model) {
  const Settings& settings = run.settings;
  const Corpus& train = run.data.train;
  const fs::path model = folder_of_model(run), adapter = run.past.resumed ? "" : settings.adapter;
  const fs::path data = train.is_text() || !data_suits_model ? "" : fs::absolute(train.folder() / ".");
  const fs::path start = has_tokenizer(adapter) ? adapter : model;
  const TokenizerFiles of_model = read_tokenizer_folder(model);
  const TokenizerFiles at_start = with_generation_settings(read_tokenizer_folder(start), of_model);

  const bool is_learned = run.data.is_new && settings.optimizer.steps > 0 && has_tokenizer(data);
  const bool has_rows = train.row_length() > 0;
  const auto tokens_in = [&](const fs::path& folder) { return Vocabulary(folder, settings.model.vocab).size(); };
  if (is_learned && (has_rows || !has_tokenizer(start) || tokens_in(data) > tokens_in(start))) {
    const TokenizerFiles of_data = read_tokenizer_folder(data);
    if (has_rows && settings.lora.is_on() && !run.past.resumed) require_known_stop(run, of_data, at_start);
    return with_generation_settings(of_data, at_start);
  }

  const std::string fault = adapter.empty() ? "" : fault_of(adapter, of_model);
  if (!fault.empty() && (settings.output.exports() || settings.output.saves())) {
    throw Error("the adapter in ", adapter.string(), " ", fault, ". ", adapter_advice(adapter));
  }
  if (has_tokenizer(start) || !has_tokenizer(run.found.tokenizer)) return at_start;
  return with_generation_settings(read_tokenizer_folder(run.found.tokenizer), at_start);
}
