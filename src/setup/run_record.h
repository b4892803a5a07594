// What a run's folder says about it besides its checkpoints: train_gpt_run.json, with the run's id and its original
// flags, and the earlier jobs in metrics.jsonl.
#pragma once

#include "src/checkpoint/manifest.h"
#include "src/setup/saved_settings.h"

constexpr const char* run_record_name = "train_gpt_run.json";

struct RunRecord {
  std::string id;                    // Drawn at random. By this a run knows its own exports.
  Arguments arguments;               // The flags that it was started with. Paths are absolute.
  std::optional<bool> holds_out;     // As in Findings.
  std::vector<std::string> exports;  // The identities of its finished exports, which do not carry its id.
};

std::string to_text(const RunRecord& record, const fs::path& folder);
RunRecord parse_run_record(const fs::path& folder, const std::string& text);
void write_run_record(const fs::path& folder, const RunRecord& record);

// The record is empty if the folder has none. For a run of an older release the flags come from metrics.jsonl.
RunRecord read_run_record(const fs::path& folder);

// The events of these kinds in the folder's metrics.jsonl, oldest first.
std::vector<Json> logged_events(const fs::path& folder, std::initializer_list<const char*> kinds);

// The validations that the run in --out has logged, up to `last_step`. `scored_on` is that of this job's validations.
Validations logged_validations(const Description& run, const std::string& scored_on, i64 last_step);

// Those of the given flags that say what the run is, with the values that `settings` has made of them.
Arguments flags_to_record(const Arguments& given, Settings settings);
