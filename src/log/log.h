// Passes each of a run's events on: to people on the console, and to programs in metrics.jsonl and in the trace.
// All ranks make the same calls, and only the leader writes.
#pragma once

#include "src/log/console.h"
#include "src/log/metrics.h"
#include "src/log/progress.h"
#include "src/train/timeline.h"

// The validation loss of one source of a mixture. A run without one has a single score, with no name.
struct SourceScore {
  std::string source;
  double weight, loss;
};
using Scores = std::vector<SourceScore>;
double mean_by_weight(const Scores& scores);

class Log {
 public:
  // The job starts after `start_step`. If it continues the run in --out, the metrics up to that step are kept.
  Log(Trainer& trainer, const Settings& settings, const Placement& placement, i64 start_step, bool continues);

  void begin_step(i64 step);
  void end_step(i64 step, const StepResult& result);
  void validation(i64 step, const Scores& scores);
  void watched(i64 step, double loss);
  void sample(i64 step, const std::vector<int>& tokens, const std::string& text);
  void checkpoint(i64 step, double paused_seconds, double seconds);
  void end(i64 step, const std::string& weights_hash, const std::string& state_hash);

  void record(const OrderedJson& event);
  void say(const std::string& text);
  void warn(const std::string& text);
  // The leader's writer calls this before it commits a checkpoint, so that none is ever ahead of its metrics. It
  // returns a warning, or nothing, because only the main thread may print.
  std::string sync() { return metrics_->sync(); }

 private:
  Trainer& trainer_;
  const Settings& settings_;
  const i64 first_step_;
  Timeline timeline_;
  Progress progress_;
  std::optional<Console> console_;  // Only the leader has these two.
  std::optional<Metrics> metrics_;
  i64 wire_bytes_ = 0;
};
