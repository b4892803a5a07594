// Which tokenizer a run has, and which files of it go into the run's checkpoints and exports.
#pragma once

#include "src/setup/run.h"

// A model that has weights already knows what its tokens mean. A new one learns that from the data.
std::string choose_tokenizer(const Weights& model, const Data& data, const Settings& settings, Messages& messages);

// Throws if the data records another tokenizer than the model's. Returns false if it is to be used all the same.
bool check_tokenizers(const Run& run);

TokenizerFiles read_tokenizer_files(const Run& run, bool data_suits_model);
