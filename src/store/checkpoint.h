// Sharded checkpoints. Each rank saves the slices that it owns, and loads whichever ranges it now needs from
// whichever files hold them. Nothing is gathered, and there is no conversion step.
//
// A folder gets the name step_N only when it is whole and on the disk. docs/checkpoints.md has the format.
#pragma once

#include "src/state.h"
#include "src/store/manifest.h"

struct Checkpoint {
  fs::path folder;
  Manifest manifest;
};

inline fs::path checkpoints_of(const fs::path& run) { return run / "checkpoints"; }
fs::path checkpoint_folder(const fs::path& run, i64 step);

// The steps that have a folder, newest first.
std::vector<i64> list_checkpoints(const fs::path& run);

// Renames a damaged checkpoint, so that it is neither trusted nor pruned.
void set_aside(const fs::path& folder);

// The calls from here on are collective. All ranks get the same result, or throw the same error.

// Throws if the checkpoint could not be completed, which harms no earlier one.
void save_checkpoint(Trainer& trainer, i64 step, const std::string& data_fingerprint);

// Verifies every byte.
Checkpoint open_checkpoint(Group& group, const fs::path& folder);

struct Search {
  std::optional<Checkpoint> newest;  // None only if the run never completed one.
  std::vector<fs::path> damaged;     // Newer than that.
  std::vector<std::string> notices;
};
Search find_checkpoint(Group& group, const fs::path& run);

// Not collective. The source refers to the checkpoint.
Source checkpoint_source(const Checkpoint& checkpoint, State state);

constexpr std::pair<State, const char*> saved_states[] = {
    {State::master, ".master"}, {State::mean, ".mean"}, {State::variance, ".variance"}};
