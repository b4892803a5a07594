// Which vocabulary a run has, and whether its data is in that vocabulary's tokens.
#pragma once

#include "src/setup/run.h"

// A model that has weights already knows what its tokens mean. A new one learns that from the data.
std::string choose_tokenizer(const Weights& model, const Data& data, const Settings& settings, Messages& messages);

// Throws if the data records another tokenizer than the model's. Returns false if it is to be used all the same.
bool check_tokenizers(const Run& run);
