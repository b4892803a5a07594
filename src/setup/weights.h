// The one way to open weights, whether they are a size, a config, a Hugging Face folder, a PEFT adapter or a
// checkpoint.
#pragma once

#include "src/checkpoint/checkpoint.h"
#include "src/setup/saved_settings.h"

// The description is what the weights say about themselves. A checkpoint has all of its run's. A folder has the model
// and the tokenizer, an adapter has LoRA's settings, and a size has only the model.
struct Weights : Description {
  std::string name;  // The size, the config's file name, or the folder as an absolute path.
  Status status;
  Source read;                  // It is empty for a size or a config, whose values the seed draws, and in a plan.
  std::vector<fs::path> files;  // Those that are read. The last is the config or the manifest.
  bool is_ours = false;         // A run of train_gpt wrote them here, and may replace or remove them.
  std::shared_ptr<const Checkpoint> checkpoint;

  bool is_folder() const { return fs::path(name).is_absolute(); }
  bool is_size() const { return !is_folder() && files.empty(); }
};

// All of these are collective, and change nothing on the disk.

struct OpenOptions {
  std::string flag = "--model";          // Only this one may name a size.
  const ModelConfig* adapted = nullptr;  // If this is set, the name must be that of an adapter for this model.
  bool only_checkpoints = false;         // A run's folder may hold an export too.
  bool config_is_enough = false;         // A plan can be made before the weights are fetched.
};
// Of a run's folder, this opens the newest whole checkpoint.
Weights open_weights(Group& world, const std::string& name, const OpenOptions& how, Messages& messages);

// For a checkpoint that has been verified.
Weights weights_of(Group& world, const Checkpoint& checkpoint);

// It is of the values, so it does not depend on how they are stored, nor on the number of ranks that share the reading.
std::string fingerprint_of(Group& world, const Weights& weights);
