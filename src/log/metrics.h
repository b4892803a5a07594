// OUT/metrics.jsonl: one JSON object a line, written as it happens.
#pragma once

#include <atomic>
#include <sstream>

#include "src/base/json.h"

class Metrics {
 public:
  // A resumed run keeps the lines up to its checkpoint and replaces the rest, so that each step appears once.
  Metrics(const fs::path& run, std::optional<i64> resumed_step) {
    const fs::path path = run / "metrics.jsonl";
    if (!resumed_step && is_there(path)) set_aside_log(path);
    write_file(path, resumed_step ? lines_up_to(path, *resumed_step) : "");
    file_.emplace(path, File::Mode::append);
  }

  std::string write(const OrderedJson& event) {
    return attempt([&] {
      const char* start = mid_line_ ? "\n" : "";
      mid_line_ = true;
      file_->write(start + to_text(event) + "\n");
      mid_line_ = false;
    });
  }

  // Waits until all that was written is on the disk. Another thread may call this, while lines are being added.
  std::string sync() {
    return attempt([&] { file_->sync(); });
  }

 private:
  // A failure must not end the training, so its message is returned instead, and only the first time.
  std::string attempt(const std::function<void()>& work) {
    try {
      work();
    } catch (const Error& error) {
      if (!failed_.exchange(true)) return cat(error.what(), " Training goes on, but metrics will be missing.");
    }
    return "";
  }

  // An earlier run in the same folder keeps its log, as metrics.1.jsonl or the next number that is free.
  static void set_aside_log(const fs::path& path) {
    fs::path name = path;
    for (int n = 1; is_there(name); ++n) name.replace_filename(cat("metrics.", n, ".jsonl"));
    rename_durably(path, name);
  }

  static std::string lines_up_to(const fs::path& path, i64 last_step) {
    std::string kept;
    bool is_past = false;
    std::istringstream file(is_there(path) ? read_file(path, INT64_MAX) : "");
    for (std::string line; std::getline(file, line);) {
      const Json event = try_json(line);  // A line that a crash cut short does not parse.
      if (!event.is_object() || !event.contains("event") || event["event"] == "end") continue;
      const bool is_later = event.contains("step") && event["step"] > last_step;
      is_past = is_past || is_later;
      // A checkpoint is logged when it is whole, which may be some steps after its own.
      if (is_later || (is_past && event["event"] != "checkpoint")) continue;
      kept += line + "\n";
    }
    return kept;
  }

  std::optional<File> file_;
  std::atomic<bool> failed_ = false;
  bool mid_line_ = false;  // A write failed, perhaps after part of a line.
};
