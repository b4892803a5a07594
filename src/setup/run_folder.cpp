#include "src/setup/run_folder.h"

#include <unistd.h>

#include <ctime>

#include "src/base/host.h"
#include "src/checkpoint/inventory.h"
#include "src/setup/disk_space.h"
#include "src/setup/lora_base.h"
#include "src/setup/path_checks.h"
#include "src/train/timeline.h"

static fs::path create_fresh_folder() {
  const std::time_t now = std::time(nullptr);
  const std::string stamp = cat(std::put_time(std::localtime(&now), "%Y%m%d-%H%M%S"));
  make_folder("runs");
  fs::path path = fs::path("runs") / stamp;
  for (int n = 2; !fs::create_directory(path); ++n) path.replace_filename(cat(stamp, "-", n));
  return path;
}

static void require_earlier_trace(const std::string& path) {
  const File writable(path, File::Mode::append);
  if (writable.size() > 0 && !File(path, File::Mode::read).read_start(64).starts_with(trace_start))
    throw Error(path, " is not an earlier trace, and would be overwritten. Name another file.");
}

RunFolder::RunFolder(Group& group, const CommandLine& line) : group_(group) {
  path_ = group.ask_leader([&] {
    prefix_errors("--out", [&] { claim(line); });
    return path_.string();
  });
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

// A job that was killed while it started up has not recorded its flags. Training the default model would be wrong.
void RunFolder::refuse_forgotten_run(const CommandLine& line) const {
  if (is_there(path_ / run_record_name) || !list_checkpoints(path_).empty() || !logged_events(path_, {"start"}).empty())
    return;
  if (!flags_to_record(line.arguments, line.settings).empty()) return;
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
    prefix_errors("--out", [&] { make_folder(path); });
    return path.string();
  });
  const char* need = "a folder that all ranks share and can write to";
  const std::optional<Error> error = agreed_error_of([&] {
    group_.agree([&] {
      prefix_errors(cat("host ", host_name(), ", --out ", path_.string()), [&] {
        if (!is_there(probe)) throw Error("it is not the folder that rank 0 sees.");
        write_file(fs::path(probe) / cat(group_.rank()), "a test");
      });
    });
    need = "a file system that can rename a folder, which a mounted bucket may not";
    group_.on_leader([&] { rename_durably(probe, probe + "-renamed"); });
  });
  if (group_.is_leader()) remove_temporaries(path_);
  std::error_code ignored;
  if (!had_checkpoints) fs::remove(checkpoints_of(path_), ignored);
  if (!error) return;
  throw agreed(Error(error->what(), " Checkpoints need ", need,
                     ". Name another --out, or save nothing with --checkpoint-every 0."));
}

void RunFolder::check(const Run& run) {
  if (run.settings.output.saves()) rehearse_save();
  group_.on_leader([&] {
    require_disk_space(run);
    if (!run.settings.output.trace.empty())
      prefix_errors("--trace", [&] { require_earlier_trace(run.settings.output.trace); });
  });
}

Weights RunFolder::begin(const Run& run, Messages& messages) {
  const Past& past = run.past;
  RunRecord record = past.record;
  record.holds_out = run.found.holds_out;
  if (!past.continues()) record.arguments = flags_to_record(past.asked, run.settings);
  if (past.is_branch) record.arguments["resume-from"] = past.resumed->name;

  Weights base = run.base;
  group_.on_leader([&] {
    prefix_errors("--out", [&] {
      base = hold_base(run, messages);
      // If the run has to start again before its first save, the original may be gone.
      if (base.name != run.base.name && run.base.name == run.model.name) record.arguments["model"] = base.name;
      write_run_record(path_, record);
      for (const fs::path& folder : past.damaged) set_aside(folder);
      mark_new_milestones(run.settings.output);
    });
  });
  return base;
}
