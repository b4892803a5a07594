#include "src/start/run_record.h"

#include <fstream>
#include <random>

std::string to_text(const RunRecord& record) {
  Json json = {{"name", record.name}, {"flags", with_exact_bytes(record.arguments)}, {"exports", record.exports}};
  if (record.holds_out) json["holds_out"] = *record.holds_out;
  return to_text(json, 1) + "\n";
}

RunRecord parse_run_record(const fs::path& folder, const std::string& text) {
  RunRecord record;
  use_json(folder / run_record_name, text, [&](const Json& json) {
    json.at("name").get_to(record.name);
    from_exact_bytes(json.at("flags")).get_to(record.arguments);
    json.at("exports").get_to(record.exports);
    if (json.contains("holds_out")) record.holds_out = json["holds_out"].get<bool>();
  });
  return record;
}

void write_run_record(const fs::path& folder, const RunRecord& record) {
  write_file(folder / run_record_name, to_text(record));
}

RunRecord read_run_record(const fs::path& folder) {
  const fs::path path = folder / run_record_name;
  if (is_there(path)) return parse_run_record(folder, read_file(path, most_json_bytes));

  RunRecord record;
  const std::vector<Json> jobs = logged_settings(folder);
  if (jobs.empty()) return record;
  record.arguments = arguments_in(jobs.back());
  const Json source = jobs.back().value("resume_from", Json());
  if (source.is_string()) record.arguments["resume-from"] = source;
  record.holds_out = holds_out_in(jobs.back());
  return record;
}

std::vector<Json> logged_settings(const fs::path& folder) {
  std::vector<Json> jobs;
  std::ifstream file(folder / "metrics.jsonl");
  for (std::string line; std::getline(file, line);) {
    if (line.find("\"settings\"") == std::string::npos) continue;
    const Json event = try_json(line);
    if (event.contains("settings") && event["settings"].is_object()) jobs.push_back(event["settings"]);
  }
  return jobs;
}

std::string draw_run_name() {
  std::random_device source;
  return hex(std::uniform_int_distribution<u64>()(source));
}

Arguments lasting_arguments(const Arguments& given, Settings settings) {
  Arguments lasting;
  for (const Flag& flag : flags_of(settings)) {
    const bool lasts = flag.role != Role::launch || flag.name == "resume-from" || flag.name == "trust-data";
    if (lasts && given.contains(flag.name)) lasting[flag.name] = flag.text();
  }
  return lasting;
}
