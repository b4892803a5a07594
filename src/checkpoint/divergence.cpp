#include "src/checkpoint/divergence.h"

#include <cmath>
#include <utility>

namespace {

constexpr double least_margin = 1.5;  // The threshold is at least this far above the best average loss.
constexpr double clearance = 0.5;  // A step counts as good if it is this far under the threshold, which may yet sink.
constexpr double near_best = 0.5;  // A run that has fallen has recovered once it is this close to its best.
constexpr i64 most_skipped_steps = 3;   // This many in a row that are not finite end the run.
constexpr i64 shortest_fall = 5;        // After this many bad steps in a row, a loss far above guessing is a fall.
constexpr i64 longest_spike = 20;       // After this many bad steps in a row, ruined weights have diverged.
constexpr i64 longest_final_spike = 3;  // At the end of the schedule, this many are enough.

// The loss of a model that knows nothing.
double guessing(const ModelConfig& model) { return portable::log(model.vocab); }

// A run that has diverged may still come back, so it is given this many bad steps in a row before it is ended.
i64 patience(const OptimizerConfig& config) { return std::clamp<i64>(config.steps / 10, 100, 1000); }

}  // namespace

LossHistory history_from_guessing(const ModelConfig& model) { return {.best = guessing(model)}; }

LossHistory with_new_patience(LossHistory history) {
  history.bad_steps = std::min(history.bad_steps, longest_spike);
  history.skipped_steps = 0;
  return history;
}

// Shuffled data is equally hard throughout, so a model that has lost half of what it had gained over guessing is in
// trouble. Data that is read in order may get as hard as noise.
double DivergenceWatch::threshold() const {
  const TrainingConfig& config = trainer_.config;
  const double best = history_.best, blind = guessing(config.model);
  if (config.data.no_shuffle) return std::max(best, blind) + least_margin;
  return best + std::max(least_margin, (blind - best) / 2);
}

// A model that has lost everything soon learns which tokens are common, and that may bring it under the threshold
// again.
double DivergenceWatch::threshold_for_weights() const {
  return history_.has_fallen ? history_.best + near_best : threshold();
}

void DivergenceWatch::observe(i64 step, const StepResult& result) {
  step_ = step;
  if (result.usable && result.counted == 0) return;  // Such a step has no loss, and changes no weight.
  health_.reset();
  history_.skipped_steps = result.usable ? 0 : history_.skipped_steps + 1;
  const bool is_good = result.usable && result.loss <= threshold() - clearance;
  if (!is_good) history_.calm_from = step + longest_spike;
  if (!result.usable || result.loss > threshold()) {
    ++history_.bad_steps;
    const bool is_lost = result.loss > std::max(guessing(trainer_.config.model), threshold()) + least_margin;
    if (is_lost && history_.bad_steps >= shortest_fall && !trainer_.config.data.no_shuffle) history_.has_fallen = true;
    return;
  }
  if (result.loss <= history_.best + near_best) history_.has_fallen = false;
  history_.bad_steps = 0;
  if (is_good) history_.good_step_before = std::exchange(history_.last_good_step, step);
  history_.average = history_.average == LossHistory::none ? result.loss : 0.9 * history_.average + 0.1 * result.loss;
  history_.best = std::min(history_.best, history_.average);
}

Health DivergenceWatch::health() {
  if (!health_) health_ = judge();
  return *health_;
}

Health DivergenceWatch::judge() {
  if (history_.skipped_steps >= most_skipped_steps) return Health::diverged;
  // Weights do too well on the batch that they have just trained on, above all at a high rate. So the test avoids that
  // one, unless the data is in order, where the next may be of another kind.
  const i64 present = trainer_.config.data.no_shuffle ? step_ : step_ + 1;
  const bool was_just_good = history_.last_good_step == step_ && history_.good_step_before > 0;
  const i64 earlier = was_just_good ? history_.good_step_before : history_.last_good_step;
  double loss = NAN;  // The lower of the two. A batch in which no target counts has none.
  try {
    loss = present_loss_ = trainer_.loss_on_batch_of(present, data_);
    if (loss <= threshold_for_weights()) return Health::sound;
    if (earlier > 0) loss = std::fmin(loss, trainer_.loss_on_batch_of(earlier, data_));
    if (loss <= threshold_for_weights()) return Health::sound;
  } catch (const Error& error) {
    if (!error.agreed) throw;
    return history_.bad_steps > 0 ? Health::spiking : Health::sound;  // The data has gone bad, so there is no test.
  }

  if (step_ < trainer_.config.optimizer.steps)
    return history_.bad_steps >= longest_spike ? Health::diverged : Health::spiking;
  // A small batch can be above the threshold by chance, but not for long, and not far above guessing.
  const bool may_be_chance = !history_.has_fallen && history_.bad_steps < longest_final_spike &&
                             loss <= guessing(trainer_.config.model) + least_margin;
  return may_be_chance ? Health::sound : Health::diverged;
}

bool DivergenceWatch::is_stable() {
  if (health() != Health::sound || present_loss_ > threshold() - clearance) return false;
  return step_ >= history_.calm_from && !history_.has_fallen;
}

bool DivergenceWatch::gives_up() {
  if (history_.skipped_steps >= most_skipped_steps) return true;
  const bool is_due = history_.bad_steps > 0 && history_.bad_steps % patience(trainer_.config.optimizer) == 0;
  return is_due && health() == Health::diverged;
}

std::string DivergenceWatch::evidence() const {
  if (history_.skipped_steps >= most_skipped_steps) return "three steps in a row were not finite";
  if (history_.best == LossHistory::none) return "its loss is not finite";
  std::string symptom = cat("its loss is above ", fixed(threshold_for_weights(), 2), " or not finite");
  if (history_.last_good_step == 0) return symptom;
  return cat(symptom, ", after it had been down to ", fixed(history_.best, 2));
}
