#include "src/optimizer.h"

#include <cmath>

double learning_rate(const Settings& settings, i64 step) {
  const double peak = settings.lr, lowest = peak * settings.final_lr_fraction;
  if (settings.schedule == Schedule::constant) return peak;
  if (step <= settings.warmup) return peak * step / settings.warmup;

  // From 0 when the decay starts towards 1 at the end.
  const i64 start = settings.schedule == Schedule::wsd ? settings.steps * 4 / 5 : settings.warmup;
  const double progress = std::max(0.0, static_cast<double>(step - 1 - start) / (settings.steps - start));
  switch (settings.schedule) {
    case Schedule::cosine: return lowest + (peak - lowest) * (1 + std::cos(M_PI * progress)) / 2;
    case Schedule::linear: return lowest + (peak - lowest) * (1 - progress);
    default: return lowest + (peak - lowest) * (1 - std::sqrt(progress));
  }
}

void add_gradient_squares(Device& device, const Fsdp& fsdp, Totals* totals) {
  // Only what the rank owns, also where it holds more: a replica counted on each rank would count N times.
  for (i64 unit = 0; unit < fsdp.layout().unit_count(); ++unit) {
    device.run(SumSquares{&totals->squares, fsdp.state(unit, fsdp.owned(unit)).gradients}, Stream::comm);
  }
}

void update_weights(Device& device, Fsdp& fsdp, const Settings& settings, const Memory& memory, i64 step) {
  const AdamRule rule{
      .rate = static_cast<float>(learning_rate(settings, step)),
      .decay = static_cast<float>(settings.weight_decay),
      .mean_gain = static_cast<float>(1 - settings.beta1),
      .variance_gain = static_cast<float>(1 - settings.beta2),
      .mean_correction = static_cast<float>(1 / (1 - std::pow(settings.beta1, step))),
      .variance_correction = static_cast<float>(1 / (1 - std::pow(settings.beta2, step))),
  };
  auto* scale = memory.clip_scale.as<float>();
  device.run(ClipScale{scale, memory.totals.as<Totals>(), static_cast<float>(settings.clip)});

  for (i64 unit = 0; unit < fsdp.layout().unit_count(); ++unit) {
    const Range range = fsdp.updated(unit);
    const UnitState state = fsdp.state(unit, range);
    device.run(AdamW{.weights = state.weights,
                     .master = state.master,
                     .mean = state.mean,
                     .variance = state.variance,
                     .gradient = state.gradients,
                     .scale = scale,
                     .decayed = fsdp.layout().units[unit].decayed - range.begin,
                     .rule = rule,
                     .noise = {Random::of(settings.seed, Purpose::weight_rounding).at(step).at(unit), range.begin}});
  }
  fsdp.forget_gathered();
}
