#include "src/cli/defaults.h"

#include <algorithm>
#include <cmath>

#include "kernels/error.h"
#include "src/cli/flags.h"
#include "src/parameters.h"

namespace {

// Layers, heads and width. GPT-2's are named by depth and GPT-3's by width, as in llm.c.
constexpr i64 gpt2_sizes[][3] = {{6, 6, 384},    {12, 12, 768},  {24, 16, 1024}, {36, 20, 1280},
                                 {48, 25, 1600}, {60, 30, 1920}, {72, 30, 2880}, {84, 36, 3456}};
constexpr i64 gpt3_sizes[][3] = {{6, 6, 384},    {12, 12, 768},  {24, 16, 1024}, {24, 16, 1536}, {24, 16, 2048},
                                 {32, 32, 2560}, {32, 32, 4096}, {40, 40, 5140}, {96, 96, 12288}};

// Parameters and peak rate, from table 2.1 of the GPT-3 paper.
constexpr double gpt3_rates[][2] = {{125e6, 6e-4},   {350e6, 3e-4},   {760e6, 2.5e-4}, {1.3e9, 2e-4},
                                    {2.7e9, 1.6e-4}, {6.7e9, 1.2e-4}, {13e9, 1e-4}};

double default_rate(const Settings& settings) {
  const ModelShape& shape = settings.shape;
  // Overrides can make `tiny` anything but. Its rate holds while its blocks have under 10 million parameters.
  if (settings.model == "tiny" && 12 * shape.layers * shape.width * shape.width < 10'000'000) return 3e-3;
  const auto parameters = static_cast<double>(gpt2_layout(shape, 1).parameter_count);
  const auto distance = [&](const double* row) { return std::abs(std::log(row[0] / parameters)); };
  return (*std::min_element(std::begin(gpt3_rates), std::end(gpt3_rates),
                            [&](auto* a, auto* b) { return distance(a) < distance(b); }))[1];
}

std::string nearest_multiples(i64 value, i64 of) {
  const i64 below = value / of * of;
  return below > 0 ? cat(below, " or ", below + of) : cat(of);
}

}  // namespace

std::optional<ModelShape> named_shape(const std::string& name) {
  if (name == "tiny") return ModelShape{4, 4, 128, 128, unset};
  for (const auto& [layers, heads, width] : gpt2_sizes) {
    if (name == cat("d", layers) || name == cat("gpt2:d", layers)) return ModelShape{layers, heads, width, 1024, 50257};
  }
  for (const auto& [layers, heads, width] : gpt3_sizes) {
    if (name == cat("gpt3:c", width)) return ModelShape{layers, heads, width, 2048, 50257};
  }
  return {};
}

void check_shape(const ModelShape& shape, const std::string& where) {
  for (const auto size :
       {&ModelShape::layers, &ModelShape::heads, &ModelShape::width, &ModelShape::context, &ModelShape::vocab}) {
    if (shape.*size < 1 || shape.*size > largest_shape.*size) {
      throw Error(where, "the model has a size of ", shape.*size, " where 1 to ", largest_shape.*size, " is possible.");
    }
  }
  if (shape.width % shape.heads != 0) {
    throw Error(where, "--width ", shape.width, " is not a multiple of --heads ", shape.heads, ". Use --width ",
                nearest_multiples(shape.width, shape.heads), ".");
  }
}

void complete_batch(Settings& s) {
  if (s.precision == Precision::by_device)
    s.precision = s.device == DeviceKind::cuda ? Precision::bf16 : Precision::fp32;
  if (s.seq_len == unset) s.seq_len = s.shape.context;
  if (s.seq_len > s.shape.context) {
    throw Error("--seq-len ", s.seq_len, " is longer than the model's context of ", s.shape.context,
                ". Shorten it, or give a new model a larger --context.");
  }
  const i64 tokens = s.micro_batch * s.seq_len;
  const std::string product = cat("--micro-batch ", s.micro_batch, " x --seq-len ", s.seq_len, " = ", tokens);
  if (tokens > most_micro_batch_tokens)
    throw Error(product, " is more than ", most_micro_batch_tokens, " tokens in one pass. Lower --micro-batch.");
  if (s.batch_tokens == unset) s.batch_tokens = 8 * tokens;
  if (s.batch_tokens % tokens != 0) {
    throw Error("--batch-tokens ", s.batch_tokens, " is not a multiple of ", product, ". Use ",
                nearest_multiples(s.batch_tokens, tokens), ".");
  }
  if (s.generate == unset) s.generate = s.tokenizer.empty() ? 0 : 64;
}

void complete_schedule(Settings& s, i64 training_windows) {
  if (s.steps == -1) s.steps = std::clamp<i64>(training_windows * s.seq_len / s.batch_tokens, 1, INT32_MAX);
  if (s.warmup == unset) s.warmup = std::min<i64>(s.steps / 10, 700);
  if (s.lr == unset) s.lr = default_rate(s);
}
