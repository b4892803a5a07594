// The frozen base of a LoRA run. The run's checkpoints hold only the adapters, and are useless without it.
//
// If train_gpt wrote the base, the run that it belongs to may prune or replace it at any time. So the LoRA run holds
// such a base in its own folder, as hard links or else as a copy. Any other base stays where it is.
#pragma once

#include "src/setup/run.h"

// Opens the base of the run's model, which is that model itself unless it is a LoRA checkpoint. The result's
// `found.base` says how to find it again. This is collective.
Weights open_base(Group& world, const Run& run, Messages& messages);

// Returns the base as the rest of the job is to read and name it. Only the leader calls this.
Weights hold_base(const Run& run, Messages& messages);
