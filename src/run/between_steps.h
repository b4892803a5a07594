// All that a run does besides its steps: validating, sampling and saving, each when it is due, and watching for
// divergence. All ranks make the same calls and have the same results, so they all end at the same step.
#pragma once

#include "src/run/saver.h"

class BetweenSteps {
 public:
  BetweenSteps(Trainer& trainer, const Settings& settings, const Origin& origin, const Data& data, const Loader& loader,
               StateCopy& copy, Log& log);

  // Both of these return whether the run goes on to another step.
  bool before_first_step();
  bool after_step(i64 step, const StepResult& result);

  // Saves, exports and reports. It throws if the run has diverged.
  void finish(i64 step, Exporter& exporter, const CommandLine& line) { saver_.finish(step, exporter, line); }

 private:
  bool is_due(i64 step, i64 every) const;
  bool between_passes();
  bool validate_if_due(i64 step);
  bool sample_and_save(i64 step, bool stop);
  bool has_more_to_do(i64 step) { return step < settings_.last_step() && !watch_.gives_up(); }

  Trainer& trainer_;
  const Settings& settings_;
  const Origin& origin_;
  const Data& data_;
  Log& log_;
  DivergenceWatch watch_;
  Saver saver_;
};
