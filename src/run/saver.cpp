#include "src/run/saver.h"

#include "src/base/signals.h"

// The third failure in a row ends the run.
constexpr int most_failures = 3;

bool any_rank_stops(Group& group) { return std::ranges::max(group.collect(int{stop_requested()})) != 0; }

StateCopy reserve_copy_for_saves(const Fsdp& fsdp, const Backend& backend, const Settings& settings,
                                 const Origin& origin, Notices& notices) {
  StateCopy copy(fsdp);
  if (!settings.saves_in_background(origin.step())) return copy;
  copy.reserve(backend.spare_host_bytes);
  if (!copy.is_reserved()) {
    notices.push_back(cat("Saves will pause training, because the host has no room to spare for a copy of ",
                          in_bytes(state_copy_bytes(fsdp.layout, 0)), " a rank. --pause-to-save silences this."));
  }
  return copy;
}

Saver::Saver(const Fsdp& fsdp, const Settings& settings, const Origin& origin, const Data& data, DivergenceWatch& watch,
             StateCopy& copy, Log& log)
    : fsdp_(fsdp),
      group_(fsdp.comm.host()),
      settings_(settings),
      origin_(origin),
      data_(data),
      watch_(watch),
      copy_(copy),
      log_(log),
      saved_step_(origin.resumed && !origin.branched ? origin.step() : -1) {
  group_.on_leader([&] { shelf_.emplace(settings.output); });
}

// Weights that this job has no part in, as with --steps 0, stand as they did where they came from.
Standing Saver::standing_at(i64 step) {
  const i64 steps = settings_.optimizer.steps;
  if (steps == 0 || step > steps) return origin_.standing;
  return {.run = origin_.record.name, .step = step, .finished = step == steps, .health = watch_.health()};
}

Manifest Saver::describe(i64 step) {
  const Standing standing = standing_at(step);
  return {.step = step,
          .settings = to_json(settings_, false),
          .data = data_.fingerprint,
          .files = {},
          .computed_on = log_.computed_on,
          .standing = standing,
          .is_calm = standing.is_final() || watch_.is_calm(),
          .losses = watch_.history(),
          .tokenizer_checksums = {}};
}

void Saver::start(i64 step, Clock::time_point began, StateReader read) {
  began_ = began;
  in_flight_.emplace(fsdp_.layout, group_, settings_.output.folder, step, std::move(read),
                     [this](const std::vector<ShardFile>& files) { commit(files); });
}

void Saver::start_from_copy(i64 step, Clock::time_point began) {
  start(step, began, [this](State state, const Piece& piece) { return copy_.read(state, piece); });
}

// This runs on the leader's writer.
void Saver::commit(const std::vector<ShardFile>& files) {
  committed_.warning = log_.sync();
  Manifest manifest = manifest_;
  manifest.files = files;
  commit_checkpoint(manifest, data_.tokenizer_files, settings_.output.folder);
  committed_.seconds = seconds_since(began_);
  shelf_->add(manifest_);
}

// Waits for the end of the save that is in flight, and returns its failure, if any.
std::optional<Error> Saver::conclude() {
  in_flight_->wait();
  const std::optional<Error> failure = in_flight_->failure;
  if (in_flight_->is_whole()) saved_step_ = manifest_.step;
  in_flight_.reset();
  log_.warn(std::exchange(committed_.warning, ""));
  if (!failure) return {};
  return agreed(Error("the checkpoint of step ", manifest_.step, " was not saved: ", failure->what(),
                      " Earlier checkpoints are unharmed."));
}

std::optional<Error> Saver::save_and_wait(i64 step, Clock::time_point began) {
  manifest_ = describe(step);
  fsdp_.comm.host();  // This waits for the device, which is the writer's alone until the save is over.
  start(step, began, [this](State state, const Piece& piece) {
    fsdp_.device.admit_this_thread();
    return read_state(fsdp_, state, piece.unit, piece.in_unit());
  });
  const std::optional<Error> failure = conclude();
  if (!failure) log_.checkpoint(step, seconds_since(began), committed_.seconds);
  return failure;
}

