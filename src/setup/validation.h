// What a run scores at each validation: one corpus, or one for each source of a mixture, and perhaps --watch-data.
#pragma once

#include "src/base/words.h"
#include "src/data/loader.h"
#include "src/setup/saved_settings.h"

struct ScoredSet {
  Corpus corpus;
  std::string source = {};  // Its name, if it belongs to a mixture.
  double weight = 1;        // In the validation loss. That of --watch-data is 0.
  i64 batches = 0;          // How many micro-batches of it are scored.

  bool is_watched() const { return weight == 0; }
  const char* flag() const { return is_watched() ? "--watch-data" : "--val-data"; }
  // Which of its windows are scored. They are the same at every validation.
  Loader order(const Settings& settings) const;
  i64 sequences(const Settings& settings) const;
};
using ScoredSets = std::vector<ScoredSet>;

// Those that --val-data names, or else those of the training data's `sources`, and then that of --watch-data.
ScoredSets open_scored_sets(const DataConfig& config, const DataSources& sources);

// As many micro-batches as --val-batches asks for, if the set has that many.
i64 count_batches(const ScoredSet& set, const Description& run, Messages& messages);

// The validation loss of a mixture is a mean over only those of its sources that are scored.
void note_unscored_sources(const DataSources& sources, const ScoredSets& sets, Messages& messages);

// Two validation losses can be compared if this is equal: they are then over the same sequences, with the same weights.
std::string name_validation(const ScoredSets& sets, const Settings& settings);
