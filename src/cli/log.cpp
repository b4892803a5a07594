#include "src/cli/log.h"

#include "src/cli/console.h"
#include "src/cli/metrics.h"
#include "src/cli/plan_report.h"
#include "src/cli/saved_settings.h"
#include "src/optimizer.h"

namespace {

// Dense bf16 TFLOP/s, by a part of the GPU's name. The first match counts.
constexpr std::pair<const char*, double> gpu_peaks[] = {{"H100 PCIe", 756}, {"H100 NVL", 835}, {"H200 NVL", 835},
                                                        {"H100", 988.8},    {"H200", 988.8},   {"A100", 312}};

// llm.c's formula, so that the figures compare: it counts padding, and half of the usual attention term.
double flops_per_token(const Settings& settings, i64 parameters) {
  const ModelShape& shape = settings.shape;
  return 6.0 * (parameters + (shape.padded_vocab() - shape.vocab) * shape.width) +
         6.0 * shape.layers * shape.width * settings.seq_len;
}

std::string with_commas(i64 number) {
  return number < 1000 ? cat(number)
                       : cat(with_commas(number / 1000), ",", std::setw(3), std::setfill('0'), number % 1000);
}

std::string duration(double seconds) {
  const i64 whole = std::llround(seconds);
  return whole < 60     ? cat(whole, "s")
         : whole < 3600 ? cat(whole / 60, "m ", whole % 60, "s")
                        : cat(whole / 3600, "h ", whole / 60 % 60, "m");
}

// A sample may hold any bytes, and must not drive the terminal or break a reader of the log.
std::string printable(const std::string& bytes) {
  std::string text = Json::parse(to_text(Json(bytes)));
  std::replace_if(
      text.begin(), text.end(), [](unsigned char c) { return (c < ' ' && c != '\n' && c != '\t') || c == 127; }, '?');
  return text;
}

}  // namespace

Log::Log(Group& group, const Setup& setup) : setup_(setup), settings_(setup.settings), ranks_(group.size()) {
  group.on_leader([&] {
    metrics_ =
        std::make_unique<Metrics>(settings_.out, setup.resumed ? std::optional(setup.start_step()) : std::nullopt);
    console_ = std::make_unique<Console>();
  });
}

Log::~Log() = default;

void Log::say(const std::string& text) {
  if (console_) console_->line(text);
}

void Log::warn(const std::string& text) {
  if (console_ && !text.empty()) console_->warning(text);
}

void Log::sync() {
  if (metrics_) warn(metrics_->sync());
}

void Log::start(const Trainer& trainer, Backend& backend) {
  const std::string device = backend.describe(settings_);  // On every rank: it readies the attention kernels.
  if (!console_) return;
  const Json named = all_settings(settings_);
  const ModelShape& shape = settings_.shape;
  const i64 parameters = trainer.layout.parameter_count;
  warn(metrics_->write({{"event", "start"},
                        {"parameters", parameters},
                        {"ranks", ranks_},
                        {"stage", settings_.stage},
                        {"device", named["device"]},
                        {"precision", named["precision"]},
                        {"settings", named}}));

  Settings unsharded = settings_;
  unsharded.stage = 0;
  const Bytes &mine = trainer.memory.bytes, baseline = make_plan(unsharded, ranks_).bytes;
  say(cat("device    ", device));
  say(cat("sharding  stage ", settings_.stage, " on ", ranks_, ranks_ == 1 ? " rank, " : " ranks, ",
          named["reduce"].get<std::string>(), " reduction, ", named["precision"].get<std::string>()));
  say(cat("model     ", settings_.model, ": ", with_commas(parameters), " parameters, ", shape.layers,
          " layers, width ", shape.width, ", vocabulary ", shape.vocab));
  say(cat("memory    ", in_bytes(mine.total()), " a rank, of which state ", in_bytes(mine.lasting()),
          " (unsharded: ", in_bytes(baseline.total()), " and ", in_bytes(baseline.lasting()), ")"));
  if (settings_.steps > 0) {
    say(cat("data      ", setup_.train_data.name(), ": ", with_commas(setup_.train_data.size()), " tokens, ",
            with_commas(settings_.batch_tokens), " a step"));
  }
  say(cat("output    ", settings_.out));
  for (const auto* notices : {&backend.notices(), &setup_.notices}) {
    for (const std::string& notice : *notices)
      notice.starts_with("WARNING") ? warn(notice) : say("note      " + notice);
  }
  say("");

  const auto* peak = std::find_if(std::begin(gpu_peaks), std::end(gpu_peaks), [&](const auto& known) {
    return setup_.placement.gpu.name.find(known.first) != std::string::npos;
  });
  if (settings_.device == DeviceKind::cuda && settings_.weight_type() == Type::bf16 && peak != std::end(gpu_peaks)) {
    peak_tokens_per_second_ = peak->second * 1e12 * setup_.placement.gpus / flops_per_token(settings_, parameters);
  }
}

