#include "src/sampler.h"

#include <algorithm>
#include <cmath>

namespace {

int choose(const std::vector<float>& logits, double temperature, Random random) {
  const auto best = static_cast<int>(std::max_element(logits.begin(), logits.end()) - logits.begin());
  if (temperature == 0) return best;
  std::vector<double> running(logits.size());
  double sum = 0;
  for (size_t v = 0; v < logits.size(); ++v) running[v] = sum += std::exp((logits[v] - logits[best]) / temperature);
  const auto chosen = std::upper_bound(running.begin(), running.end(), random.uniform() * sum);
  return chosen == running.end() ? best : static_cast<int>(chosen - running.begin());
}

}  // namespace

std::vector<int> sample(Trainer& trainer, std::vector<int> tokens) {
  const Settings& settings = trainer.settings;
  const Random random = Random::of(settings.seed, Purpose::sampling);
  for (i64 i = 0; i < settings.generate; ++i) {
    tokens.push_back(choose(trainer.predict(tokens), settings.temperature, random.at(i)));
  }
  trainer.fsdp.forget_gathered();  // So that every step sends the same bytes, whatever came before it.
  return {tokens.end() - settings.generate, tokens.end()};
}
