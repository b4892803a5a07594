// The defaults that depend on other settings, and the checks that involve several of them.
#pragma once

#include "src/config/settings.h"

// Each returns its part of the settings, with all that was unset filled in. The model must be settled first.
DataConfig completed_batch(const Settings& settings);
OptimizerConfig completed_schedule(const Settings& settings, i64 training_windows);
