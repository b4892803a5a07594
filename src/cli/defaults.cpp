// The defaults that depend on other settings, and the checks that involve several of them.
#include "src/cli/setup.h"
#include "src/fsdp/optimizer.h"
#include "src/model/family.h"
#include "src/train/divergence.h"

// Parameters and peak learning rate, from table 2.1 of the GPT-3 paper.
constexpr std::pair<double, double> gpt3_rates[] = {{125e6, 6e-4},   {350e6, 3e-4},   {760e6, 2.5e-4}, {1.3e9, 2e-4},
                                                    {2.7e9, 1.6e-4}, {6.7e9, 1.2e-4}, {13e9, 1e-4}};

static double default_rate(const Settings& settings) {
  const ModelConfig& model = settings.model;
  // Overrides can make `tiny` anything but. Its rate holds while its blocks have under 10 million parameters.
  if ((settings.model_name == "tiny" || settings.model_name == "llama:tiny") &&
      12 * model.layers * model.width * model.width < 10'000'000)
    return 3e-3;
  const auto parameters = static_cast<double>(make_layout(model, 1).parameter_count);
  return std::ranges::min(gpt3_rates, {}, [&](auto row) { return std::abs(std::log(row.first / parameters)); }).second;
}

void complete_batch(Settings& settings) {
  DataConfig& data = settings.data;
  Precision& precision = settings.sharding.precision;
  if (precision == Precision::by_device) precision = settings.device.is_gpu() ? Precision::bf16 : Precision::fp32;
  // The Llama family's contexts reach 131,072, which nobody wants by default.
  if (data.seq_len == unset)
    data.seq_len = std::min(settings.model.context, settings.model.is_llama() ? 2048 : INT64_MAX);
  if (data.seq_len > settings.model.window) {
    throw Error("the model's config.json has \"sliding_window\": ", settings.model.window,
                ", but train_gpt attends to ", "the whole sequence. That is the same only with --seq-len ",
                settings.model.window, " or less.");
  }
  if (data.seq_len > settings.model.context) {
    throw Error("--seq-len ", data.seq_len, " is longer than the model's context of ", settings.model.context,
                ". Shorten it, or give a new model a larger --context.");
  }
  const i64 tokens = data.micro_batch_tokens();
  const std::string product = cat("--micro-batch ", data.micro_batch, " x --seq-len ", data.seq_len, " = ", tokens);
  if (tokens > most_micro_batch_tokens)
    throw Error(product, " is more than ", most_micro_batch_tokens, " tokens in one pass. Lower --micro-batch.");
  if (data.batch_tokens == unset) data.batch_tokens = 8 * tokens;
  if (data.batch_tokens % tokens != 0) {
    throw Error("--batch-tokens ", data.batch_tokens, " is not a multiple of ", product, ". Use ",
                nearest_multiples(data.batch_tokens, tokens), ".");
  }
  if (settings.sampling.generate == unset) settings.sampling.generate = settings.tokenizer.empty() ? 0 : 64;
}

void complete_schedule(Settings& settings, i64 training_windows) {
  OptimizerConfig& optimizer = settings.optimizer;
  const i64 epoch = training_windows * settings.data.seq_len / settings.data.batch_tokens;
  if (optimizer.steps == -1) optimizer.steps = std::clamp<i64>(epoch, 1, INT32_MAX);
  if (optimizer.warmup == unset) optimizer.warmup = std::min<i64>(optimizer.steps / 10, 700);
  if (optimizer.lr == unset) optimizer.lr = default_rate(settings);
}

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
