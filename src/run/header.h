// How a run introduces itself: its header on the console, and the first event in its metrics.
#pragma once

#include "src/checkpoint/state_copy.h"
#include "src/log/log.h"
#include "src/setup/run.h"
#include "src/train/backend.h"

// All that decides the bits, besides the settings and the data.
std::string computed_on(const Run& run, const Backend& backend);

void log_header(Log& log, const Run& run, const Backend& backend, i64 ranks, const StateCopy& copy,
                const Messages& messages);

// The run without any flags ends by explaining its loss, for someone who has never seen one.
bool is_demonstration(const Run& run);
std::string explain_demonstration(double loss);
