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

// Says why the adapter's folder cannot be taken whole, or nothing if it can be taken or left.
std::string fault_of(const fs::path& adapter, const TokenizerFiles& of_model, const ModelConfig& model) {
  const TokenizerFiles own = read_tokenizer_folder(adapter);
  if (!has_tokenizer(adapter)) {
    const auto is_new = [&](const auto& file) {
      return !of_model.contains(file.first) || of_model.at(file.first) != file.second;
    };
    const auto found = std::ranges::find_if(own, is_new);
    return found == own.end() ? "" : cat("has a ", found->first, " of its own, but not the rest of a tokenizer");
  }
  if (chat_template_in(own).is_null() && !chat_template_in(of_model).is_null())
    return "has a tokenizer that lacks the model's chat template";
  const Json end = end_token_in(own), stops = stops_of(of_model, model);
  if (own.contains(generation_name) || !end.is_string() || stops.empty()) return "";
  const int token = Vocabulary(adapter, model.vocab).find(end);
  if (token < 0 ? end == end_token_in(of_model) : std::ranges::count(stops, Json(token)) > 0) return "";
  return cat("ends its answers with ", to_text(end), ", but has no ", generation_name,
             " that would stop the model there");
}

std::string advice_to_prepare(const Run& run, const char* flags) {
  const std::string& adapter = run.settings.adapter;
  return cat("Prepare the data again, with: data/prepare.py ", flags, "--tokenizer ", shell_word(folder_of_model(run)),
             adapter.empty() || run.past.resumed ? "" : " --adapter " + shell_word(adapter), " ...");
}

// LoRA freezes the output head, and PEFT runs an adapter with the generation settings of its base.
void require_known_stop(const Run& run, const TokenizerFiles& of_rows, const TokenizerFiles& at_start) {
  const Json taught = stops_of(of_rows, {}), known = stops_of(at_start, run.settings.model);
  if (taught.empty() || known.empty() || std::ranges::count(known, taught[0]) > 0) return;
  const Json end = end_token_in(of_rows);
  if (has_tokenizer(run.settings.adapter) && !end.is_null() && end == end_token_in(at_start))
    return;  // The adapter has learned that token already.
  throw Error("the answers in ", run.data.train.name(), " end with token ", to_text(taught[0]),
              ", but the model stops only on ", to_text(known), ", so an adapter would not stop in PEFT. ",
              advice_to_prepare(run, "--lora "));
}

// Text teaches a model no new way to chat or to stop, so its tokenizer must keep those that the model has.
bool chats_alike(const TokenizerFiles& of_text, const TokenizerFiles& at_start, const ModelConfig& model) {
  const Json own = chat_template_in(at_start), stops = stops_of(of_text, model);
  const auto is_kept = [&](const Json& token) { return std::ranges::count(stops, token) > 0; };
  return own.is_null() || (own == chat_template_in(of_text) && std::ranges::all_of(stops_of(at_start, model), is_kept));
}

}  // namespace

TokenizerFiles choose_tokenizer_files(const Run& run, bool data_suits_model) {
  const Settings& settings = run.settings;
  const Corpus& train = run.data.train;
  const fs::path model = folder_of_model(run), adapter = run.past.resumed ? "" : settings.adapter;
  const fs::path data = train.is_text() || !data_suits_model ? "" : fs::absolute(train.folder() / ".");
  const fs::path start = has_tokenizer(adapter) ? adapter : model;
  const TokenizerFiles of_model = read_tokenizer_folder(model);
  TokenizerFiles at_start = with_generation_settings(read_tokenizer_folder(start), of_model);

  if (run.data.is_new && settings.optimizer.steps > 0 && has_tokenizer(data)) {
    TokenizerFiles of_data = with_generation_settings(read_tokenizer_folder(data), at_start);
    if (train.row_length() > 0 && settings.lora.is_on()) require_known_stop(run, of_data, at_start);
    if (train.row_length() > 0 || !has_tokenizer(start)) return of_data;

    const auto tokens_in = [&](const fs::path& folder) { return Vocabulary(folder, settings.model.vocab).size(); };
    if (tokens_in(data) > tokens_in(start)) {
      if (chats_alike(of_data, at_start, settings.model)) return of_data;
      if (!settings.trust_data) {
        throw Error("the tokenizer beside ", train.name(),
                    " has more tokens than the model's, but not its chat template ",
                    "and stop tokens. With --trust-data, the model keeps its own. ", advice_to_prepare(run, ""));
      }
    }
  }

  const std::string fault = adapter.empty() ? "" : fault_of(adapter, of_model, settings.model);
  if (!fault.empty() && (settings.output.exports() || settings.output.saves()))
    throw Error("the adapter in ", adapter.string(), " ", fault, ". ", adapter_advice(adapter));
  if (has_tokenizer(start) || !has_tokenizer(run.found.tokenizer)) return at_start;
  return with_generation_settings(read_tokenizer_folder(run.found.tokenizer), at_start);
}
