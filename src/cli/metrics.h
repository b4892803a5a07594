// OUT/metrics.jsonl: one JSON object a line, written as it happens.
#pragma once

#include <optional>

#include "src/store/json.h"

class Metrics {
 public:
  // A resumed run keeps the lines up to its checkpoint and replaces the rest, so each step appears once.
  Metrics(const fs::path& run, std::optional<i64> resumed_step);

  // A failure here must not end the training. These return its message, the first time.
  std::string write(const OrderedJson& event);
  std::string sync();

 private:
  std::string attempt(const std::function<void()>& action);

  std::optional<File> file_;
  bool failed_ = false;
  bool mid_line_ = false;  // A write failed, perhaps after part of a line.
};
