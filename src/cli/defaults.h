// Named model sizes, the defaults that depend on other settings, and the checks that involve several.
#pragma once

#include <optional>

#include "src/settings.h"

// tiny's vocabulary is left unset: it follows the data.
std::optional<ModelShape> named_shape(const std::string& name);

// `where` starts the message.
void check_shape(const ModelShape& shape, const std::string& where);

// These need the shape, the device and the tokenizer to be settled. The second needs the first.
void complete_batch(Settings& settings);
void complete_schedule(Settings& settings, i64 training_windows);
