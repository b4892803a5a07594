// A checkpoint's manifest.json: its step and settings, and which elements of which parameter each file holds.
// Ranges are of parameters, not of a rank's slices, so any number of ranks can read what any other wrote.
#pragma once

#include "src/base/json.h"
#include "src/config/status.h"
#include "src/data/mixture.h"
#include "src/fsdp/state.h"

// A checkpoint has the lowest version that can describe it, so that older releases refuse only what they would misread:
// 3 with a mixture of data, replicas or a base in 4 bits, 2 with LoRA, whose frozen base it lacks, and otherwise 1.
constexpr i64 checkpoint_format_version = 3;

struct ShardFile {
  std::string name;
  i64 bytes = 0;
  std::string checksum;
  std::map<std::string, Range> ranges;  // By parameter name.
};

// `main` hashes the start of each file, and `samples` hashes windows that are spread over a large corpus.
struct DataFingerprint {
  std::string main, samples;

  // Older checkpoints have no samples, and are compared without them.
  bool matches(const DataFingerprint& saved) const {
    return main == saved.main && (saved.samples.empty() || samples == saved.samples);
  }
};

// What a run remembers of its training losses, so that a resume judges them as the run would have. See divergence.h.
struct LossHistory {
  static constexpr double none = 1e300;  // JSON has no infinity.

  double average = none;                         // A moving average of the good steps' losses.
  double best = none;                            // The lowest that this average has been.
  i64 last_good_step = 0, good_step_before = 0;  // The last two whose loss was well under the threshold.
  i64 calm_from = 0;                             // The first step at which the run can count as stable again.
  i64 bad_steps = 0, skipped_steps = 0;          // How many of each there have been in a row, up to now.
  bool has_fallen = false;  // It was far worse than guessing, and has not been near its best since.
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LossHistory, average, best, last_good_step, good_step_before, calm_from, bad_steps,
                                   skipped_steps, has_fallen)

struct Validation {
  double loss;
  std::string scored_on;  // Stands for the data and its windows. Two losses can be compared only if this is equal.
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Validation, loss, scored_on)
using Validations = std::map<i64, Validation>;  // By step. A loss that was not finite is LossHistory::none.

struct Manifest {
  i64 step = 0;
  Json settings;  // What a resume restores. src/setup writes and reads it.
  DataFingerprint data;
  DataSources sources;  // If the data is a mixture. Their places are those after this step.
  std::vector<ShardFile> files;
  std::string computed_on;  // For whoever wants to reproduce the bits. It is only written.

  std::optional<Validation> validation;  // If this step was validated.

  // Older checkpoints lack these four.
  std::optional<Status> status;
  bool is_stable = false;  // The run showed no sign of trouble at this step.
  LossHistory losses;
  std::map<std::string, std::string> tokenizer_checksums;  // By the name of each file in tokenizer_folder().
};

std::string to_text(const Manifest& manifest);

// Throws unless the checksum matches and every field is sound.
Manifest parse_manifest(const fs::path& path, const std::string& text);

struct Checkpoint {
  fs::path folder;
  Manifest manifest;

  fs::path run_folder() const { return fs::weakly_canonical(fs::absolute(folder) / "../.."); }
  fs::path tokenizer_folder() const { return folder / "tokenizer"; }
  // Throws unless the files' ranges cover each of the layout's parameters exactly once.
  void require_cover(const Layout& layout) const;
  // Reads any piece from whichever files hold it.
  Source source(State state) const;
};

// In a shard, a parameter's name is followed by one of these.
constexpr std::pair<State, const char*> saved_states[] = {
    {State::master, ".master"}, {State::mean, ".mean"}, {State::variance, ".variance"}};
