#include "src/cli/trace.h"

#include "src/store/json.h"

void write_trace(Group& group, const Timeline& timeline, const std::string& path) {
  std::string mine;
  const auto add = [&](const char* phase, const char* name, Stream stream, Json fields) {
    fields.update({{"ph", phase}, {"name", name}, {"pid", group.rank()}, {"tid", static_cast<int>(stream)}});
    mine += ",\n" + fields.dump();
  };
  add("M", "process_name", Stream::compute, {{"args", {{"name", cat("rank ", group.rank())}}}});
  add("M", "thread_name", Stream::compute, {{"args", {{"name", "compute"}}}});
  add("M", "thread_name", Stream::comm, {{"args", {{"name", "communication"}}}});
  for (const Timeline::Span& span : timeline.spans()) {
    add("X", span.name, span.stream, {{"ts", span.start * 1e6}, {"dur", span.seconds * 1e6}});
  }

  std::string all;
  for (const std::string& events : group.collect(mine)) all += events;
  group.on_leader([&] { File(path, File::Mode::replace).write(cat("{\"traceEvents\":[", all.substr(1), "\n]}\n")); });
}
