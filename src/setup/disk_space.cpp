#include "src/setup/disk_space.h"

#include <sys/stat.h>

#include "src/checkpoint/inventory.h"
#include "src/model/lora.h"

namespace {

void require_free(const fs::path& folder, double needed, const std::string& what, const char* remedy) {
  std::error_code unknown;
  const fs::space_info space = fs::space(folder, unknown);
  if (unknown || space.capacity == 0 || needed <= static_cast<double>(space.available)) return;
  throw Error("the disk of ", folder.string(), " has ", in_bytes(space.available), " free, too little for ", what, " (",
              in_bytes(needed), "). ", remedy);
}

bool share_a_disk(const fs::path& one, const fs::path& other) {
  struct stat first {};
  struct stat second {};
  return stat(one.c_str(), &first) == 0 && stat(other.c_str(), &second) == 0 && first.st_dev == second.st_dev;
}

// How many checkpoints this job adds to those that are on the disk already.
struct Growth {
  i64 at_most = 0, at_the_end = 0;
};

Growth checkpoints_to_fit(const Run& run) {
  const OutputConfig& output = run.settings.output;
  const i64 start = run.past.step(), last = run.settings.last_step();
  if (run.past.continues() && start >= last) return {};
  const auto times_due = [&](i64 every) { return every > 0 ? last / every - start / every : 0; };
  const i64 every = output.checkpoint_every, milestones = times_due(output.keep_every);
  if (every == 0) return {milestones, milestones};

  i64 saves = std::max<i64>(1, ceil_div(last, every) - start / every);
  for (const i64 other : output.save_intervals()) saves += other % every != 0 ? times_due(other) : 0;
  if (output.keep == 0) return {saves, saves};
  // A save needs space for one checkpoint beyond those that are kept. The ones already on disk have theirs.
  // Older releases kept no best one, and a run that fitted then must still resume.
  const Summaries all = summarize_checkpoints(output, run.validations);
  std::map<std::string, CheckpointSummary> best = best_checkpoints(all);
  if (run.has_validation_loss()) best.try_emplace(run.scored_on);
  if (run.found.began_in_older_release && run.past.continues()) best.clear();
  const i64 present = std::ranges::count(all, false, &CheckpointSummary::is_milestone);
  const i64 kept = milestones + std::max<i64>(0, output.keep + std::ssize(best) - present);
  return {std::min(saves, kept + 1), std::min(saves, kept)};
}

}  // namespace

void require_disk_space(const Run& run) {
  const Settings& settings = run.settings;
  const OutputConfig& output = settings.output;
  const auto trained = static_cast<double>(make_layout(settings, 1).trained_count);
  const auto parameters = static_cast<double>(make_layout(settings.model, 1).parameter_count);
  double tokenizer_bytes = 0;
  for (const auto& [name, contents] : run.tokenizer_files) tokenizer_bytes += static_cast<double>(contents.size());
  const double checkpoint_bytes = 12 * trained + tokenizer_bytes;

  const Growth growth = checkpoints_to_fit(run);
  require_free(output.folder, checkpoint_bytes * growth.at_most, counted(growth.at_most, "checkpoint"),
               "Free some space, lower --keep, or name another --out.");

  const std::pair<std::string, double> exports[] = {
      {output.export_to, parameters * size_of(settings.export_type()) + tokenizer_bytes},
      {output.export_adapter_to, trained * size_of(Type::f32) + tokenizer_bytes}};
  for (const auto& [folder, its_bytes] : exports) {
    if (folder.empty()) continue;
    const i64 beside = share_a_disk(output.folder, folder) ? growth.at_the_end : 0;
    double needed = checkpoint_bytes * beside;
    for (const auto& [other, bytes] : exports) needed += share_a_disk(folder, other) ? bytes : 0;
    require_free(folder, needed, beside > 0 ? cat("the export and ", counted(beside, "checkpoint")) : "the export",
                 "Free some space, or name a folder on another disk for the export.");
  }
}
