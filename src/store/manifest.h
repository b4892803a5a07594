// A checkpoint's manifest.json: its step and settings, and which elements of which parameter each file holds.
// Ranges are of parameters, not of a rank's slices, so any number of ranks can read what any other wrote.
#pragma once

#include "src/base/json.h"
#include "src/fsdp/state.h"
#include "src/store/standing.h"

// A LoRA run's checkpoints have version 2, since they lack the frozen base. All others have version 1.
constexpr i64 checkpoint_format_version = 2;

struct ShardFile {
  std::string name;
  i64 bytes = 0;
  std::string checksum;
  std::map<std::string, Range> ranges;  // By parameter name.
};

// Corpus has the meaning of each part.
struct DataFingerprint {
  std::string main, samples;

  // Older checkpoints have no samples, and are compared without them.
  bool matches(const DataFingerprint& saved) const {
    return main == saved.main && (saved.samples.empty() || samples == saved.samples);
  }
};

struct Manifest {
  i64 step = 0;
  Json settings;  // What a resume restores. The store only keeps it.
  DataFingerprint data;
  std::vector<ShardFile> files;
  std::string computed_on;  // For whoever wants to reproduce the bits. It is only written.

  // Older checkpoints lack these four.
  std::optional<Standing> standing;
  bool is_calm = false;  // The run showed no sign of trouble at this step.
  LossHistory losses;
  std::map<std::string, std::string> tokenizer_checksums;  // By the name of each file in tokenizer_folder().
};

std::string to_text(const Manifest& manifest);

// Throws unless the checksum matches and every field is sound.
Manifest parse_manifest(const fs::path& path, const std::string& text);

struct Checkpoint {
  fs::path folder;
  Manifest manifest;

  fs::path tokenizer_folder() const { return folder / "tokenizer"; }
  // Throws unless the files' ranges cover each of the layout's parameters exactly once.
  void require_cover(const Layout& layout) const;
  // Reads any piece from whichever files hold it. The source refers to this checkpoint.
  Source source(State state) const;
};

// In a shard, a parameter's name is followed by one of these.
constexpr std::pair<State, const char*> saved_states[] = {
    {State::master, ".master"}, {State::mean, ".mean"}, {State::variance, ".variance"}};
