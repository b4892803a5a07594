#include "src/start/run_folder.h"

#include <unistd.h>

#include <ctime>

#include "src/base/host.h"
#include "src/start/disk_room.h"
#include "src/start/places.h"
#include "src/store/export_folder.h"
#include "src/train/timeline.h"

namespace {

constexpr const char* lock_name = ".lock";

fs::path create_fresh_folder() {
  const std::time_t now = std::time(nullptr);
  const std::string stamp = cat(std::put_time(std::localtime(&now), "%Y%m%d-%H%M%S"));
  make_folder("runs");
  fs::path path = fs::path("runs") / stamp;
  for (int n = 2; !fs::create_directory(path); ++n) path.replace_filename(cat(stamp, "-", n));
  return path;
}

void check_trace(const OutputConfig& output) {
  refuse_inside_checkpoint(output.trace);
  for (const char* name : {"metrics.jsonl", lock_name, run_record_name})
    refuse_if_used(output.trace, {fs::path(output.folder) / name});
  for (const std::string& name : export_names()) {
    for (const fs::path folder : {output.export_to, output.export_adapter_to}) {
      if (!folder.empty()) refuse_if_used(output.trace, {folder / name});
    }
  }
  const File writable(output.trace, File::Mode::append);
  if (writable.size() > 0 && !File(output.trace, File::Mode::read).read_start(64).starts_with(trace_start))
    throw Error(output.trace, " is not an earlier trace, and would be overwritten. Name another file.");
}

}  // namespace

RunFolder::RunFolder(Group& group, const CommandLine& line, Settings& settings) : group_(group) {
  settings.output.folder = group.ask_leader([&] {
    on_behalf_of("--out", [&] { claim(line); });
    return path_.string();
  });
  path_ = settings.output.folder;
}

void RunFolder::claim(const CommandLine& line) {
  const Settings& settings = line.settings;
  created_ = settings.output.folder.empty() || !is_there(settings.output.folder);
  path_ = settings.output.folder.empty() ? create_fresh_folder() : fs::path(settings.output.folder);
  refuse_inside_checkpoint(path_);
  if (const fs::path run = path_ / ".."; is_same_place(checkpoints_of(run), path_) && !list_checkpoints(run).empty())
    throw Error(path_.string(), " holds a run's checkpoints. Name the run's own folder, ", fs::canonical(run).string(),
                ".");
  make_folder(path_);
  const bool was_used = is_there(path_ / lock_name);
  lock_.emplace(path_ / lock_name, File::Mode::append);
  if (!lock_->try_lock()) {
    std::string holder = File(lock_->path(), File::Mode::read).read_start(300);
    std::erase(holder, '\n');
    throw Error(path_.string(), " is in use by another train_gpt that is still running", holder.empty() ? "" : ", ",
                holder, ". Stop that one, or name another folder.");
  }
  fs::resize_file(lock_->path(), 0);
  lock_->write(cat("process ", getpid(), " on host ", host_name(), "\n"));
  if (!settings.resume && !list_checkpoints(path_).empty()) {
    throw Error(path_.string(),
                " already holds checkpoints. Add --resume to continue that run, or name another folder.");
  }
  if (settings.resume && was_used) refuse_forgotten_run(line);
}

// A job that was killed while it started up has left no word of what it was to train. The default model is no answer.
void RunFolder::refuse_forgotten_run(const CommandLine& line) const {
  if (is_there(path_ / run_record_name) || !list_checkpoints(path_).empty() || !logged_settings(path_).empty()) return;
  if (!lasting_arguments(line.arguments, line.settings).empty()) return;
  throw Error("the job that used ", path_.string(), " ended before its run began, so there is nothing to resume. Give ",
              "the run's whole command again.");
}

RunFolder::~RunFolder() {
  std::error_code ignored;
  if (!created_ || fs::exists(path_ / run_record_name, ignored)) return;
  fs::remove(path_ / lock_name, ignored);
  fs::remove(path_, ignored);  // Only if it is empty.
}

// This goes through the motions of a save. The leader makes a folder where the shards will go, every rank writes a
// small file into it, and the leader renames it. A folder of the same name on another host's own disk would pass any
// simpler test, and so would a mounted bucket. If a kill leaves it behind, it has a name that the next job clears away.
void RunFolder::rehearse_save() {
  bool had_checkpoints = true;
  const std::string probe = group_.ask_leader([&] {
    had_checkpoints = is_there(checkpoints_of(path_));
    remove_temporaries(path_);
    const fs::path path = checkpoints_of(path_) / cat("tmp_step_probe-", host_name(), "-", getpid());
    on_behalf_of("--out", [&] { make_folder(path); });
    return path.string();
  });
  const auto attempt = [&](const char* need, const std::function<void()>& work) {
    std::optional<Error> mine;
    try {
      work();
    } catch (const Error& error) {
      mine.emplace("host ", host_name(), ", --out ", path_.string(), ": ", error.what(), " Checkpoints need ", need,
                   ". Name another --out, or save nothing with --checkpoint-every 0.");
    }
    return group_.first_error(mine);
  };

  std::optional<Error> error = attempt("a folder that all ranks share and can write to", [&] {
    if (!is_there(probe)) throw Error("it is not the folder that rank 0 sees.");
    File file(fs::path(probe) / cat(group_.rank()), File::Mode::replace);
    file.write("a test");
    file.sync();
  });
  if (!error) {
    error = attempt("a file system that can rename a folder, which a mounted bucket may not", [&] {
      if (group_.is_leader()) rename_durably(probe, probe + "-renamed");
    });
  }
  if (group_.is_leader()) remove_temporaries(path_);
  std::error_code ignored;
  if (!had_checkpoints) fs::remove(checkpoints_of(path_), ignored);
  if (error) throw Error(*error);
}

void RunFolder::prepare(const Settings& settings, const Origin& origin, const Data& data) {
  const OutputConfig& output = settings.output;
  if (output.saves()) rehearse_save();
  group_.on_leader([&] {
    require_room_for_outputs(settings, origin, data);
    on_behalf_of("--out", [&] { refuse_if_input(path_ / "metrics.jsonl", origin, data); });
    if (!output.trace.empty()) {
      on_behalf_of("--trace", [&] {
        refuse_if_input(output.trace, origin, data);
        check_trace(output);
      });
    }
    for (const fs::path& folder : origin.damaged) set_aside(folder);

    RunRecord record = origin.record;
    record.holds_out = settings.holds_out;
    if (!origin.resumed || origin.branched) record.arguments = lasting_arguments(origin.arguments, settings);
    if (origin.branched) record.arguments["resume-from"] = fs::canonical(origin.checkpoint->folder);
    on_behalf_of("--out", [&] { write_run_record(path_, record); });
  });
}
