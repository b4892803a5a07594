#include "src/setup/data.h"

#include "src/setup/stored_paths.h"

static Data open_files(const Settings& settings, bool holds_out) {
  const DataConfig& config = settings.data;
  Data data;
  data.train = Corpus("--train-data", config.train);
  if (data.train.is_text() && holds_out) data.val = data.train.split_off(data.train.size() / 10);
  if (!config.val.empty()) {
    data.val = Corpus("--val-data", config.val);
    if (data.val.is_text() != data.train.is_text() && !(config.train.empty() && settings.optimizer.steps == 0)) {
      throw Error("--val-data and --train-data must be of one kind, but ", data.val.name(), " is ",
                  data.val.is_text() ? "text" : "tokens", " and ", data.train.name(), " is not.");
    }
  }
  data.fingerprint = {data.train.fingerprint(), data.train.fingerprint_of_samples()};
  return data;
}

Data open_data(const Settings& settings, bool holds_out, const Past& past, Messages& messages) {
  if (!past.resumed) return open_files(settings, holds_out);
  const DataFingerprint& saved = past.resumed->checkpoint->manifest.data;
  const bool names_same_files = is_same_data(absolute_pattern(settings.data.train), past.resumed->settings.data.train);
  const bool is_needed = settings.optimizer.steps < 0 || past.step() < settings.last_step() || !names_same_files;
  Data data;
  try {
    data = open_files(settings, holds_out);
    data.is_new = !data.fingerprint.matches(saved);
  } catch (const Error&) {
    if (is_needed) throw;
  }
  if (data.is_new && !is_needed)
    return {.train = {}, .val = {}, .fingerprint = saved, .is_new = false, .is_open = false};
  if (!data.is_new || settings.plan) return data;

  if (names_same_files && !settings.trust_data) {
    throw Error("the training data has changed since the checkpoint was saved: ", data.train.name(),
                ". Put the files back, or name their copy with --train-data. To go on with them as they are now, add ",
                "--trust-data.");
  }
  messages.push_back(cat("The training data has changed since the checkpoint was saved: ", data.train.name(), "."));
  return data;
}

DataConfig data_config_for(const Data& data, DataConfig config) {
  config.train = absolute_pattern(config.train);
  config.val = absolute_pattern(config.val);
  for (const Corpus* corpus : {&data.train, &data.val}) {
    const i64 T = corpus->row_length();
    if (T == 0) continue;
    config.has_rows = true;
    if (corpus->is_packed()) config.packed = true;
    if (config.seq_len == unset) config.seq_len = T;
    // Shorter rows would change what a step trains on, but not a validation loss.
    if (config.seq_len == T || (corpus == &data.val && T < config.seq_len)) continue;
    throw Error(corpus->name(), " has conversations in rows of ", T, " tokens, but --seq-len is ", config.seq_len,
                ". Use --seq-len ", T, ", or run data/prepare.py again with --seq-len ", config.seq_len, ".");
  }
  return config;
}

// Token files that come without a tokenizer are taken to be GPT-2's or, if they are wide, Llama 3's.
i64 vocab_of(const Corpus& data, const std::string& tokenizer) {
  if (data.is_text()) return 256;
  if (const i64 known = Vocabulary(tokenizer, largest_model.vocab).size(); known > 0) return known;
  return data.is_wide() ? 128256 : 50257;
}

i64 count_val_batches(const Data& data, const Description& run, Messages& messages) {
  const Settings& settings = run.settings;
  const DataConfig& config = settings.data;
  if (settings.output.val_every == 0 || !data.is_open) return 0;
  if (data.train.is_text() && config.val.empty() && !run.found.holds_out)
    messages.push_back("There will be no validation: this run trains on all of its text. Give it --val-data.");
  // A model that reads BPE tokens has no use for the built-in text.
  if (data.val.name().empty() || (data.val.is_text() && run.found.tokenizer != byte_tokenizer)) return 0;

  // Held-out conversations may be few, so their last micro-batch need not be full.
  const i64 padding = data.val.row_length() > 0 ? config.micro_batch - 1 : 0;
  const i64 available = (Loader(data.val, config, settings.model.vocab).windows() + padding) / config.micro_batch;
  if (available == 0) {
    messages.push_back(cat("There will be no validation: ", data.val.name(), " has ", data.val.size(),
                           " tokens, too short for one micro-batch of ", config.micro_batch_tokens(),
                           " + 1. Give more --val-data, or a smaller --micro-batch."));
  }
  return std::min(settings.output.val_batches, available);
}
