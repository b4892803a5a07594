#include "src/checkpoint/inventory.h"

#include <fstream>

// A checkpoint's own settings say whether it was saved as a milestone. This file marks one that became one later.
constexpr const char* milestone_mark = "milestone";

std::optional<Checkpoint> read_if_complete(const fs::path& folder) {
  try {
    const Manifest manifest = parse_manifest(folder, read_file(folder / "manifest.json", most_json_bytes));
    const auto has_its_length = [&](const ShardFile& file) {
      return File(folder / file.name, File::Mode::read).size() == file.bytes;
    };
    if (!std::ranges::all_of(manifest.files, has_its_length)) return {};
    return Checkpoint{folder, manifest};
  } catch (const Error&) {
    return {};
  }
}

std::optional<Checkpoint> read_if_complete(const fs::path& run, i64 step) {
  const std::optional<Checkpoint> found = read_if_complete(checkpoint_folder(run, step));
  return found && found->manifest.step == step ? found : std::nullopt;
}

static bool was_milestone(const Checkpoint& checkpoint) {
  const i64 every = checkpoint.manifest.settings.value("keep_every", i64{0});
  return (every > 0 && checkpoint.manifest.step % every == 0) || is_there(checkpoint.folder / milestone_mark);
}

static CheckpointSummary summary_of(const Manifest& manifest, bool is_milestone) {
  const std::optional<Health> health = manifest.status ? std::optional(manifest.status->health) : std::nullopt;
  return {manifest.step, is_milestone, health, manifest.is_stable, manifest.validation};
}

Summaries summarize_checkpoints(const OutputConfig& output, const Validations& logged) {
  Summaries all;
  for (const i64 step : list_checkpoints(output.folder)) {
    std::optional<Checkpoint> found = read_if_complete(output.folder, step);
    if (!found) continue;
    if (!found->manifest.validation && logged.contains(step)) found->manifest.validation = logged.at(step);
    all.push_back(summary_of(found->manifest, was_milestone(*found) || output.is_milestone(step)));
  }
  return all;
}

void mark_new_milestones(const OutputConfig& output) {
  for (const i64 step : list_checkpoints(output.folder)) {
    const std::optional<Checkpoint> found =
        output.is_milestone(step) ? read_if_complete(output.folder, step) : std::nullopt;
    if (found && !was_milestone(*found))
      std::ofstream(found->folder / milestone_mark) << "This checkpoint is never removed.\n";
  }
}

void add_and_prune(Summaries& all, const Manifest& saved, const OutputConfig& output) {
  all.insert(all.begin(), summary_of(saved, output.is_milestone(saved.step)));
  if (output.keep == 0) return;

  // A checkpoint that has been damaged since it was saved must not take a whole one's place.
  std::set<i64> kept;
  const auto is_kept_but_damaged = [&](const CheckpointSummary& one) {
    return one.step != saved.step && kept.contains(one.step) && !read_if_complete(output.folder, one.step);
  };
  do {
    kept = steps_to_keep(all, output.keep, saved.losses);
  } while (std::erase_if(all, is_kept_but_damaged) > 0);

  const auto is_pruned = [&](const CheckpointSummary& one) { return !one.is_milestone && !kept.contains(one.step); };
  for (const CheckpointSummary& one : all) {
    if (is_pruned(one) && read_if_complete(output.folder, one.step))
      remove_checkpoint(checkpoint_folder(output.folder, one.step));
  }
  std::erase_if(all, is_pruned);
}
