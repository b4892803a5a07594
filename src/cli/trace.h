// --trace: the timeline of a few steps, in the Chrome trace format that Perfetto opens.
// Each rank is a process with two threads, one for each stream.
#pragma once

#include "src/settings.h"
#include "src/timeline.h"

// Three steps, after the first, which warms up. A run of one step has that one traced.
inline bool is_traced(const Settings& settings, i64 start_step, i64 step) {
  const i64 first = std::min(start_step + 2, settings.last_step());
  return !settings.trace.empty() && step >= first && step < first + 3;
}

// Collective.
void write_trace(Group& group, const Timeline& timeline, const std::string& path);
