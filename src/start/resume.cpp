#include "src/start/resume.h"

#include "src/fsdp/optimizer.h"
#include "src/train/divergence.h"

void compare_with_saved(Settings saved, Settings settings, i64 step, Notices& notices) {
  if (saved.model.family != settings.model.family)
    throw Error("--resume cannot change the model's shape or family. Leave --model out, or use another --out.");
  const std::vector<Flag> before = flags_of(saved), now = flags_of(settings);
  for (size_t i = 0; i < now.size(); ++i) {
    if (before[i].value() == now[i].value()) continue;
    if (now[i].role == Role::shape) {
      throw Error("--resume cannot change the model's shape: the checkpoint has --", now[i].name, " ", before[i].text(),
                  ", not ", now[i].text(), ". Leave the model's flags out, or use another --out.");
    }
    if (now[i].role == Role::training)
      notices.push_back(cat("--", now[i].name, " changed from \"", before[i].text(), "\" to \"", now[i].text(), "\"."));
  }
  if (step >= settings.last_step()) {
    notices.push_back(cat("The run is already at step ", step, step > settings.last_step() ? ", past" : ", which is",
                          " its end at step ", settings.last_step(), ", so there is nothing to train. To go on, raise ",
                          settings.last_step() < settings.optimizer.steps ? "--stop-after." : "--steps."));
    return;
  }
  // The rate depends on the schedule's length, so a longer run goes back up the curve.
  const double was = learning_rate(saved.optimizer, std::max<i64>(step, 1));
  const double next = learning_rate(settings.optimizer, step + 1);
  if (next > 1.5 * was && settings.optimizer.steps != saved.optimizer.steps && step >= saved.optimizer.warmup) {
    notices.push_back(cat(std::scientific, std::setprecision(2),
                          "WARNING: with the new --steps, the learning rate jumps from ", was, " to ", next,
                          ", which can make the loss spike. To go on without a jump, add --schedule ", "constant --lr ",
                          was, "."));
  }
}

void keep_place_in_data(const Settings& saved, Settings& settings, i64 step) {
  const DataConfig &before = saved.data, &now = settings.data;
  const i64 tokens_read = step * before.batch_tokens + saved.sequence_shift * before.seq_len;
  settings.sequence_shift = ceil_div(tokens_read, now.seq_len) - step * (now.batch_tokens / now.seq_len);
}

LossHistory first_loss_history(const Origin& origin, const Data& data, const Settings& settings) {
  const bool is_sound = origin.standing.health == Health::sound;
  const LossHistory fresh = is_sound ? LossHistory{} : wary_history(settings.model);
  if (!origin.resumed) return fresh;

  // Earlier losses say nothing about other data, or about data that is read in another way.
  const DataConfig &before = origin.saved.data, &now = settings.data;
  if (data.is_new || before.seq_len != now.seq_len || before.batch_tokens != now.batch_tokens ||
      before.overfit != now.overfit || before.no_shuffle != now.no_shuffle) {
    return fresh;
  }
  const Manifest& manifest = origin.checkpoint->manifest;
  if (!manifest.standing) return wary_history(settings.model);  // Older releases kept no history.
  const bool is_unchanged = origin.saved.optimizer == settings.optimizer && origin.saved.seed == settings.seed;
  return is_unchanged ? manifest.losses : with_new_patience(manifest.losses);
}
