// LoRA's flags. A run without LoRA only has them refused here.
#pragma once

#include "src/setup/resume.h"

// The flags' values, with --lora-modules in the one form that is stored, so that another order or spacing is no change.
LoraConfig normalized_lora(const Settings& settings);

// Refuses those that cannot apply to this model, or to a run without LoRA.
void check_lora_flags(const Settings& settings, const Weights& model, const Past& past);

// Throws if the model cannot be quantised as was asked. Its sizes must be valid.
void check_quantize(const Settings& settings);
