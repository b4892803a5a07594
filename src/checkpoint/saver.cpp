#include "src/checkpoint/saver.h"

void Saver::save(const Manifest& manifest, Clock::time_point began, bool is_last) {
  constexpr double unnoticed_seconds = 0.05;
  if (in_flight_ && !is_last && !in_flight_->wait(unnoticed_seconds) && !std::exchange(has_blamed_disk_, true)) {
    log_.say(cat("The disk is the limit: the last checkpoint is still being written at step ", manifest.step,
                 ", so training waits for it. To avoid that, save less often, or to a faster disk."));
  }
  wait();
  manifest_ = manifest;
  began_ = began;
  paused_seconds_.reset();

  // If this save's failure would end the run, there is no use in training on before that is known.
  if (copy_.is_reserved() && !is_last && failures_ < most_failures - 1) {
    copy_.take();
    start([this](State state, const Piece& piece) { return copy_.read(state, piece); });
    paused_seconds_ = std::ranges::max(group_.collect(seconds_since(began)));
    return;
  }
  fsdp_.comm.host();  // This waits for the device, which is the writer's alone until the save is over.
  start([this](State state, const Piece& piece) {
    fsdp_.device.admit_this_thread();
    return read_state(fsdp_, state, piece.unit, piece.in_unit());
  });
  conclude(is_last);
}

void Saver::poll() {
  if (in_flight_ && in_flight_->wait(0)) conclude(false);
}

void Saver::wait() {
  if (in_flight_) conclude(false);
}

void Saver::start(StateReader read) {
  in_flight_.emplace(fsdp_.layout, group_, output_.folder, manifest_.step, std::move(read),
                     [this](const std::vector<ShardFile>& files) { commit(files); });
}

// This runs on the leader's writer.
void Saver::commit(const std::vector<ShardFile>& files) {
  committed_.warning = log_.sync();
  manifest_.files = files;
  commit_checkpoint(manifest_, tokenizer_, output_.folder);
  committed_.seconds = seconds_since(began_);
  add_and_prune(checkpoints, manifest_, output_);
}

// Waits for the end of the save, and reports it. It throws if a failure ends the run.
void Saver::conclude(bool is_last) {
  in_flight_->wait();
  const std::optional<Error> failure = in_flight_->failure;
  in_flight_.reset();
  log_.warn(std::exchange(committed_.warning, ""));
  if (!failure) {
    failures_ = 0;
    saved_step = manifest_.step;
    return log_.checkpoint(saved_step, paused_seconds_.value_or(seconds_since(began_)), committed_.seconds);
  }

  const std::string message = cat("the checkpoint of step ", manifest_.step, " was not saved: ", failure->what(),
                                  " Earlier checkpoints are unharmed.");
  if (is_last) throw agreed(Error(message));
  // Failing to save spiking or diverged weights does not count towards the three failures.
  if (manifest_.status->health != Health::sound) return;
  if (++failures_ == most_failures)
    throw agreed(Error(message, " That is three failed saves in a row, so the run ends."));
  log_.warn(cat(message, " Training goes on, and the next save will try again."));
}
