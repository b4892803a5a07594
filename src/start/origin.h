// Where the run's first state comes from: the seed, a Hugging Face folder, or a checkpoint.
#pragma once

#include "src/cli/command_line.h"
#include "src/start/run_record.h"
#include "src/store/checkpoint.h"

struct Origin {
  // Gives `settings` the model's sizes. For a resumed run it gives them all that the checkpoint saved.
  Origin(Group& world, const CommandLine& line, Settings& settings, Notices& notices);

  // Fills the engine's state. `threads` draw the random weights.
  void load(Fsdp& fsdp, int threads) const;
  i64 step() const { return resumed ? checkpoint->manifest.step : 0; }

  std::optional<Pretrained> pretrained;
  std::optional<Checkpoint> checkpoint;    // It gives the weights, or if the run is resumed the whole state.
  Settings saved;                          // The checkpoint's settings.
  bool has_weights = false;                // It is false for a new model, whose weights the seed draws.
  bool resumed = false, branched = false;  // A branch is resumed from another run's checkpoint.
  std::vector<fs::path> damaged;           // Checkpoints that are newer than the one resumed from, but not whole.
  Standing standing;                       // That of the first weights.
  RunRecord record;                        // The run's own, as its folder has it or is to have it.
  Arguments arguments;                     // As given, and without a checkpoint also as the run was first given them.

 private:
  void use(Group& world, Checkpoint found);
  void recall(Group& world, Settings& settings, Notices& notices);
  bool resume(Group& world, Settings& settings, Notices& notices);
  void open_model(Group& world, Settings& settings, Notices& notices);
};