void Log::step(i64 step, const StepResult& result, double seconds) {
  if (!console_) return;
  const double rate = learning_rate(settings_, step);
  warn(metrics_->write({{"event", "step"},
                        {"step", step},
                        {"loss", result.loss},
                        {"grad_norm", result.grad_norm},
                        {"lr", rate},
                        {"seconds", seconds},
                        {"tokens_per_second", settings_.batch_tokens / seconds}}));
  seconds_ += seconds;
  wire_bytes_ = std::max(wire_bytes_, result.wire_bytes);
  recent_seconds_ = ++steps_ <= 2 ? seconds : 0.9 * recent_seconds_ + 0.1 * seconds;  // The first step warms up.

  const double speed = settings_.batch_tokens / recent_seconds_;
  const i64 last = settings_.last_step();
  console_->progress(
      cat("step ", step, "/", settings_.steps, "  loss ", fixed(result.loss, 4), "  norm ", fixed(result.grad_norm, 3),
          "  ", with_commas(static_cast<i64>(speed)), " tokens/s  ",
          peak_tokens_per_second_ > 0 ? cat(fixed(100 * speed / peak_tokens_per_second_, 1), "% MFU  ") : "",
          duration(recent_seconds_ * (last - step)), " left"),
      steps_ == 1 || step == last);
  if (!result.updated)
    warn(cat("step ", step, " has a loss or a gradient norm that is not finite, so its update was skipped."));
}

void Log::validation(i64 step, double loss) {
  if (!console_) return;
  warn(metrics_->write({{"event", "val"}, {"step", step}, {"loss", loss}}));
  say(cat("step ", step, "/", settings_.steps, "  validation loss ", fixed(loss, 4)));
}

void Log::sample(i64 step, const std::vector<int>& tokens, const std::string& text) {
  if (!console_) return;
  warn(metrics_->write({{"event", "sample"}, {"step", step}, {"tokens", tokens}, {"text", text}}));
  say(cat("\n--- sample at step ", step, " ---\n", printable(settings_.prompt + text), "\n---\n"));
}

void Log::end(i64 step, const Trainer& trainer, const std::string& weights_hash, double seconds_waited) {
  if (!console_) return;
  const OrderedJson wire_bytes =
      steps_ > 0 ? OrderedJson(wire_bytes_) : to_json(make_plan(settings_, ranks_))["wire_bytes_per_step"];
  warn(metrics_->write({{"event", "end"},
                        {"step", step},
                        {"weights_hash", weights_hash},
                        {"bytes_per_rank", to_json(trainer.memory.bytes)},
                        {"wire_bytes_per_step", wire_bytes}}));
  if (steps_ > 0) {
    say(cat(steps_, steps_ == 1 ? " step in " : " steps in ", fixed(seconds_, 1), " s. On rank 0, compute waited ",
            fixed(seconds_waited, 1), " s (", fixed(100 * seconds_waited / seconds_, 0),
            "%) for communication and for slower ranks."));
  }
  say(cat("Weights hash at step ", step, ": ", weights_hash));
}
