#include "src/setup/validation.h"

#include <numeric>
#include <set>

#include "src/base/hash.h"
#include "src/data/vocabulary.h"
#include "src/setup/mixture_file.h"

Loader ScoredSet::order(const Settings& settings) const {
  Loader loader(corpus, settings.data, settings.model.vocab);
  if (!settings.output.val_from_start) loader.spread(batches * settings.data.micro_batch);
  return loader;
}

i64 ScoredSet::sequences(const Settings& settings) const {
  return std::min(batches * settings.data.micro_batch, order(settings).windows());
}

ScoredSets open_scored_sets(const DataConfig& config, const DataSources& sources) {
  ScoredSets sets;
  const auto add_sources = [&](const fs::path& file, const DataSources& its_sources) {
    for (const DataSource& source : its_sources) {
      if (!source.val.empty()) sets.push_back({open_source(file, source, source.val), source.name, source.weight});
    }
  };
  if (config.val.empty()) {
    add_sources(config.train, sources);
  } else if (const DataSources named = read_mixture(config.val); !named.empty()) {
    add_sources(config.val, named);
    if (sets.empty()) throw Error("--val-data ", config.val, " is a mixture in which no source has a \"val\".");
  } else {
    sets.push_back({Corpus("--val-data", config.val)});
  }
  if (!config.watched.empty()) sets.push_back({.corpus = Corpus("--watch-data", config.watched), .weight = 0});
  return sets;
}

i64 count_batches(const ScoredSet& set, const Description& run, Messages& messages) {
  const Corpus& corpus = set.corpus;
  const DataConfig& config = run.settings.data;
  // A model that reads BPE tokens has no use for the built-in text.
  if (corpus.is_text() && run.found.tokenizer != byte_tokenizer) return 0;

  // Held-out conversations may be few, and a source may be small, so their last micro-batch need not be full.
  const i64 padding = corpus.row_length() > 0 || !set.source.empty() ? config.micro_batch - 1 : 0;
  const i64 available = (set.order(run.settings).windows() + padding) / config.micro_batch;
  if (available == 0 && set.source.empty()) {
    messages.push_back(cat("There will be no validation", set.is_watched() ? " on --watch-data: " : ": ", corpus.name(),
                           " has ", corpus.size(), " tokens, too short for one micro-batch of ",
                           config.micro_batch_tokens(), " + 1. Give more ", set.flag(),
                           ", or a smaller --micro-batch."));
  }
  // A few watched conversations are scored whole, so that their loss means the same in every run.
  constexpr i64 few_rows = 64;
  if (set.is_watched() && corpus.row_length() > 0 && corpus.rows() <= few_rows) return available;
  return std::min(run.settings.output.val_batches, available);
}

void note_unscored_sources(const DataSources& sources, const ScoredSets& sets, Messages& messages) {
  for (const DataSource& source : sources) {
    const auto set = std::ranges::find(sets, source.name, &ScoredSet::source);
    if (set != sets.end() && set->batches > 0) continue;
    messages.push_back(cat("The source \"", source.name, "\" has no part in the validation loss: ",
                           set == sets.end() ? "it has no \"val\"." : "its \"val\" is shorter than one sequence."));
  }
}

std::string name_validation(const ScoredSets& sets, const Settings& settings) {
  const auto counts = [](const ScoredSet& set) { return set.batches > 0 && !set.is_watched(); };
  double total = 0;
  for (const ScoredSet& set : sets) total += counts(set) ? set.weight : 0;
  std::multiset<std::string> parts;  // The order of the sources makes no difference.
  for (const ScoredSet& set : sets) {
    if (!counts(set)) continue;
    parts.insert(cat(set.corpus.fingerprint(), set.corpus.fingerprint_of_samples(), " ", set.sequences(settings), " ",
                     settings.data.seq_len, set.order(settings).is_spread() ? " spread" : "",
                     set.weight < total ? cat(" ", set.weight / total, ";") : ""));
  }
  return checksum(std::accumulate(parts.begin(), parts.end(), std::string()));
}
