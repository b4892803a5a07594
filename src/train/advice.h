// Whether a run fits in a rank's memory, and what to change if it does not.
#pragma once

#include "src/train/budget.h"
#include "src/train/plan.h"

// Returns the largest micro-batch that fits, or 0. If the batch is fixed, the micro-batch must divide it. Otherwise a
// step keeps its number of micro-batches.
i64 largest_micro_batch(const TrainingConfig& config, i64 ranks, i64 budget, bool batch_is_fixed);

// Returns nothing if the run fits. Otherwise it says what is too large, and names a change that has been checked to
// fit. It asks for more ranks only if no flags make the run fit on these.
std::string diagnose(const TrainingConfig& config, i64 ranks, const Budget& budget);
