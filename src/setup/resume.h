// Whether a job goes on from a checkpoint, and what it may then change.
#pragma once

#include "src/setup/command_line.h"
#include "src/setup/run_record.h"
#include "src/setup/weights.h"

// What the run has done before this job.
struct Past {
  RunRecord record;
  Arguments asked;                 // The command line and, if the run has no checkpoint yet, its earlier flags.
  std::optional<Weights> resumed;  // The checkpoint whose whole state the job takes over.
  bool is_branch = false;          // That checkpoint is another run's.
  std::vector<fs::path> damaged;   // The run's checkpoints that are newer than that one, but not whole.

  i64 step() const { return resumed ? resumed->checkpoint->manifest.step : 0; }
  bool continues() const { return resumed && !is_branch; }
};

// With --resume the checkpoint is the run's own newest, and with --resume-from another run's. This is collective.
Past find_past(Group& world, const CommandLine& line, const fs::path& out, Messages& messages);

// A resume never reads --model. This refuses one that names another size.
void check_model_flag_on_resume(const Weights& resumed, const Arguments& asked, Messages& messages);
// Weights fix the flags of Role::shape. `fixed` has their values, and `folder` is for the message.
void require_same_shape(const Settings& fixed, const Settings& wanted, const std::string& folder);
// The other changes are allowed.
void announce_changes(const Settings& saved, const Settings& settings, i64 step, Messages& messages);

// With another batch size or length, a resumed run still goes on from where it was in the data.
i64 sequence_shift(const Description& saved, const DataConfig& now, i64 step);
// So does each of a mixture's sources, which is known by its name. One that is new begins at its start.
DataSources with_saved_places(DataSources sources, const Weights& resumed, const DataConfig& now, Messages& messages);
