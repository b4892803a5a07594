// Tells a run that has diverged from one that is only having a hard time.
//
// A step is bad if its loss lies above a threshold, which is well above the best that the run has done. Bad steps prove
// little by themselves: the batch may be a hard one, or the data may have changed. So the weights are put to a test.
// They are ruined only if they stay above the threshold on two batches: the next one, and that of an earlier step that
// went well. A model that meets harder data still knows the old batch, or else has learned the new one.
//
// Ruined weights count as a loss spike at first, because spikes pass. They have diverged once that has lasted, or if no
// step is left in which to recover. All of this follows from losses that every rank has, and it changes no bit.
#pragma once

#include "src/checkpoint/manifest.h"
#include "src/train/trainer.h"

class DivergenceWatch {
 public:
  // It takes over at `step`, of whose weights the health is known.
  DivergenceWatch(Trainer& trainer, const Loader& data, const LossHistory& history, i64 step, Health health)
      : trainer_(trainer), data_(data), history_(history), step_(step), health_(health) {}

  void observe(i64 step, const StepResult& result);

  // These three are collective. The test costs one or two forward passes over a batch, at most once a step.
  Health health();
  // Are the weights sound, with no sign of trouble now or in the last steps? A run that is breaking down may still
  // pass the test now and then.
  bool is_stable();
  // Is the run past hope, so that it should end now?
  bool gives_up();

  const LossHistory& history() const { return history_; }
  // Why the run counts as diverged, as a part of a sentence.
  std::string evidence() const;

 private:
  double threshold() const;
  double threshold_for_weights() const;
  Health judge();

  Trainer& trainer_;
  const Loader& data_;
  LossHistory history_;
  i64 step_;
  std::optional<Health> health_;
  double present_loss_ = 0;  // On the first batch of the last test.
};

// For weights that may be ruined already, whose first loss must therefore not set the threshold. They have to beat
// guessing.
LossHistory history_from_guessing(const ModelConfig& model);
// For a run that is resumed with other settings, which deserve their chance.
LossHistory with_new_patience(LossHistory history);
