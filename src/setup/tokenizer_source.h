// The one folder whose tokenizer goes into the run's checkpoints and exports, with its templates and its stop tokens.
// It is the first of these that has a vocabulary:
//
//   the training data's, if that is new, and is conversations or has more tokens than the starting weights' tokenizer
//   that of --adapter
//   that of --model, which for a checkpoint is its own copy
//   the training data's
//
// Two folders are never mixed. Where a right export would need that, the run is refused, and the tools do it.
#pragma once

#include "src/setup/run.h"

// `data_suits_model` is false if the data records another tokenizer than the model's.
TokenizerFiles choose_tokenizer_files(const Run& run, bool data_suits_model);
