// A run's description as JSON, for its checkpoints and metrics, and the way back. The keys are the flags' names, with _
// for -. What older releases wrote is brought up to date in one place, `upgraded`.
#pragma once

#include "src/setup/flags.h"

// Where the frozen model of a LoRA run comes from: a folder, whose weights have a fingerprint, or else a seed.
struct BaseReference {
  std::string folder, fingerprint;
  i64 seed = 0;
};

// What start-up found out, as opposed to what flags say.
struct Findings {
  std::string tokenizer;    // "bytes", a folder that holds a vocabulary, or empty if none is known.
  std::string chat_folder;  // Where data/prepare.py left the conversations' template.
  bool holds_out = false;   // The last tenth of a text is kept from training. This is fixed when a run starts.
  i64 sequence_shift = 0;   // What the loader adds to the number of each sequence.
  i64 unused_warmup = 0;    // The warm-up that a constant schedule goes without. Another schedule would use it.
  bool began_in_older_release = false;  // One of the first three.
  BaseReference base;
};

struct Description {
  Settings settings;
  Findings found;
};

// With every flag, for metrics and plans.
Json to_json(const Description& run);
// Each flag's role, under the same keys.
Json roles_as_json();

// With the flags that a resume restores, for a checkpoint.
Json saved_settings(const Description& run);
// Every value passes the same checks as on the command line. One that is absent keeps its default, so that a later
// version can add flags. `file` is for messages.
Description restore_settings(const fs::path& file, const fs::path& run_folder, const Json& saved);

// Fills in the keys that older releases did not write.
Json upgraded(Json saved);
// The saved settings, as the values of flags.
Arguments arguments_in(const Json& saved);
