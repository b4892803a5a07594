// How fast a run goes, and the line that says so after each step.
#pragma once

#include <chrono>

#include "src/config/settings.h"
#include "src/train/placement.h"
#include "src/train/trainer.h"

class Progress {
 public:
  Progress(const Settings& settings, const Placement& placement);

  void begin_step() { step_start_ = std::chrono::steady_clock::now(); }
  // Returns the step's seconds.
  double end_step(const StepResult& result);

  // A speed as a share of the speed at the GPUs' peak rate, if that is known.
  std::optional<double> mfu(double tokens_per_second) const;
  std::string line(i64 step, const StepResult& result) const;

  // Of all steps of this job.
  i64 steps = 0;
  double seconds = 0;

 private:
  const Settings& settings_;
  double peak_tokens_per_second_ = 0;
  std::chrono::steady_clock::time_point step_start_;
  double recent_seconds_ = 0, recent_tokens_ = 0;  // Running means, for a step.
};
