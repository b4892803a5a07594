#include "src/store/shelf.h"

#include <fstream>

// A checkpoint's own settings say whether it was saved as a milestone. This file marks one that became one later.
constexpr const char* milestone_mark = "milestone";

std::optional<Checkpoint> glance_at(const fs::path& folder) {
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

std::optional<Checkpoint> glance_at(const fs::path& run, i64 step) {
  const std::optional<Checkpoint> found = glance_at(checkpoint_folder(run, step));
  return found && found->manifest.step == step ? found : std::nullopt;
}

Shelf::Shelf(OutputConfig output) : output_(std::move(output)) {
  for (const i64 step : list_checkpoints(output_.folder)) {
    const std::optional<Checkpoint> found = glance_at(output_.folder, step);
    if (!found) continue;
    const fs::path mark = found->folder / milestone_mark;
    const i64 every = found->manifest.settings.value("keep_every", i64{0});
    const bool was_milestone = (every > 0 && step % every == 0) || is_there(mark);
    if (!was_milestone && output_.is_milestone(step)) std::ofstream(mark) << "This checkpoint is never removed.\n";
    note(found->manifest, was_milestone || output_.is_milestone(step));
  }
}

void Shelf::note(const Manifest& manifest, bool is_milestone) {
  Entry entry{is_milestone, std::nullopt, manifest.is_calm};
  if (manifest.standing) entry.health = manifest.standing->health;
  entries_[manifest.step] = entry;
}

// A calm checkpoint is better than a later one that is merely sound.
std::optional<i64> Shelf::refuge(const LossHistory& losses) const {
  std::optional<i64> newest_sound, oldest_unknown;
  for (const auto& [step, entry] : entries_) {
    // Where a checkpoint does not say, a good step after it speaks for it.
    const bool is_calm = entry.health ? entry.is_calm : step < losses.last_good_step;
    if (is_calm && glance_at(output_.folder, step)) return step;
    if (!newest_sound && entry.health == Health::sound) newest_sound = step;
    if (!entry.health) oldest_unknown = step;
  }
  return newest_sound ? newest_sound : oldest_unknown;
}

i64 Shelf::count_removable() const {
  return std::ranges::count_if(entries_, [](const auto& entry) { return !entry.second.is_milestone; });
}

void Shelf::add(const Manifest& saved) {
  note(saved, output_.is_milestone(saved.step));
  if (output_.keep == 0 || std::ssize(entries_) <= output_.keep) return;

  const bool is_calm = saved.is_calm;
  const i64 spared = is_calm ? saved.step : refuge(saved.losses).value_or(saved.step);
  i64 kept = spared == saved.step ? 1 : 2;
  std::vector<i64> settled;
  for (const auto& [step, entry] : entries_) {
    if (step >= saved.step || step == spared || (!is_calm && !entry.health)) continue;
    const bool is_whole = glance_at(output_.folder, step).has_value();
    if (is_whole && kept < output_.keep) {
      ++kept;
      continue;
    }
    if (is_whole && !entry.is_milestone) remove_checkpoint(checkpoint_folder(output_.folder, step));
    settled.push_back(step);
  }
  for (const i64 step : settled) entries_.erase(step);
}
