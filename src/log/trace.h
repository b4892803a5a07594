// --trace: a timeline in the Chrome trace format, which Perfetto opens. Each rank is a process, with a thread for each
// stream.
#pragma once

#include "src/base/json.h"
#include "src/comm/group.h"
#include "src/train/timeline.h"

// This is collective.
inline void write_trace(Group& group, const Timeline& timeline, const fs::path& path) {
  std::string mine, all;
  const auto add = [&](const char* phase, const char* name, Stream stream, Json fields) {
    fields.update({{"ph", phase}, {"name", name}, {"pid", group.job.rank()}, {"tid", static_cast<int>(stream)}});
    mine += ",\n" + to_text(fields);
  };
  add("M", "process_name", Stream::compute, {{"args", {{"name", cat("rank ", group.job.rank())}}}});
  add("M", "thread_name", Stream::compute, {{"args", {{"name", "compute"}}}});
  add("M", "thread_name", Stream::comm, {{"args", {{"name", "communication"}}}});
  for (const Timeline::Span& span : timeline.spans) {
    add("X", span.name, span.stream, {{"ts", span.start * 1e6}, {"dur", span.seconds * 1e6}});
  }
  for (const std::string& events : group.collect(mine)) all += events;
  group.on_leader([&] { File(path, File::Mode::replace).write(cat(trace_start, all.substr(1), "\n]}\n")); });
}