// Counts and reports the outcome of a save that is not the last.
void Saver::tally(const std::optional<Error>& failure) {
  if (manifest_.standing->health != Health::sound) return;  // Such weights are no loss, and the watch ends the run.
  failures_ = failure ? failures_ + 1 : 0;
  if (failures_ == most_failures)
    throw agreed(Error(failure->what(), " That is three failed saves in a row, so the run ends."));
  if (failure) log_.warn(cat(failure->what(), " Training goes on, and the next save will try again."));
}

// Waits for the save that is in the background, if there is one.
void Saver::settle() {
  if (!in_flight_) return;
  tally(conclude());
  if (saved_step_ == manifest_.step) log_.checkpoint(saved_step_, paused_seconds_, committed_.seconds);
}

void Saver::attend() {
  if (in_flight_ && in_flight_->wait(0)) settle();
}

// Returns false if a request to stop comes first.
bool Saver::await_turn(i64 step) {
  constexpr double unnoticed_seconds = 0.05;
  while (in_flight_ && !in_flight_->wait(unnoticed_seconds)) {
    if (any_rank_stops(group_)) return false;
    if (std::exchange(has_blamed_disk_, true)) continue;
    log_.say(cat("The disk is the limit: the checkpoint of step ", manifest_.step, " is still being written at step ",
                 step, ", so training waits for it. To avoid that, save less often, or to a faster disk."));
  }
  settle();
  return true;
}

bool Saver::save_if_due(i64 step) {
  const i64 every = settings_.output.checkpoint_every;
  const bool is_due = (every > 0 && step % every == 0) || settings_.output.is_milestone(step);
  if (!is_due) return true;
  fsdp_.comm.host();  // This waits for the step's update, which is no part of the pause.
  const Clock::time_point began = Clock::now();
  if (!await_turn(step)) return false;

  // If this save's failure would end the run, there is no use in training on before that is known.
  if (!copy_.is_reserved() || failures_ == most_failures - 1) {
    tally(save_and_wait(step, began));
    return true;
  }
  copy_.take();
  start_from_copy(step, began);
  watch_.judge_soon([this, step] { manifest_ = describe(step); });  // That is before the save is next attended to.
  paused_seconds_ = std::ranges::max(group_.collect(seconds_since(began)));
  return true;
}

// Gives up the save that is in the background, so that the last one need not wait for it, and says whether it did.
bool Saver::supersede(i64 step) {
  if (!in_flight_ || manifest_.step == step) return false;
  // A milestone was promised. If the run is in trouble, the earlier checkpoint may be the one to go back to.
  if (settings_.output.is_milestone(manifest_.step) || !describe(step).is_calm) return false;
  // A small model's save takes less than this, so its checkpoints do not depend on how soon the run ends.
  constexpr double least_seconds = 0.5;
  if (in_flight_->wait(least_seconds - seconds_since(began_)) || !in_flight_->abandon()) return false;
  log_.say(cat("The checkpoint of step ", manifest_.step, " is still being written, and gives way to that of step ",
               step, "."));
  return true;
}

std::optional<Error> Saver::try_last_save(i64 step) {
  const OutputConfig& output = settings_.output;
  const bool is_wanted = output.checkpoint_every > 0 || (step > 0 && output.is_milestone(step));
  const Clock::time_point began = Clock::now(), earlier_began = began_;
  const Manifest earlier = manifest_;
  const bool has_superseded = is_wanted && supersede(step);
  settle();
  const std::optional<Error> failure = is_wanted && step != saved_step_ ? save_and_wait(step, began) : std::nullopt;
  if (failure && has_superseded) {
    // The save that was given up is now the best that there is, and its copy is still here.
    manifest_ = earlier;
    start_from_copy(earlier.step, earlier_began);
    if (!conclude()) log_.checkpoint(earlier.step, paused_seconds_, committed_.seconds);
  }
  copy_.release();  // The export can use the room.
  return failure;
}

void Saver::save_and_throw(i64 step, const Error& error) {
  if (error.agreed && step > origin_.step()) {
    settle();
    if (const std::optional<Error> failure = try_last_save(step)) log_.warn(failure->what());
  }
  throw Error(error);
}
