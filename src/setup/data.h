// Opens the run's data, and reads from it what only the data can say.
#pragma once

#include "src/data/vocabulary.h"
#include "src/setup/resume.h"
#include "src/setup/validation.h"

struct Data {
  Corpus train;
  DataSources sources;  // If the training data is a mixture. `train` then joins them.
  ScoredSets val;
  DataFingerprint fingerprint;  // Of the training data.
  bool is_new = true;           // It is false if a resumed run has the training data that it had.
  // A resume with no step left to train, as one that is only to export, does without data that has gone or changed.
  bool is_open = true;
};

Data open_data(const Settings& settings, bool holds_out, const Past& past, Messages& messages);

// The flags' values with absolute paths, and with the length and the kind of the data's rows, if it has rows.
DataConfig data_config_for(const Data& data, DataConfig config);
// For DataConfig::row_kinds. It reads every row that a GPU run may use, unless there are too many.
std::optional<std::set<PassKind>> find_row_kinds(const Data& data, const Settings& settings);
// For the tiny models, which take their vocabulary's size from the data.
i64 vocab_of(const Corpus& data, const std::string& tokenizer);
