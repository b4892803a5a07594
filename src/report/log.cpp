#include "src/report/log.h"

#include "src/fsdp/optimizer.h"
#include "src/report/header.h"
#include "src/report/plan_report.h"
#include "src/report/trace.h"

Log::Log(Trainer& trainer, const Backend& backend, const Placement& placement, const Settings& settings,
         const Origin& origin)
    : computed_on(cat(backend.hardware, ", train_gpt ", build_id(), ", ",
                      to_json(settings)["reduce"].get<std::string>(), " reduction")),
      trainer_(trainer),
      settings_(settings),
      first_step_(origin.step() + 1),
      timeline_(trainer.device),
      progress_(settings, placement) {
  const std::string answer = trainer.comm.host().ask_leader([&] {
    metrics_.emplace(settings.output.folder,
                     origin.resumed && !origin.branched ? std::optional(origin.step()) : std::nullopt);
    console_.emplace();
    return metrics_->last_validated_step() == origin.step() ? "validated" : "";
  });
  start_is_validated = origin.branched || !answer.empty();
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

void Log::start(const Backend& backend, const Origin& origin, const Data& data, i64 copy_bytes, Notices notices) {
  const Json named = to_json(settings_);
  const i64 ranks = trainer_.comm.size();
  record({{"event", "start"},
          {"parameters", trainer_.layout.parameter_count},
          {"trained_parameters", trainer_.layout.trained_count},
          {"ranks", ranks},
          {"stage", named["stage"]},
          {"device", named["device"]},
          {"precision", named["precision"]},
          {"computed_on", computed_on},
          {"data_changed", origin.resumed && data.is_new},
          {"settings", named},
          {"roles", roles_as_json()}});

  for (const std::string& line : header_lines(settings_, backend, data, ranks)) say(line);
  if (copy_bytes > 0)
    say(cat("saves     in the background, from a copy of ", in_bytes(copy_bytes), " a rank in host memory"));
  notices.insert(notices.begin(), backend.notices.begin(), backend.notices.end());
  for (const std::string& notice : notices) {
    if (notice.starts_with("WARNING")) {
      warn(notice);
    } else {
      say("note      " + notice);
    }
  }
  say("");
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
  last_loss_ = result.loss;
}

void Log::validation(i64 step, double loss) {
  record({{"event", "val"}, {"step", step}, {"loss", loss}});
  say(cat("step ", step, "/", settings_.optimizer.steps, "  validation loss ", fixed(loss, 4)));
}

void Log::sample(i64 step, const std::vector<int>& tokens, const std::string& text) {
  record({{"event", "sample"}, {"step", step}, {"tokens", tokens}, {"text", text}});
  say(cat("\n--- sample at step ", step, " ---\n", settings_.sampling.prompt + text, "\n---\n"));
}

void Log::checkpoint(i64 step, double paused_seconds, double seconds) {
  record({{"event", "checkpoint"}, {"step", step}, {"paused_seconds", paused_seconds}, {"seconds", seconds}});
}

void Log::end(i64 step, Health health, const std::string& weights_hash, const std::string& state_hash) {
  if (!settings_.output.trace.empty()) write_trace(trainer_.comm.host(), timeline_, settings_.output.trace);
  const i64 steps = progress_.steps;
  const double wire_bytes = steps > 0 ? wire_bytes_ : make_plan(settings_, trainer_.comm.size()).wire_bytes;
  record({{"event", "end"},
          {"step", step},
          {"weights_hash", weights_hash},
          {"state_hash", state_hash},
          {"bytes_per_rank", to_json(trainer_.memory.arena.used)},
          {"wire_bytes_per_step", wire_bytes_as_json(wire_bytes)}});

  const bool is_default = settings_.model_name == "tiny" && settings_.data.train.empty() && !settings_.lora.is_on();
  if (is_default && steps == 200 && settings_.optimizer.steps == 200 && health == Health::sound)
    say(explain_demonstration(last_loss_));
  const double waited = timeline_.seconds_waited();
  const std::string waiting =
      cat(" On rank 0, compute waited ", fixed(waited, 1), " s (", fixed(100 * waited / progress_.seconds, 0),
          "%) for communication and for slower ranks.");
  if (steps > 0)
    say(cat(counted(steps, "step"), " in ", fixed(progress_.seconds, 1), " s.",
            trainer_.comm.size() > 1 ? waiting : ""));
  say(cat("Weights hash at step ", step, ": ", weights_hash));
}
