// AdamW with global-norm clipping, on whatever part of the model this rank updates.
//
// AdamW treats each element by itself, which is why it can be sharded at all. Clipping needs one number from the
// other ranks: the norm of the whole gradient. So an update has three parts:
//
//   add_gradient_squares    each rank sums the squares of the gradient that it owns
//   (an all-reduce)         the ranks add up those sums
//   update_weights          each rank scales its gradient by the same factor, and takes the AdamW step
#pragma once

#include <cmath>

#include "src/fsdp/fsdp.h"

// Steps count from 1.
inline double learning_rate(const OptimizerConfig& config, i64 step) {
  const double peak = config.lr, lowest = peak * config.final_lr_fraction;
  if (step <= config.warmup) return peak * step / config.warmup;
  if (config.schedule == Schedule::constant) return peak;

  // Progress is 0 when the decay starts, and approaches 1 at the last step.
  const i64 start = config.schedule == Schedule::wsd ? config.steps * 4 / 5 : config.warmup;
  const double progress = std::max(0.0, static_cast<double>(step - 1 - start) / (config.steps - start));
  switch (config.schedule) {
    case Schedule::cosine: return lowest + (peak - lowest) * (1 + portable::cos(M_PI * progress)) / 2;
    case Schedule::linear: return lowest + (peak - lowest) * (1 - progress);
    default: return lowest + (peak - lowest) * (1 - std::sqrt(progress));
  }
}

// The random numbers with which a unit's weights, from element `first` on, are rounded to bf16. With a master copy they
// are the same in every step, so that the bf16 weights follow from the master's values alone.
inline Noise weight_noise(const Fsdp& fsdp, i64 unit, i64 first, i64 step = 0) {
  const Random random = Random::of(fsdp.seed, Purpose::weight_rounding).at(fsdp.config.has_master() ? 0 : step);
  return {.random = random.at(unit), .first = first};
}

// This runs on the communication stream, right behind the kernels that sum the gradients.
inline void add_gradient_squares(const Fsdp& fsdp, Totals* totals) {
  // A rank counts only what it owns, even where it holds more. A copy that was counted on each rank would count N
  // times.
  for (const i64 unit : fsdp.layout.trained) {
    const Tensor mine = fsdp.state(unit, fsdp.owned(unit)).gradients;
    fsdp.device.run(SumSquares{.total = &totals->squares, .values = mine}, Stream::comm);
  }
}

// `totals` have been summed over all ranks. If they show that the step went wrong, nothing changes. Both they and
// `scale`, which is room for one float, are on the device, so the update is queued without waiting for the host.
inline void update_weights(Fsdp& fsdp, const OptimizerConfig& config, i64 step, const Totals* totals, float* scale) {
  const AdamRule rule{
      .rate = static_cast<float>(learning_rate(config, step)),
      .decay = static_cast<float>(config.weight_decay),
      .mean_gain = static_cast<float>(1 - config.beta1),
      .variance_gain = static_cast<float>(1 - config.beta2),
      .mean_correction = static_cast<float>(1 / (1 - portable::pow(config.beta1, step))),
      .variance_correction = static_cast<float>(1 / (1 - portable::pow(config.beta2, step))),
  };
  fsdp.device.run(ClipScale{.scale = scale, .totals = totals, .max_norm = static_cast<float>(config.clip)});

  for (const i64 unit : fsdp.layout.trained) {
    const Range range = fsdp.updated(unit);
    const UnitState state = fsdp.state(unit, range);
    fsdp.device.run(AdamW{.weights = state.weights,
                          .master = state.master,
                          .mean = state.mean,
                          .variance = state.variance,
                          .gradient = state.gradients,
                          .scale = scale,
                          .decayed = fsdp.layout.units[unit].decayed - range.begin,
                          .rule = rule,
                          .noise = weight_noise(fsdp, unit, range.begin, step)});
  }
  fsdp.forget_gathered();
}
