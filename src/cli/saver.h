// When to save, and what a failed save means: the run goes on and tries again, but not for ever.
#pragma once

#include "src/cli/log.h"

class Saver {
 public:
  Saver(Trainer& trainer, const Setup& setup, Log& log)
      : trainer_(trainer), setup_(setup), log_(log), saved_step_(setup.resumed ? setup.start_step() : -1) {}

  void save_if_due(i64 step) {
    const i64 every = setup_.settings.checkpoint_every;
    if (every == 0 || step % every != 0) return;
    const std::optional<Error> failure = try_save(step);
    failures_ = failure ? failures_ + 1 : 0;
    if (failures_ == 3) throw agreed(Error(failure->what(), " That is three failed saves in a row, so the run ends."));
    if (failure) log_.warn(cat(failure->what(), " Training goes on, and the next save will try again."));
  }

  // Does nothing if this step is saved already, or if checkpoints are off.
  std::optional<Error> try_save(i64 step) {
    if (setup_.settings.checkpoint_every == 0 || step == saved_step_) return {};
    log_.sync();
    try {
      save_checkpoint(trainer_, step, setup_.data_fingerprint);
    } catch (const Error& error) {
      if (!error.agreed) throw;
      return agreed(Error("the checkpoint of step ", step, " was not saved: ", error.what(),
                          " Earlier checkpoints are unharmed."));
    }
    saved_step_ = step;
    return {};
  }

  // For an error that ends the run though its steps so far are good, as when a data file goes bad.
  [[noreturn]] void save_and_throw(i64 step, const Error& error) {
    if (error.agreed && step > setup_.start_step()) {
      if (const std::optional<Error> failure = try_save(step)) log_.warn(failure->what());
    }
    throw Error(error);
  }

 private:
  Trainer& trainer_;
  const Setup& setup_;
  Log& log_;
  i64 saved_step_;
  int failures_ = 0;
};
