// The defaults that depend on other settings, and the checks that involve several of them.
#pragma once

#include "src/start/data.h"

// Fills in all that is still unset. The model, the device and the tokenizer must be settled first.
void complete_settings(Group& world, const Origin& origin, const Data& data, Settings& settings, Notices& notices);

// Two parts of that.
void complete_batch(Settings& settings);
void complete_schedule(Settings& settings, i64 training_windows);
