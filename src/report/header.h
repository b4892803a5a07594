// The lines with which a run introduces itself.
#pragma once

#include "src/start/data.h"
#include "src/train/backend.h"

std::vector<std::string> header_lines(const Settings& settings, const Backend& backend, const Data& data, i64 ranks);

// What the run without any flags has taught its model, for someone who has never seen a loss.
std::string explain_demonstration(double loss);
