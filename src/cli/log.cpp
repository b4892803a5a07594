#include "src/cli/log.h"

#include "src/fsdp/optimizer.h"

// Dense bf16 TFLOP/s, by a part of the GPU's name. The first match counts.
constexpr std::pair<const char*, double> gpu_peaks[] = {{"H100 PCIe", 756}, {"H100 NVL", 835}, {"H200 NVL", 835},
                                                        {"H100", 988.8},    {"H200", 988.8},   {"A100", 312}};

Log::Log(Trainer& trainer, const Backend& backend, const Settings& settings, const Origin& origin)
    : computed_on(cat(backend.hardware, ", train_gpt ", build_id(), ", ",
                      to_json(settings)["reduce"].get<std::string>(), " reduction")),
      trainer_(trainer),
      settings_(settings),
      first_step_(origin.step() + 1),
      timeline_(trainer.device) {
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

void Log::start(const Backend& backend, const Placement& placement, const Data& data, Notices notices) {
  const Json named = to_json(settings_);
  const ModelConfig& model = settings_.model;
  const i64 parameters = trainer_.layout.parameter_count, ranks = trainer_.comm.size();
  record({{"event", "start"},
          {"parameters", parameters},
          {"ranks", ranks},
          {"stage", named["stage"]},
          {"device", named["device"]},
          {"precision", named["precision"]},
          {"computed_on", computed_on},
          {"settings", named}});

  TrainingConfig unsharded = trainer_.config;
  unsharded.sharding.stage = 0;
  const Bytes &mine = trainer_.memory.arena.used, baseline = make_plan(unsharded, ranks).bytes;
  say(cat("device    ", backend.description));
  if (settings_.device.is_gpu()) say(cat("libraries ", backend.libraries));
  say(cat("sharding  stage ", settings_.sharding.stage, " on ", counted(ranks, "rank"), ", ",
          named["reduce"].get<std::string>(), " reduction, ", named["precision"].get<std::string>()));
  say(cat("model     ", settings_.model_name, ": ", with_commas(parameters), " parameters, ", model.layers,
          " layers, width ", model.width, ", vocabulary ", model.vocab));
  say(cat("memory    ", in_bytes(mine.total()), " a rank, of which state ", in_bytes(mine.lasting()),
          " (unsharded: ", in_bytes(baseline.total()), " and ", in_bytes(baseline.lasting()), ")"));
  if (settings_.optimizer.steps > 0 && data.train.size() > 0) {
    const DataConfig& config = settings_.data;
    const std::string amounts =
        data.train.is_packed()
            ? cat(with_commas(data.train.rows()), " packed rows, ", config.batch_tokens / config.seq_len)
            : cat(with_commas(data.train.size()), " tokens, ", with_commas(config.batch_tokens));
    say(cat("data      ", data.train.name(), ": ", amounts, " a step"));
  }
  say(cat("output    ", settings_.output.folder));
  notices.insert(notices.begin(), backend.notices.begin(), backend.notices.end());
  for (const std::string& notice : notices) notice.starts_with("WARNING") ? warn(notice) : say("note      " + notice);
  say("");

  // MFU is the run's speed as a share of the speed at the GPUs' peak rate. We know that rate only in bf16.
  if (!settings_.device.is_gpu() || settings_.sharding.weight_type() != Type::bf16) return;
  for (const auto& [name, peak] : gpu_peaks) {
    if (peak_tokens_per_second_ > 0 || placement.gpu.name.find(name) == std::string::npos) continue;
    peak_tokens_per_second_ = peak * 1e12 * placement.gpus / flops_per_token(settings_);
  }
}

// The trace has three steps, and leaves out the first, which warms up, unless the run has no other.
void Log::begin_step(i64 step) {
  const i64 first_traced = std::min(first_step_ + 1, settings_.last_step());
  step_start_ = std::chrono::steady_clock::now();
  timeline_.begin_step(!settings_.output.trace.empty() && step >= first_traced && step < first_traced + 3);
}

void Log::end_step(i64 step, const StepResult& result) {
  timeline_.end_step();
  if (!console_ || result.failure) return;
  const double seconds = seconds_since(step_start_);
  record({{"event", "step"},
          {"step", step},
          {"loss", result.loss},
          {"grad_norm", result.grad_norm},
          {"lr", learning_rate(settings_.optimizer, step)},
          {"counted_tokens", result.counted},
          {"computed_tokens", result.computed},
          {"seconds", seconds},
          {"tokens_per_second", result.computed / seconds}});
  seconds_ += seconds;
  wire_bytes_ = std::max(wire_bytes_, result.wire_bytes);
  ++steps_;
  const double kept = steps_ <= 2 ? 0 : 0.9;  // The first step warms up, so the running means forget it.
  recent_seconds_ = kept * recent_seconds_ + (1 - kept) * seconds;
  recent_tokens_ = kept * recent_tokens_ + (1 - kept) * result.computed;

  const double speed = recent_tokens_ / recent_seconds_;
  const i64 last = settings_.last_step();
  console_->progress(
      cat("step ", step, "/", settings_.optimizer.steps, "  loss ", fixed(result.loss, 4), "  norm ",
          fixed(result.grad_norm, 3), "  ", with_commas(static_cast<i64>(speed)), " tokens/s  ",
          peak_tokens_per_second_ > 0 ? cat(fixed(100 * speed / peak_tokens_per_second_, 1), "% MFU  ") : "",
          duration(recent_seconds_ * (last - step)), " left"),
      steps_ == 1 || step == last);
  if (!result.usable)
    warn(cat("step ", step, " has a loss or a gradient norm that is not finite, so its update was skipped."));
  last_loss_ = result.loss;
}

void Log::explain_demonstration() {
  say(cat("A loss of ", fixed(last_loss_, 2),
          " means that the model is as unsure of the next byte as if it chose among ", fixed(std::exp(last_loss_), 1),
          ", down from 256.\nIt has learned which letters go together, but not yet words, ",
          "so the sample is gibberish. For words, in about a minute:\n  ",
          "mpirun -np 2 ./train_gpt --model llama:tiny --steps 600 --batch-tokens 1024 --temperature 0.3 --prompt She "
          "--generate 200\n"));
}

void Log::validation(i64 step, double loss) {
  record({{"event", "val"}, {"step", step}, {"loss", loss}});
  say(cat("step ", step, "/", settings_.optimizer.steps, "  validation loss ", fixed(loss, 4)));
}

void Log::sample(i64 step, const std::vector<int>& tokens, const std::string& text) {
  record({{"event", "sample"}, {"step", step}, {"tokens", tokens}, {"text", text}});
  say(cat("\n--- sample at step ", step, " ---\n", settings_.sampling.prompt + text, "\n---\n"));
}

// This is the Chrome trace format, which Perfetto opens. Each rank is a process, with a thread for each stream.
void Log::write_trace() {
  Group& group = trainer_.comm.host();
  std::string mine, all;
  const auto add = [&](const char* phase, const char* name, Stream stream, Json fields) {
    fields.update({{"ph", phase}, {"name", name}, {"pid", group.rank()}, {"tid", static_cast<int>(stream)}});
    mine += ",\n" + to_text(fields);
  };
  add("M", "process_name", Stream::compute, {{"args", {{"name", cat("rank ", group.rank())}}}});
  add("M", "thread_name", Stream::compute, {{"args", {{"name", "compute"}}}});
  add("M", "thread_name", Stream::comm, {{"args", {{"name", "communication"}}}});
  for (const Timeline::Span& span : timeline_.spans) {
    add("X", span.name, span.stream, {{"ts", span.start * 1e6}, {"dur", span.seconds * 1e6}});
  }
  for (const std::string& events : group.collect(mine)) all += events;
  group.on_leader(
      [&] { File(settings_.output.trace, File::Mode::replace).write(cat(trace_start, all.substr(1), "\n]}\n")); });
}

void Log::end(i64 step, Health health) {
  if (!settings_.output.trace.empty()) write_trace();
  const std::string hash = hash_state(trainer_.fsdp, {State::master});
  const std::string state_hash = hash_state(trainer_.fsdp, {State::master, State::mean, State::variance});
  const OrderedJson plan = to_json(make_plan(settings_, trainer_.comm.size()));
  record({{"event", "end"},
          {"step", step},
          {"weights_hash", hash},
          {"state_hash", state_hash},
          {"bytes_per_rank", to_json(Plan{0, trainer_.memory.arena.used, 0})["bytes_per_rank"]},
          {"wire_bytes_per_step", steps_ > 0 ? OrderedJson(wire_bytes_) : plan["wire_bytes_per_step"]}});
  const bool is_default = settings_.model_name == "tiny" && settings_.data.train.empty();
  if (is_default && steps_ == 200 && settings_.optimizer.steps == 200 && health == Health::sound)
    explain_demonstration();
  const double waited = timeline_.seconds_waited();
  const std::string waiting = cat(" On rank 0, compute waited ", fixed(waited, 1), " s (",
                                  fixed(100 * waited / seconds_, 0), "%) for communication and for slower ranks.");
  if (steps_ > 0)
    say(cat(counted(steps_, "step"), " in ", fixed(seconds_, 1), " s.", trainer_.comm.size() > 1 ? waiting : ""));
  say(cat("Weights hash at step ", step, ": ", hash));
}
