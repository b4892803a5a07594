// Everything that is decided before training: from the command line, a checkpoint, the data and the machine
// to complete settings on which all ranks agree. Whatever can be wrong with them is found here.
#pragma once

#include "src/backend.h"
#include "src/cli/command_line.h"
#include "src/store/checkpoint.h"

class Setup {
 public:
  Setup(Group& group, const CommandLine& line);

  // Fills the trainer's state from the checkpoint, the pretrained model or the seed.
  void load_start(Trainer& trainer) const;
  i64 start_step() const { return resumed ? checkpoint_->manifest.step : 0; }

  Settings settings;
  Placement placement;
  Corpus train_data, val_data;
  std::string data_fingerprint;
  i64 val_batches = 0;  // As many as were asked for, if the data has them.
  bool resumed = false;
  std::vector<fs::path> damaged;  // Checkpoints that are newer than the one resumed from.
  std::vector<std::string> notices;

 private:
  void resume(Group& group, const CommandLine& line);
  void open_model(Group& group);
  void open_data();
  void settle_tokenizer();
  void check_data(int ranks);
  void compare_with_saved();

  std::optional<Checkpoint> checkpoint_;  // To resume from, or to take weights from.
  bool pretrained_ = false;               // From a Hugging Face folder.
  bool model_is_new_ = true;              // False if a resumed run keeps its saved --model.
};
