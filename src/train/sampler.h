// Draws text from the model, one token at a time. All ranks draw the same tokens together, because in stage 3 no rank
// has the weights to do it alone.
#pragma once

#include <algorithm>
#include <cmath>

#include "src/train/trainer.h"

// Picks a token with the probabilities softmax(logits / temperature).
inline int choose_token(const std::vector<float>& logits, double temperature, Random random) {
  const auto best = static_cast<int>(std::ranges::max_element(logits) - logits.begin());
  if (temperature == 0) return best;
  std::vector<double> running(logits.size());
  double sum = 0;
  for (size_t v = 0; v < logits.size(); ++v)
    running[v] = sum += portable::exp((logits[v] - logits[best]) / temperature);
  const auto chosen = std::ranges::upper_bound(running, random.uniform() * sum);
  return chosen == running.end() ? best : static_cast<int>(chosen - running.begin());
}

// Continues `tokens`, and returns the new ones. It ends early if it must stop.
inline std::vector<int> sample(Trainer& trainer, const SamplingConfig& config, std::vector<int> tokens,
                               const MustStop& must_stop = never_stop) {
  const Random random = Random::of(trainer.config.seed, Purpose::sampling);
  const i64 given = std::ssize(tokens), window = std::min(trainer.config.data.seq_len, given + config.generate);
  for (i64 i = 0; i < config.generate && !must_stop(); ++i) {
    tokens.push_back(choose_token(trainer.predict(tokens, window), config.temperature, random.at(i)));
  }
  trainer.fsdp.forget_gathered();  // This way every step sends the same bytes, whatever came before it.
  return {tokens.begin() + given, tokens.end()};
}
