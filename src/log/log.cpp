#include "src/log/log.h"

#include "src/fsdp/optimizer.h"
#include "src/log/plan_json.h"
#include "src/log/trace.h"

Log::Log(Trainer& trainer, const Settings& settings, const Placement& placement, i64 start_step, bool continues)
    : trainer_(trainer),
      settings_(settings),
      first_step_(start_step + 1),
      timeline_(trainer.device),
      progress_(settings, placement) {
  trainer.comm.host().on_leader([&] {
    metrics_.emplace(settings.output.folder, continues ? std::optional(start_step) : std::nullopt);
    console_.emplace();
  });
}

void Log::say(const std::string& text) {
  if (console_) console_->line(text);
}

void Log::warn(const std::string& text) {
  if (console_ && !text.empty()) console_->warning(text);
}

void Log::record(const OrderedJson& event) {
  if (metrics_) warn(metrics_->write(event));
}

// The trace has three steps, and leaves out the first, which warms up, unless the run has no other.
void Log::begin_step(i64 step) {
  const i64 first_traced = std::min(first_step_ + 1, settings_.last_step());
  progress_.begin_step();
  timeline_.begin_step(!settings_.output.trace.empty() && step >= first_traced && step < first_traced + 3);
}

void Log::end_step(i64 step, const StepResult& result) {
  timeline_.end_step();
  if (!console_ || result.failure) return;
  const double seconds = progress_.end_step(result), speed = result.computed / seconds;
  OrderedJson event{{"event", "step"},
                    {"step", step},
                    {"loss", result.loss},
                    {"grad_norm", result.grad_norm},
                    {"lr", learning_rate(settings_.optimizer, step)},
                    {"counted_tokens", result.counted},
                    {"computed_tokens", result.computed},
                    {"seconds", seconds},
                    {"tokens_per_second", speed}};
  if (const std::optional<double> mfu = progress_.mfu(speed)) event["mfu"] = *mfu;
  record(event);
  wire_bytes_ = std::max(wire_bytes_, result.wire_bytes);

  console_->progress(progress_.line(step, result), progress_.steps == 1 || step == settings_.last_step());
  if (!result.usable)
    warn(cat("step ", step, " has a loss or a gradient norm that is not finite, so its update was skipped."));
}

double mean_by_weight(const Scores& scores) {
  double total = 0, mean = 0;
  for (const SourceScore& score : scores) total += score.weight;
  for (const SourceScore& score : scores) mean += score.weight / total * score.loss;
  return mean;
}

void Log::validation(i64 step, const Scores& scores) {
  const double loss = mean_by_weight(scores);
  OrderedJson event{{"event", "val"}, {"step", step}, {"loss", loss}};
  std::string each;
  for (const SourceScore& score : scores) {
    if (score.source.empty()) continue;
    event["sources"][score.source] = score.loss;
    each += cat("  ", score.source, " ", fixed(score.loss, 4));
  }
  record(event);
  say(cat("step ", step, "/", settings_.optimizer.steps, "  validation loss ", fixed(loss, 4), each));
}

void Log::watched(i64 step, double loss) {
  record({{"event", "watch"}, {"step", step}, {"loss", loss}});
  say(cat("step ", step, "/", settings_.optimizer.steps, "  loss on the watched data ", fixed(loss, 4)));
}

void Log::sample(i64 step, const std::vector<int>& tokens, const std::string& text) {
  record({{"event", "sample"}, {"step", step}, {"tokens", tokens}, {"text", text}});
  say(cat("\n--- sample at step ", step, " ---\n", settings_.sampling.prompt + text, "\n---\n"));
}

void Log::checkpoint(i64 step, double paused_seconds, double seconds) {
  record({{"event", "checkpoint"}, {"step", step}, {"paused_seconds", paused_seconds}, {"seconds", seconds}});
}

void Log::end(i64 step, const std::string& weights_hash, const std::string& state_hash) {
  if (!settings_.output.trace.empty()) write_trace(trainer_.comm.host(), timeline_, settings_.output.trace);
  const i64 steps = progress_.steps;
  const double wire_bytes = steps > 0 ? wire_bytes_ : make_plan(settings_, trainer_.comm.size()).wire_bytes();
  OrderedJson event{{"event", "end"}, {"step", step}, {"weights_hash", weights_hash}, {"state_hash", state_hash}};
  add_costs(event, trainer_.memory.arena.used, wire_bytes);
  record(event);

  const double waited = timeline_.seconds_waited();
  const std::string waiting =
      cat(" On rank 0, compute waited ", fixed(waited, 1), " s (", fixed(100 * waited / progress_.seconds, 0),
          "%) for communication and for slower ranks.");
  if (steps > 0)
    say(cat(counted(steps, "step"), " in ", fixed(progress_.seconds, 1), " s.",
            trainer_.comm.size() > 1 ? waiting : ""));
  say(cat("Weights hash at step ", step, ": ", weights_hash));
}
