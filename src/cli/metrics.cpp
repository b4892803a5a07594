#include "src/cli/metrics.h"

#include <fstream>
#include <utility>

namespace {

std::string lines_up_to(const fs::path& path, i64 last_step) {
  std::string kept;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    // A line that a crash cut short does not parse.
    const Json event = Json::parse(line, nullptr, false);
    if (!event.is_object() || !event.contains("event") || event["event"] == "end") continue;
    if (event.contains("step") && event["step"] > last_step) break;
    kept += line + "\n";
  }
  return kept;
}

}  // namespace

Metrics::Metrics(const fs::path& run, std::optional<i64> resumed_step) {
  const fs::path path = run / "metrics.jsonl";
  write_file(path, resumed_step ? lines_up_to(path, *resumed_step) : "");
  file_.emplace(path, File::Mode::append);
}

std::string Metrics::write(const OrderedJson& event) {
  return attempt([&] {
    file_->write((std::exchange(mid_line_, true) ? "\n" : "") + to_text(event) + "\n");
    mid_line_ = false;
  });
}

std::string Metrics::sync() {
  return attempt([&] { file_->sync(); });
}

std::string Metrics::attempt(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    if (!std::exchange(failed_, true)) return cat(error.what(), " Training goes on, but metrics will be missing.");
  }
  return "";
}
