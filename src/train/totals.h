// All that the ranks add up at the end of a step, in one all-reduce. The update needs the part that is in Totals.
#pragma once

#include "kernels/ops.h"

struct StepTotals : Totals {
  i64 stops = 0;     // Nonzero if a rank was asked to stop.
  i64 computed = 0;  // The positions that the blocks computed, padding included.
};
