// What a run's folder says of its run from the start, before there is any checkpoint to say it.
#pragma once

#include "src/cli/flags.h"

constexpr const char* run_record_name = "train_gpt_run.json";

struct RunRecord {
  std::string name;                  // Drawn at random. By this a run knows its own exports.
  Arguments arguments;               // The flags that it was started with. Paths are absolute.
  std::optional<bool> holds_out;     // As in Settings.
  std::vector<std::string> exports;  // The identities of its finished exports, which do not carry its name.
};

std::string to_text(const RunRecord& record);
RunRecord parse_run_record(const fs::path& folder, const std::string& text);
void write_run_record(const fs::path& folder, const RunRecord& record);

// The record is empty if the folder has none. For a run of an older release the flags come from metrics.jsonl.
RunRecord read_run_record(const fs::path& folder);

// The settings of each job that the folder's metrics.jsonl has seen, oldest first.
std::vector<Json> logged_settings(const fs::path& folder);

std::string draw_run_name();
// Those of the given flags that say what the run is, with the values that `settings` has made of them.
Arguments lasting_arguments(const Arguments& given, Settings settings);
