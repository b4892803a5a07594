#include "src/setup/run_record.h"

#include <fstream>

#include "src/base/hash.h"
#include "src/setup/stored_paths.h"

std::string to_text(const RunRecord& record, const fs::path& folder) {
  Json json = {
      {"name", record.id}, {"flags", with_stored_paths(record.arguments, folder)}, {"exports", record.exports}};
  if (record.holds_out) json["holds_out"] = *record.holds_out;
  return to_text(json, 1) + "\n";
}

RunRecord parse_run_record(const fs::path& folder, const std::string& text) {
  RunRecord record;
  use_json(folder / run_record_name, text, [&](const Json& json) {
    json.at("name").get_to(record.id);
    from_stored_paths(json.at("flags"), folder).get_to(record.arguments);
    json.at("exports").get_to(record.exports);
    if (json.contains("holds_out")) record.holds_out = json["holds_out"].get<bool>();
  });
  // An empty value stands for the default, as that of --lora-modules does when it has named every module.
  std::erase_if(record.arguments, [](const auto& argument) { return argument.second.empty(); });
  return record;
}

void write_run_record(const fs::path& folder, const RunRecord& record) {
  write_file(folder / run_record_name, to_text(record, folder));
}

RunRecord read_run_record(const fs::path& folder) {
  const fs::path path = folder / run_record_name;
  if (is_there(path)) return parse_run_record(folder, read_file(path, most_json_bytes));

  const std::vector<Json> jobs = logged_events(folder, {"start"});
  if (jobs.empty()) return {};
  const Json settings = upgraded(from_exact_bytes(jobs.back().value("settings", Json::object())));
  RunRecord record{.id = "", .arguments = arguments_in(settings), .holds_out = settings["holds_out"], .exports = {}};
  if (const Json source = settings.value("resume_from", Json()); source.is_string())
    record.arguments["resume-from"] = source;
  return record;
}

std::vector<Json> logged_events(const fs::path& folder, std::initializer_list<const char*> kinds) {
  std::vector<Json> events;
  std::ifstream file(folder / "metrics.jsonl");
  for (std::string line; std::getline(file, line);) {
    const auto is_of_kind = [&](const char* kind) { return line.find(cat('"', kind, '"')) != std::string::npos; };
    const Json event = std::ranges::any_of(kinds, is_of_kind) ? try_json(line) : Json();
    if (event.contains("event") && std::ranges::count(kinds, event["event"]) > 0) events.push_back(event);
  }
  return events;
}

Validations logged_validations(const Description& run, const std::string& scored_on, i64 last_step) {
  // Older metrics do not identify their validation data, so it is known by its path, length and batch settings.
  const auto sketch = [](const Json& settings) {
    const bool has_own_file = settings.value("val_data", Json()).is_string();
    std::string text;
    for (const char* key : {has_own_file ? "val_data" : "train_data", "seq_len", "micro_batch", "val_batches"})
      text += to_text(settings.value(key, Json()));
    return checksum(text);
  };
  Validations validations;
  std::string its;
  for (const Json& event : logged_events(run.settings.output.folder, {"start", "val"})) {
    if (event["event"] == "start") {
      const std::string sketched = sketch(event.value("settings", Json::object()));
      its = event.value("scored_on", sketched == sketch(to_json(run)) ? scored_on : sketched);
    } else if (const Json step = event.value("step", Json()); step.is_number() && step <= last_step) {
      const Json loss = event.value("loss", Json());
      validations[step] = {loss.is_number() ? loss.get<double>() : LossHistory::none, its};
    }
  }
  return validations;
}

Arguments flags_to_record(const Arguments& given, Settings settings) {
  Arguments lasting;
  for (const Flag& flag : flags_of(settings)) {
    const bool lasts = flag.role != Role::launch || flag.name == "resume-from" || flag.name == "trust-data";
    if (lasts && given.contains(flag.name)) lasting[flag.name] = flag.text();
  }
  return lasting;
}
