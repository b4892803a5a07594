#include "src/run/session.h"

#include "src/base/signals.h"
#include "src/train/sampler.h"

// What the watch for divergence starts with.
static LossHistory first_loss_history(const Run& run) {
  const Settings &settings = run.settings, &saved = run.model.settings;
  const bool is_sound = run.initial.status.health == Health::sound;
  const LossHistory fresh = is_sound ? LossHistory{} : history_from_guessing(settings.model);

  // Earlier losses say nothing about other data, or about data that is read in another way.
  const DataConfig &before = saved.data, &now = settings.data;
  if (run.data.is_new || before.seq_len != now.seq_len || before.batch_tokens != now.batch_tokens ||
      before.overfit != now.overfit || before.no_shuffle != now.no_shuffle) {
    return fresh;
  }
  const Manifest& manifest = run.model.checkpoint->manifest;
  if (!manifest.status) return history_from_guessing(settings.model);  // Older releases kept no history.
  const bool is_unchanged = saved.optimizer == settings.optimizer && saved.seed == settings.seed;
  return is_unchanged ? manifest.losses : with_new_patience(manifest.losses);
}

Session::Session(const Run& its_run, Weights its_base, Trainer& its_trainer, StateCopy& copy, std::string computed_on)
    : run(its_run),
      base(std::move(its_base)),
      trainer(its_trainer),
      loader(run.training_order()),
      step(run.past.step()),
      validations(run.validations),
      log(trainer, run.settings, run.placement, step, run.past.continues()),
      watch(trainer, loader, first_loss_history(run), step, run.initial.status.health),
      saver(trainer.fsdp, run.settings.output, run.tokenizer_files, copy, log) {
  if (run.past.continues()) saver.saved_step = step;
  manifest_.data = run.data.fingerprint;
  manifest_.computed_on = std::move(computed_on);
  trainer.comm.host().on_leader([&] {
    Description saved = run;
    saved.found.base.folder = base.name;
    manifest_.settings = saved_settings(saved);
    saver.checkpoints = summarize_checkpoints(run.settings.output, validations);
  });
}

void Session::complete_step(const StepResult& result) {
  if (result.failure) throw Error(*result.failure);
  watch.observe(++step, result);
  last_loss = result.loss;
  stop_requested_ = result.stop;
  saver.poll();
}

// A validation or a sample can be long. Neither a background save nor a request to stop should wait for its end.
bool Session::between_passes() {
  Group& group = trainer.comm.host();
  saver.poll();
  return stop_requested_ = group.sum(int{stop_requested()}) > 0;
}

void Session::validate() {
  Scores scores;
  std::optional<double> watched;
  for (const ScoredSet& set : run.data.val) {
    if (set.batches == 0) continue;
    const auto loss = trainer.validate(set.order(run.settings), set.batches, [&] { return between_passes(); });
    if (!loss) return;  // A stop has interrupted it. The resumed job validates this step.
    if (set.is_watched()) {
      watched = loss;
    } else {
      scores.push_back({set.source, set.weight, *loss});
    }
  }
  if (!scores.empty()) log.validation(step, scores);
  if (watched) log.watched(step, *watched);
  if (scores.empty()) return;
  validations[step] = {std::fmin(mean_by_weight(scores), LossHistory::none), run.scored_on};
  // In that resumed job, the step was saved before it was validated. Its checkpoint gets the loss now.
  if (step == saver.saved_step && !saver.checkpoints.empty()) saver.checkpoints.front().validation = validations[step];
}

void Session::sample() {
  const std::vector<int> tokens =
      ::sample(trainer, run.settings.sampling, run.vocabulary->start(), [&] { return between_passes(); });
  if (!tokens.empty()) log.sample(step, tokens, run.vocabulary->decode(tokens));
}

void Session::save(bool is_last) {
  if (stop_requested_ && !is_last) return;  // The last save is about to follow.
  trainer.comm.host();                      // This waits for the step's update, which is no part of the pause.
  const Saver::Clock::time_point began = Saver::Clock::now();
  Manifest manifest = manifest_;
  manifest.step = step;
  if (run.mixture) manifest.sources = run.mixture->sources_before(run.sequence_after(step));
  manifest.status = status();
  manifest.is_stable = manifest.status->is_final() || watch.is_stable();
  manifest.losses = watch.history();
  if (validations.contains(step)) manifest.validation = validations.at(step);
  saver.save(manifest, began, is_last);
}

// Testing the weights takes a forward pass. If the run trains no step, as with --steps 0, they keep their source's
// status.
Status Session::status() {
  const i64 steps = run.settings.optimizer.steps;
  if (steps == 0 || step > steps) return run.initial.status;
  return {.run = run.past.record.id, .step = step, .finished = step == steps, .health = watch.health()};
}
