// One job of a run, from its first step to its last: what the loop in train_gpt.cu calls besides the step itself.
// All ranks make the same calls and have the same results, so they all end at the same step.
#pragma once

#include "src/checkpoint/divergence.h"
#include "src/checkpoint/saver.h"
#include "src/setup/run.h"

class Session {
 public:
  // `computed_on` is for the checkpoints: all that decides the bits, besides the settings and the data.
  Session(const Run& its_run, Weights its_base, Trainer& its_trainer, StateCopy& copy, std::string computed_on);

  // Counts a step, and watches its loss. It throws if a rank had no data, and then the step has changed nothing.
  void complete_step(const StepResult& result);
  // Has the job reached its last step, been asked to stop, or diverged past hope?
  bool is_over() { return step >= run.settings.last_step() || stop_requested_ || watch.gives_up(); }

  // Each of these is of the present weights. A request to stop cuts a validation or a sample short.
  void validate();
  void sample();
  void save(bool is_last = false);
  Status status();

  const Run& run;
  const Weights base;  // With LoRA: the frozen model, where the run holds it.
  Trainer& trainer;
  const Loader loader;
  i64 step;  // How many steps are complete.
  double last_loss = 0;
  Validations validations;
  Log log;
  DivergenceWatch watch;
  Saver saver;

 private:
  bool between_passes();

  Manifest manifest_;  // The part that all of the job's checkpoints share.
  bool stop_requested_ = false;
};
