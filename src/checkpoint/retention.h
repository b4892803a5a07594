// Which of a run's checkpoints stay. These functions only decide, and inventory.h acts on the disk.
//
//   - the newest --keep of them;
//   - among those, while the run is not stable, the last good checkpoint, even if --keep is 1;
//   - besides those, the one with the lowest validation loss;
//   - every milestone, which is one whose step was ever a multiple of --keep-every.
#pragma once

#include <set>

#include "src/checkpoint/manifest.h"

struct CheckpointSummary {
  i64 step;
  bool is_milestone = false;
  std::optional<Health> health = Health::sound;  // Older checkpoints record none.
  bool is_stable = true;
  std::optional<Validation> validation = {};
};
using Summaries = std::vector<CheckpointSummary>;  // The newest comes first.

// Where a diverged run can go back to. A stable checkpoint is better than a later one that is merely sound.
inline std::optional<i64> last_good_checkpoint(const Summaries& all, const LossHistory& losses) {
  std::optional<i64> newest_sound, oldest_unknown;
  for (const CheckpointSummary& one : all) {
    // A checkpoint that records no health is trusted if a later step's loss was good.
    if (one.health ? one.is_stable : one.step < losses.last_good_step) return one.step;
    if (!newest_sound && one.health == Health::sound) newest_sound = one.step;
    if (!one.health) oldest_unknown = one.step;
  }
  return newest_sound ? newest_sound : oldest_unknown;
}

// The trained checkpoint with the lowest validation loss, for each kind of validation data. Of equals, the later wins.
inline std::map<std::string, CheckpointSummary> best_checkpoints(const Summaries& all) {
  std::map<std::string, CheckpointSummary> best;
  for (const CheckpointSummary& one : all) {
    if (one.step == 0 || !one.validation || one.health.value_or(Health::sound) != Health::sound) continue;
    CheckpointSummary& so_far = best.try_emplace(one.validation->scored_on, one).first->second;
    if (one.validation->loss < so_far.validation->loss) so_far = one;
  }
  return best;
}

// All that stay, apart from the milestones. The first of `all` has just been saved, and `keep` is at least 1.
inline std::set<i64> steps_to_keep(const Summaries& all, i64 keep, const LossHistory& losses) {
  const CheckpointSummary& newest = all.front();
  std::set<i64> kept{newest.step, last_good_checkpoint(all, losses).value_or(newest.step)};
  for (const CheckpointSummary& one : all) {
    const bool may_be_last_good = !newest.is_stable && !one.health;
    if (std::ssize(kept) < keep || may_be_last_good) kept.insert(one.step);
  }
  for (const auto& [scored_on, best] : best_checkpoints(all)) kept.insert(best.step);
  return kept;
}
