// The checkpoints in a run's folder: listing them, and removing those that retention.h does not keep. A folder that is
// not a whole checkpoint is neither counted nor removed, since somebody else may have put it there.
#pragma once

#include "src/checkpoint/checkpoint.h"
#include "src/checkpoint/retention.h"

// Reads a checkpoint's manifest, and looks at the lengths of its shards. Returns nothing if it does not seem whole.
std::optional<Checkpoint> read_if_complete(const fs::path& folder);
std::optional<Checkpoint> read_if_complete(const fs::path& run, i64 step);

// `logged` stands in for the validation losses that the manifests lack.
Summaries summarize_checkpoints(const OutputConfig& output, const Validations& logged);

// A resume with another --keep-every makes milestones of some existing checkpoints. This records that.
void mark_new_milestones(const OutputConfig& output);

// Adds a checkpoint that has just been saved to `all`, and prunes both that list and the folder. The list spares us
// from reading the folder again, so a save reads no more files for there being many checkpoints.
void add_and_prune(Summaries& all, const Manifest& saved, const OutputConfig& output);
