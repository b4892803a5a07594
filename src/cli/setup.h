// From the flags that were given to complete settings, on which all ranks agree. Whatever can be wrong with the
// model, the data or their combination is found here, before any memory is taken.
#pragma once

#include "src/cli/command_line.h"
#include "src/cli/run_record.h"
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
  Standing standing;                       // That of the first weights.
  RunRecord record;                        // The run's own, as its folder has it or is to have it.
  Arguments arguments;                     // As given, and without a checkpoint also as the run was first given them.

 private:
  void use(Group& world, Checkpoint found);
  void recall(Group& world, Settings& settings, Notices& notices);
  bool resume(Group& world, Settings& settings, Notices& notices);
  void open_model(Group& world, Settings& settings, Notices& notices);
};

// The run's tokens, and what they mean.
struct Data {
  // Opens the data, completes the settings, since several defaults depend on the data, and checks that it suits them.
  Data(Group& world, const Origin& origin, Settings& settings, Notices& notices);

  // Which of the training data makes up each step.
  Loader training_order(const Settings& settings) const;

  Corpus train, val;
  DataFingerprint fingerprint;           // Of the training data.
  bool is_new = true;                    // It is false if a resumed run has the training data that it had.
  i64 val_batches = 0;                   // As many as were asked for, if the data has that many.
  std::optional<Vocabulary> vocabulary;  // For samples.
  TokenizerFiles tokenizer_files;        // Only the leader has them.

 private:
  bool open_for(const Origin& origin, Settings& settings);
  void open(Settings& settings);
  void settle_tokenizer(const Origin& origin, Settings& settings, Notices& notices);
  void take_row_length(Settings& settings) const;
  void count_val_batches(const Settings& settings, Notices& notices);
  void check_tokens(const Settings& settings, int ranks, Notices& notices) const;
  void read_tokenizer_files(const Origin& origin, const Settings& settings, bool data_suits_model);

  // These are in data_checks.cpp.
  void check_change(const Origin& origin, const Settings& settings, Notices& notices) const;
  bool check_tokenizers(const std::string& tokenizer, const Origin& origin, const Settings& settings) const;
  void refuse_records() const;
  void check_overlap(const Origin& origin, const Settings& settings, Notices& notices);
};

// Do two names or globs stand for the same files?
bool is_same_data(const std::string& pattern, const std::string& other);
void check_borrowed_tokenizer(const Origin& origin, const Settings& settings);

// The defaults that depend on other settings. The model, the device and the tokenizer must be settled first.
void complete_batch(Settings& settings);
void complete_schedule(Settings& settings, i64 training_windows);

// Refuses or announces each setting of a resumed run that differs from its checkpoint's.
void compare_with_saved(Settings saved, Settings settings, i64 step, Notices& notices);
// With another batch size or length, a resumed run still goes on from where it was in the data.
void keep_place_in_data(const Settings& saved, Settings& settings, i64 step);
// What the watch for divergence starts with.
LossHistory first_loss_history(const Origin& origin, const Data& data, const Settings& settings);
