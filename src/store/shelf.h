// Which of a run's checkpoints stay:
//   - the newest --keep of them;
//   - every milestone, which is one whose step was ever a multiple of --keep-every;
//   - while the run is in trouble, the last one from before that, which is its refuge;
//   - any folder that is not a whole checkpoint, since somebody else may have put it there.
//
// Only the leader has a shelf. It reads the folder once and then remembers, so a save costs the same however many
// checkpoints there are.
#pragma once

#include "src/store/checkpoint.h"

class Shelf {
 public:
  explicit Shelf(OutputConfig output);

  // Takes note of a checkpoint that has just been saved, and removes those that are no longer needed.
  void add(const Manifest& saved);

  // The step to which a diverged run can go back, if any.
  std::optional<i64> refuge(const LossHistory& losses) const;
  // How many checkpoints will make way for new ones.
  i64 count_removable() const;

 private:
  struct Entry {
    bool is_milestone;
    std::optional<Health> health;  // Older checkpoints do not say.
    bool is_calm;
  };
  void note(const Manifest& manifest, bool is_milestone);

  OutputConfig output_;
  std::map<i64, Entry, std::greater<>> entries_;  // By step, newest first.
};

// Reads a checkpoint's manifest, and looks at the lengths of its shards. Returns nothing if it does not seem whole.
std::optional<Checkpoint> glance_at(const fs::path& folder);
std::optional<Checkpoint> glance_at(const fs::path& run, i64 step);
