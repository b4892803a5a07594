// Passes each of a run's events on: to people on the console, and to programs in metrics.jsonl and in the trace.
// All ranks make the same calls, and only the leader writes.
#pragma once

#include "src/report/console.h"
#include "src/report/metrics.h"
#include "src/report/progress.h"
#include "src/start/data.h"
#include "src/train/backend.h"
#include "src/train/timeline.h"

class Log {
 public:
  Log(Trainer& trainer, const Backend& backend, const Placement& placement, const Settings& settings,
      const Origin& origin);

  // The header, and then the events of the run.
  void start(const Backend& backend, const Origin& origin, const Data& data, i64 copy_bytes, Notices notices);
  void begin_step(i64 step);
  void end_step(i64 step, const StepResult& result);
  void validation(i64 step, double loss);
  void sample(i64 step, const std::vector<int>& tokens, const std::string& text);
  void checkpoint(i64 step, double paused_seconds, double seconds);
  void end(i64 step, Health health, const std::string& weights_hash, const std::string& state_hash);

  void say(const std::string& text);
  void warn(const std::string& text);
  // The leader's writer calls this before it commits a checkpoint, so that none is ever ahead of its metrics. It
  // returns a warning, or nothing, because only the main thread may print.
  std::string sync() { return metrics_->sync(); }

  // All that decides the bits, besides the settings and the data.
  const std::string computed_on;
  // Has the step that this job starts from been validated, or was it another run's to validate?
  bool start_is_validated = false;

 private:
  void record(const OrderedJson& event);

  Trainer& trainer_;
  const Settings& settings_;
  const i64 first_step_;
  Timeline timeline_;
  Progress progress_;
  std::optional<Console> console_;  // Only the leader has these two.
  std::optional<Metrics> metrics_;
  double last_loss_ = 0;
  i64 wire_bytes_ = 0;
};
