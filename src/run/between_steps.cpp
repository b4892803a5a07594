#include "src/run/between_steps.h"

#include "src/start/resume.h"
#include "src/train/sampler.h"

BetweenSteps::BetweenSteps(Trainer& trainer, const Settings& settings, const Origin& origin, const Data& data,
                           const Loader& loader, StateCopy& copy, Log& log)
    : trainer_(trainer),
      settings_(settings),
      origin_(origin),
      data_(data),
      log_(log),
      watch_(trainer, loader, first_loss_history(origin, data, settings), origin.step(), origin.standing.health),
      saver_(trainer.fsdp, settings, origin, data, watch_, copy, log) {}

bool BetweenSteps::before_first_step() {
  const i64 step = origin_.step();
  if (!log_.start_is_validated && !validate_if_due(step)) return false;
  if (!origin_.resumed && !sample_and_save(step, false)) return false;
  return has_more_to_do(step);
}

bool BetweenSteps::after_step(i64 step, const StepResult& result) {
  if (result.failure) saver_.save_and_throw(step - 1, *result.failure);  // Such a step has changed nothing.
  watch_.observe(step, result);
  saver_.attend();
  return validate_if_due(step) && sample_and_save(step, result.stop) && has_more_to_do(step);
}

bool BetweenSteps::is_due(i64 step, i64 every) const {
  return step == settings_.optimizer.steps || (every > 0 && step % every == 0);
}

// A validation or a sample can be long, so a save that is in flight must not wait for its end, and nor must a request
// to stop. Returns whether any rank has had such a request.
bool BetweenSteps::between_passes() {
  Group& group = trainer_.comm.host();
  saver_.attend();
  return any_rank_stops(group);
}

// Returns false if a request to stop has cut the validation short. The resume then makes up for it.
bool BetweenSteps::validate_if_due(i64 step) {
  if (data_.val_batches == 0 || !is_due(step, settings_.output.val_every)) return true;
  try {
    const Loader loader(data_.val, settings_.data, settings_.model.vocab);
    const auto loss = trainer_.validate(loader, data_.val_batches, [&] { return between_passes(); });
    if (loss) log_.validation(step, *loss);
    return loss.has_value();
  } catch (const Error& error) {
    saver_.save_and_throw(step, error);
  }
}

// Returns false if the job ends here.
bool BetweenSteps::sample_and_save(i64 step, bool stop) {
  const SamplingConfig& sampling = settings_.sampling;
  stop = stop || step >= settings_.last_step();
  if (stop) saver_.try_last_save(step);  // A sample can take long, so the last save does not wait for it.
  if (sampling.generate > 0 && is_due(step, step > 0 ? sampling.every : 0)) {
    const std::vector<int> tokens =
        sample(trainer_, sampling, data_.vocabulary->start(), [&] { return between_passes(); });
    if (!tokens.empty()) log_.sample(step, tokens, data_.vocabulary->decode(tokens));
    stop = stop || std::ssize(tokens) < sampling.generate;  // A signal has cut it short.
  }
  return !stop && (step == 0 || saver_.save_if_due(step));
}
