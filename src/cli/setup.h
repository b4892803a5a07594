// From the flags that were given to complete settings, on which all ranks agree. Whatever can be wrong with the
// model, the data or their combination is found here, before any memory is taken.
#pragma once

#include "src/cli/command_line.h"
#include "src/data/loader.h"
#include "src/data/vocabulary.h"
#include "src/store/checkpoint.h"
#include "src/train/backend.h"

// Where the run's first state comes from: the seed, a Hugging Face folder, or a checkpoint.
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

 private:
  void use(Group& world, Checkpoint found);
  bool resume(Group& world, const CommandLine& line, Settings& settings, Notices& notices);
  void open_model(Group& world, Settings& settings, Notices& notices);
};

// The run's tokens.
struct Data {
  // Opens the data, completes the settings, since several defaults depend on the data, and checks that it suits them.
  Data(Group& world, const Origin& origin, Settings& settings, Notices& notices);

  Corpus train, val;
  std::string fingerprint;               // Of the training data.
  i64 val_batches = 0;                   // As many as were asked for, if the data has that many.
  std::optional<Vocabulary> vocabulary;  // For samples.

 private:
  void open(Settings& settings);
  void settle_tokenizer(const Origin& origin, Settings& settings, Notices& notices);
  void take_row_length(Settings& settings) const;
  void warn_of_other_tokenizers(const std::string& tokenizer, const Settings& settings, Notices& notices) const;
  void check(const Settings& settings, int ranks, Notices& notices);
};

// The defaults that depend on other settings. The model, the device and the tokenizer must be settled first.
void complete_batch(Settings& settings);
void complete_schedule(Settings& settings, i64 training_windows);

// Refuses or announces each setting of a resumed run that differs from its checkpoint's.
void compare_with_saved(Settings saved, Settings settings, i64 step, Notices& notices);
