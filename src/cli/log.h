// What a run reports: to people on the console, and to programs in metrics.jsonl and in the trace.
// All ranks make the same calls, and only the leader writes.
#pragma once

#include "src/cli/console.h"
#include "src/cli/metrics.h"
#include "src/cli/setup.h"
#include "src/train/timeline.h"
#include "src/train/trainer.h"

class Log {
 public:
  Log(Trainer& trainer, const Backend& backend, const Settings& settings, const Origin& origin);

  // The header, and then the events of the run.
  void start(const Backend& backend, const Placement& placement, const Data& data, Notices notices);
  void begin_step(i64 step);
  void end_step(i64 step, const StepResult& result);
  void validation(i64 step, double loss);
  void sample(i64 step, const std::vector<int>& tokens, const std::string& text);
  void end(i64 step, Health health);

  void say(const std::string& text);
  void warn(const std::string& text);
  // Call this before saving a checkpoint, so that none is ever ahead of its metrics.
  void sync() { record({}); }

  // All that decides the bits, besides the settings and the data.
  const std::string computed_on;
  // Has the step that this job starts from been validated, or was it another run's to validate?
  bool start_is_validated = false;

 private:
  void record(const OrderedJson& event);
  void write_trace();
  void explain_demonstration();

  Trainer& trainer_;
  const Settings& settings_;
  const i64 first_step_;
  Timeline timeline_;
  std::optional<Console> console_;  // Only the leader has these two.
  std::optional<Metrics> metrics_;
  std::chrono::steady_clock::time_point step_start_;
  double peak_tokens_per_second_ = 0;  // At the GPUs' peak rate, or 0 if that is not known.
  double seconds_ = 0, recent_seconds_ = 0, recent_tokens_ = 0;
  double last_loss_ = 0;
  i64 steps_ = 0, wire_bytes_ = 0;
};

// plan_report.cpp answers --plan, and spells a plan as metrics.jsonl does.
void print_plan(Group& world, const CommandLine& line);
OrderedJson to_json(const Plan& plan);
