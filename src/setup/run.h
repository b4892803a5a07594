// The constant description of a run: its settings, what start-up found, its initial weights and its data.
// `resolve` makes it, and is the only place where a setting is decided.
#pragma once

#include "src/setup/data.h"
#include "src/train/placement.h"

struct Run : Description {
  Past past;
  Weights model;    // What --model names, or the checkpoint that is resumed.
  Weights initial;  // Those that are trained: the model's or, with LoRA, the adapters.
  Weights base;     // With LoRA, those that are frozen.
  Placement placement;

  Data data;
  std::optional<Mixture> mixture;        // If the training data is one.
  std::optional<Vocabulary> vocabulary;  // For samples.
  TokenizerFiles tokenizer_files;        // Only the leader has them.

  std::string scored_on;    // As in Validation.
  Validations validations;  // Those of the run's earlier jobs.

  Messages messages;

  // Which of the training data makes up each step.
  Loader training_order() const {
    const DataConfig& config = settings.data;
    const bool in_order = config.no_shuffle || config.overfit;
    Loader loader(data.train, config, settings.model.vocab, in_order ? std::nullopt : std::optional(settings.seed),
                  config.overfit ? 0 : found.sequence_shift);
    if (mixture) loader.mix(*mixture);
    return loader;
  }
  // The number of the first sequence that is read after this step. With --overfit, no step gets further in the data.
  i64 sequence_after(i64 step) const {
    const DataConfig& config = settings.data;
    return config.overfit ? 0 : step * (config.batch_tokens / config.seq_len) + found.sequence_shift;
  }

  // A run that scores only --watch-data has none.
  bool has_validation_loss() const {
    return std::ranges::any_of(data.val, [](const ScoredSet& set) { return set.batches > 0 && !set.is_watched(); });
  }

  // What is due after a step. The last step is always validated and sampled.
  bool validates_at(i64 step) const {
    return std::ranges::any_of(data.val, &ScoredSet::batches) &&
           (step == settings.optimizer.steps || step % settings.output.val_every == 0);
  }
  bool samples_at(i64 step) const {
    return settings.sampling.generate > 0 &&
           (step == settings.optimizer.steps || is_multiple(step, settings.sampling.every));
  }
  bool saves_at(i64 step) const {
    return std::ranges::any_of(settings.output.save_intervals(), [&](i64 every) { return is_multiple(step, every); });
  }

  // A job validates before its first step, unless that loss is logged already or the run branches from another.
  bool validates_first() const {
    return validates_at(past.step()) && !past.is_branch && !validations.contains(past.step());
  }
  bool makes_passes() const {
    return past.step() < settings.last_step() || validates_first() || (samples_at(past.step()) && !past.resumed);
  }

 private:
  static bool is_multiple(i64 step, i64 every) { return step > 0 && every > 0 && step % every == 0; }
};

// This is collective, and writes nothing. `out` is the run's folder.
Run resolve(Group& world, const CommandLine& line, const fs::path& out);

// Fills the engine's state. This is collective.
void load_weights(Fsdp& fsdp, const Run& run);
