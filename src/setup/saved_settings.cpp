#include "src/setup/saved_settings.h"

#include "src/hf/hugging_face.h"
#include "src/setup/stored_paths.h"

static std::string key_of(const Flag& flag) {
  std::string key = flag.name;
  std::ranges::replace(key, '-', '_');
  return key;
}

static Json values_of(Description run, bool with_launch) {
  const Findings& found = run.found;
  Json json = {{"family", run.settings.model.facts().name},
               {"tokenizer", found.tokenizer},
               {"holds_out", found.holds_out},
               {"unused_warmup", found.unused_warmup}};
  if (!found.chat_folder.empty()) json["chat_folder"] = found.chat_folder;
  if (found.began_in_older_release) json["began_in_older_release"] = true;
  if (found.sequence_shift != 0) json["sequence_shift"] = found.sequence_shift;
  if (const BaseReference& base = found.base; run.settings.lora.is_on())
    json.update({{"base_folder", base.folder}, {"base_fingerprint", base.fingerprint}, {"base_seed", base.seed}});
  for (const Flag& flag : flags_of(run.settings)) {
    if (with_launch || flag.role != Role::launch) json[key_of(flag)] = flag.value();
  }
  return json;
}

Json to_json(const Description& run) { return with_exact_bytes(values_of(run, true)); }

Json roles_as_json() {
  constexpr const char* names[] = {"shape", "training", "output", "launch"};
  Settings settings;
  Json roles;
  for (const Flag& flag : flags_of(settings)) roles[key_of(flag)] = names[static_cast<int>(flag.role)];
  return roles;
}

Json saved_settings(const Description& run) {
  Json json = with_stored_paths(values_of(run, false), run.settings.output.folder);
  // A model has more to it than the flags say, and config.json is already a way to write all of that down.
  const ModelConfig& model = run.settings.model;
  if (!model.facts().flags_describe_it || !model.source.empty()) json["config"] = write_config(model);
  return json;
}

Json upgraded(Json saved) {
  // The first two releases held the tenth out whenever there was no --val-data.
  saved.emplace("holds_out", saved.value("val_data", Json()).is_null());
  // The first three scored the start of the validation data.
  saved.emplace("val_from_start", true);
  // They recorded a warm-up even for a constant schedule, which had none.
  if (!saved.contains("unused_warmup")) {
    const bool had_none = saved.value("schedule", Json()) == "constant";
    saved["began_in_older_release"] = true;
    saved["unused_warmup"] = had_none ? std::exchange(saved["warmup"], 0) : Json(0);
  }
  return saved;
}

Arguments arguments_in(const Json& saved) {
  Settings settings;
  Arguments arguments;
  for (const Flag& flag : flags_of(settings)) {
    const Json value = saved.value(key_of(flag), Json());
    if (flag.role != Role::launch && !value.is_null())
      arguments[flag.name] = value.is_string() ? value.get<std::string>() : to_text(value);
  }
  return arguments;
}

Description restore_settings(const fs::path& file, const fs::path& run_folder, const Json& saved) {
  try {
    const Json json = upgraded(from_stored_paths(saved, run_folder));
    const auto number = [&](const char* key, i64 least, i64 most) {
      return whole_number(cat("its ", key), json.value(key, Json(0)), least, most);
    };
    Settings settings;
    if (json.contains("config")) settings.model = read_config("its config", json["config"]);
    settings = with_arguments(settings, arguments_in(json));
    check_model(settings.model, "");
    return {settings,
            {.tokenizer = json.value("tokenizer", ""),
             .chat_folder = json.value("chat_folder", ""),
             .holds_out = json["holds_out"],
             .sequence_shift = number("sequence_shift", -(1LL << 62), 1LL << 62),
             .unused_warmup = number("unused_warmup", 0, INT32_MAX),
             .began_in_older_release = json.value("began_in_older_release", false),
             .base = {json.value("base_folder", ""), json.value("base_fingerprint", ""),
                      number("base_seed", 0, INT64_MAX)}}};
  } catch (const std::exception& error) {
    throw Error(file.string(), ": ", error.what());
  }
}
