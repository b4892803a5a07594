// Where the run's first state comes from: the seed, a Hugging Face folder, or a checkpoint.
#pragma once

#include "src/cli/command_line.h"
#include "src/start/run_record.h"
#include "src/store/checkpoint.h"
#include "src/store/peft.h"

// Opens a checkpoint, or a run's newest one. Returns nothing if the path is neither. It changes nothing there.
std::optional<Checkpoint> open_checkpoint_or_run(Group& world, const fs::path& path, Notices& notices);

struct Origin {
  // Gives `settings` the model's sizes. For a resumed run it gives them all that the checkpoint saved.
  Origin(Group& world, const CommandLine& line, Settings& settings, Notices& notices);

  // Fills the engine's state. `threads` draw the random weights.
  void load(Fsdp& fsdp, int threads) const;
  Source base_weights(int threads) const;  // With LoRA: those of the frozen model.
  i64 step() const { return resumed ? checkpoint->manifest.step : 0; }

  std::optional<Pretrained> pretrained;
  std::optional<PeftAdapter> adapter;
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
  void load_checkpoint(Fsdp& fsdp) const;

  // These are in origin_lora.cpp.
  void settle_lora(Group& world, Settings& settings, Notices& notices);
  void begin_with_base(Group& world, Settings& settings, Notices& notices);
  void reopen_base(Group& world, Settings& settings, Notices& notices);
  void load_with_lora(Fsdp& fsdp, int threads) const;
  std::optional<Checkpoint> base_checkpoint_;  // The frozen model is this, or `pretrained`, or drawn from the seed.
  i64 base_seed_ = 0;
};
