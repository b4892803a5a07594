#include "src/setup/defaults.h"

#include "kernels/error.h"
#include "src/model/family.h"

// Parameters and peak learning rate, from table 2.1 of the GPT-3 paper.
constexpr std::pair<double, double> gpt3_rates[] = {{125e6, 6e-4},   {350e6, 3e-4},   {760e6, 2.5e-4}, {1.3e9, 2e-4},
                                                    {2.7e9, 1.6e-4}, {6.7e9, 1.2e-4}, {13e9, 1e-4}};

static double default_rate(const Settings& settings) {
  const ModelConfig& model = settings.model;
  // Overrides can make `tiny` anything but. Its rate holds while its blocks have under 10 million parameters.
  if ((settings.model_name == "tiny" || settings.model_name == "llama:tiny") &&
      12 * model.layers * model.width * model.width < 10'000'000)
    return 3e-3;
  // Ten times the rate of a full fine-tune. docs/models.md has the measurements.
  if (settings.lora.is_on()) return model.width <= 2048 ? 3e-4 : 1e-4;
  const auto parameters = static_cast<double>(make_layout(model, 1).parameter_count);
  const auto distance = [&](auto row) { return std::max(row.first / parameters, parameters / row.first); };
  return std::ranges::min(gpt3_rates, {}, distance).second;
}

DataConfig completed_batch(const Settings& settings) {
  DataConfig data = settings.data;
  if (data.seq_len == unset)
    data.seq_len = std::min(settings.model.context, settings.model.facts().longest_default_sequence);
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
  return data;
}

OptimizerConfig completed_schedule(const Settings& settings, i64 training_windows) {
  OptimizerConfig optimizer = settings.optimizer;
  const i64 epoch = training_windows * settings.data.seq_len / settings.data.batch_tokens;
  if (optimizer.steps == -1) optimizer.steps = std::clamp<i64>(epoch, 1, INT32_MAX);
  if (optimizer.warmup == unset) optimizer.warmup = std::min<i64>(optimizer.steps / 10, 700);
  if (optimizer.lr == unset) optimizer.lr = default_rate(settings);
  return optimizer;
}
