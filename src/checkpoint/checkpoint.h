// Sharded checkpoints. Each rank saves the slices that it owns, and loads whichever ranges it now needs from
// whichever files hold them. Nothing is gathered, and there is no conversion step.
//
// A folder gets the name step_N only when it is whole and on the disk. docs/checkpoints.md has the format.
#pragma once

#include "src/base/words.h"
#include "src/checkpoint/manifest.h"
#include "src/hf/tokenizer_files.h"

inline fs::path checkpoints_of(const fs::path& run) { return run / "checkpoints"; }
fs::path checkpoint_folder(const fs::path& run, i64 step);

// The steps that have a folder, newest first.
std::vector<i64> list_checkpoints(const fs::path& run);

// Renames a damaged checkpoint, so that it is neither trusted nor pruned.
void set_aside(const fs::path& folder);
void remove_checkpoint(const fs::path& folder);
// Removes what a job that was killed has left of a save or of a removal.
void remove_temporaries(const fs::path& run);

// A save has two parts, and save.h says who calls them when. Neither harms an earlier checkpoint if it throws.

// First each rank writes and syncs its shard, in a temporary folder.
using StateReader = std::function<std::vector<float>(State state, const Piece& piece)>;
ShardFile write_shard(const Layout& layout, int rank, const StateReader& read, const fs::path& run, i64 step);
// The manifest's list of files, from what each rank's `write_shard` returned.
std::vector<ShardFile> describe_shards(const Layout& layout, const std::vector<i64>& sizes,
                                       const std::vector<std::string>& checksums);
// Once all have done so, one rank adds the tokenizer's files and the manifest, and gives the folder its name.
void commit_checkpoint(Manifest manifest, const TokenizerFiles& tokenizer, const fs::path& run);

// The calls from here on are collective. All ranks get the same result, or throw the same error.

// Verifies every byte.
Checkpoint open_checkpoint(Group& group, const fs::path& folder);

// The run's newest whole checkpoint. There is none only if the run never completed one. Newer checkpoints that are
// not whole are added to `damaged`.
std::optional<Checkpoint> find_checkpoint(Group& group, const fs::path& run, std::vector<fs::path>& damaged,
                                          Messages& messages);
