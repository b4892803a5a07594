#include "src/log/progress.h"

#include "src/base/host.h"
#include "src/base/words.h"
#include "src/plan/cards.h"
#include "src/plan/plan.h"

Progress::Progress(const Settings& settings, const Placement& placement) : settings_(settings) {
  if (!settings.device.is_gpu() || settings.sharding.weight_type() != Type::bf16) return;
  if (const Card* card = card_of_device(placement.gpu.name))
    peak_tokens_per_second_ = card->bf16 * 1e12 * placement.gpus / flops_per_token(settings);
}

double Progress::end_step(const StepResult& result) {
  const double its_seconds = seconds_since(step_start_);
  seconds += its_seconds;
  ++steps;
  const double kept = steps <= 2 ? 0 : 0.9;  // The first step warms up, so the running means forget it.
  recent_seconds_ = kept * recent_seconds_ + (1 - kept) * its_seconds;
  recent_tokens_ = kept * recent_tokens_ + (1 - kept) * result.computed;
  return its_seconds;
}

std::optional<double> Progress::mfu(double tokens_per_second) const {
  if (peak_tokens_per_second_ == 0) return {};
  return tokens_per_second / peak_tokens_per_second_;
}

std::string Progress::line(i64 step, const StepResult& result) const {
  const double speed = recent_tokens_ / recent_seconds_;
  const std::optional<double> share = mfu(speed);
  return cat("step ", step, "/", settings_.optimizer.steps, "  loss ", fixed(result.loss, 4), "  norm ",
             fixed(result.grad_norm, 3), "  ", with_commas(static_cast<i64>(speed)), " tokens/s  ",
             share ? cat(fixed(100 * *share, 1), "% MFU  ") : "",
             duration(recent_seconds_ * (settings_.last_step() - step)), " left");
}
