// Draws text from the model, a token at a time. All ranks draw the same one: in stage 3 none could do it alone.
#pragma once

#include "src/trainer.h"

// Returns the new tokens.
std::vector<int> sample(Trainer& trainer, std::vector<int> tokens);
