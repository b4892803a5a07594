// Whether a run fits in a rank's memory, and what to change if it does not.
#pragma once

#include "src/plan/budget.h"
#include "src/plan/plan.h"
#include "src/train/backend.h"

// Returns the largest micro-batch that fits, or 0. If the batch is fixed, the micro-batch must divide it. Otherwise a
// step keeps its number of micro-batches.
i64 largest_micro_batch(const TrainingConfig& config, i64 ranks, i64 budget, bool batch_is_fixed);

// Returns nothing if the run fits. Otherwise it says what is too large, and names a change that has been checked to
// fit. It asks for more ranks only if no flags make the run fit on these.
std::string diagnose(const TrainingConfig& config, i64 ranks, const Budget& budget);

// This is collective. It throws that diagnosis if the run does not fit on some rank. Otherwise it returns the host
// memory that this rank can spare for background saves.
i64 require_memory(Backend& backend, const TrainingConfig& config, const Placement& placement);
