// Data with which a run is known to go wrong, although it could be computed.
#pragma once

#include "src/setup/run.h"

// Refuses validation on a training file. Older releases let such runs start, and their training cannot be changed now.
// For those this returns false, and they go on without validation.
// Looking for a copy of a training file reads much, so only one rank needs to.
bool check_val_is_unseen(const Run& run, bool looks_for_copies, Messages& messages);

// Refuses records that would be read as text, too few tokens, and tokens that the model does not have.
void check_tokens(const Run& run);
