// What a run reports: to people on the console, and to programs in metrics.jsonl.
// All ranks make the same calls; only the leader writes.
#pragma once

#include "src/cli/setup.h"

class Console;
class Metrics;

class Log {
 public:
  Log(Group& group, const Setup& setup);
  ~Log();

  void start(const Trainer& trainer, Backend& backend);
  void step(i64 step, const StepResult& result, double seconds);
  void validation(i64 step, double loss);
  void sample(i64 step, const std::vector<int>& tokens, const std::string& text);
  void end(i64 step, const Trainer& trainer, const std::string& weights_hash, double seconds_waited);

  void say(const std::string& text);
  void warn(const std::string& text);
  void sync();  // Before a checkpoint, so that none is ever ahead of its metrics.

 private:
  const Setup& setup_;
  const Settings& settings_;
  const int ranks_;
  std::unique_ptr<Console> console_;  // Both are null except on the leader.
  std::unique_ptr<Metrics> metrics_;
  double peak_tokens_per_second_ = 0;  // At the GPUs' peak rate; 0 if that is not known.
  double seconds_ = 0, recent_seconds_ = 0;
  i64 steps_ = 0, wire_bytes_ = 0;
};
