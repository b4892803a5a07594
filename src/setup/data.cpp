#include "src/setup/data.h"

#include "src/setup/mixture_file.h"
#include "src/setup/stored_paths.h"

static Data open_files(const Settings& settings, bool holds_out, const Past& past) {
  const DataConfig& config = settings.data;
  Data data;
  // A checkpoint holds its own mixture. The file is read only by a job whose flags name it.
  const bool is_restored = past.resumed && !past.asked.contains("train-data");
  data.sources = is_restored ? past.resumed->checkpoint->manifest.sources : read_mixture(config.train);
  data.train = data.sources.empty() ? Corpus("--train-data", config.train) : join_sources(config.train, data.sources);

  data.val = open_scored_sets(config, data.sources);
  for (const ScoredSet& set : data.val) {
    if (set.corpus.is_text() == data.train.is_text() || (config.train.empty() && settings.optimizer.steps == 0))
      continue;
    throw Error(set.flag(), " and --train-data must be of one kind, but ", set.corpus.name(), " is ",
                set.corpus.is_text() ? "text" : "tokens", " and ", data.train.name(), " is not.");
  }
  if (data.train.is_text() && holds_out) {
    Corpus last_tenth = data.train.split_off(data.train.size() / 10);
    if (config.val.empty()) data.val.insert(data.val.begin(), {std::move(last_tenth)});
  }

  data.fingerprint = data.sources.empty()
                         ? DataFingerprint{data.train.fingerprint(), data.train.fingerprint_of_samples()}
                         : DataFingerprint{fingerprint_of_mixture(data.sources), ""};
  return data;
}

// For other data under the name that the checkpoint has. That is most likely an accident, unless a branch names a
// mixture whose file has been edited for it.
static void refuse_changed_data(const Data& data, const Past& past) {
  const auto changed = [](const std::string& what) {
    return Error("the training data has changed since the checkpoint was saved: ", what,
                 ". Put the files back, or name their copy with --train-data. To go on with them as they are now, add ",
                 "--trust-data.");
  };
  if (data.sources.empty()) throw changed(data.train.name());
  for (const DataSource& saved : past.resumed->checkpoint->manifest.sources) {
    for (const DataSource& now : data.sources) {
      if (now.train == saved.train && now.fingerprint != saved.fingerprint)
        throw changed(cat("the source \"", now.name, "\" of ", data.train.name()));
    }
  }
  if (past.is_branch) return;
  throw Error(data.train.name(), " has been edited since the checkpoint was saved. To go on with the checkpoint's own ",
              "mixture, leave out --train-data. To go on with the new one, branch off with --resume-from, or add ",
              "--trust-data.");
}

Data open_data(const Settings& settings, bool holds_out, const Past& past, Messages& messages) {
  if (!past.resumed) return open_files(settings, holds_out, past);
  const DataFingerprint& saved = past.resumed->checkpoint->manifest.data;
  const bool names_same_files = is_same_data(absolute_pattern(settings.data.train), past.resumed->settings.data.train);
  const bool is_needed = settings.optimizer.steps < 0 || past.step() < settings.last_step() || !names_same_files;
  Data data;
  try {
    data = open_files(settings, holds_out, past);
    data.is_new = !data.fingerprint.matches(saved);
  } catch (const Error&) {
    if (is_needed) throw;
  }
  if (data.is_new && !is_needed) {
    const DataSources& sources = past.resumed->checkpoint->manifest.sources;
    return {.train = {}, .sources = sources, .val = {}, .fingerprint = saved, .is_new = false, .is_open = false};
  }
  if (!data.is_new || settings.plan) return data;

  if (names_same_files && !settings.trust_data) refuse_changed_data(data, past);
  messages.push_back(cat("The training data has changed since the checkpoint was saved: ", data.train.name(), "."));
  return data;
}

DataConfig data_config_for(const Data& data, DataConfig config) {
  config.train = absolute_pattern(config.train);
  config.val = absolute_pattern(config.val);
  config.watched = absolute_pattern(config.watched);
  std::vector<const Corpus*> corpora = {&data.train};
  for (const ScoredSet& set : data.val) {
    // Rows that are only watched are cut or padded to the run's length, so that they change nothing in its training.
    if (!set.is_watched()) corpora.push_back(&set.corpus);
    if (set.corpus.is_packed()) config.has_rows = config.packed = true;
  }
  for (const Corpus* corpus : corpora) {
    const i64 T = corpus->row_length();
    if (T == 0) continue;
    config.has_rows = true;
    if (corpus->is_packed()) config.packed = true;
    if (config.seq_len == unset) config.seq_len = T;
    // Shorter rows would change what a step trains on, but not a validation loss.
    if (config.seq_len == T || (corpus != &data.train && T < config.seq_len)) continue;
    throw Error(corpus->name(), " has conversations in rows of ", T, " tokens, but --seq-len is ", config.seq_len,
                ". Use --seq-len ", T, ", or run data/prepare.py again with --seq-len ", config.seq_len, ".");
  }
  return config;
}

std::optional<std::set<PassKind>> find_row_kinds(const Data& data, const Settings& settings) {
  if (!settings.device.is_gpu() || !settings.data.has_rows || !data.is_open) return {};
  std::vector<const Corpus*> corpora;
  if (settings.optimizer.steps > 0) corpora.push_back(&data.train);
  for (const ScoredSet& set : data.val) {
    if (settings.output.val_every > 0) corpora.push_back(&set.corpus);
  }

  // This many take about a second to read. A run on more is long enough to plan for every kind.
  constexpr i64 most_tokens = 1 << 26;
  i64 all_rows = 0;
  for (const Corpus* corpus : corpora) all_rows += corpus->rows();
  if (corpora.empty() || all_rows * settings.data.seq_len > most_tokens) return {};

  DataConfig one_row = settings.data;
  one_row.micro_batch = 1;
  std::set<PassKind> kinds;
  for (const Corpus* corpus : corpora) {
    if (corpus->row_length() == 0) kinds.insert({settings.longest_pass(), false});  // Running text fills every row.
    const Loader loader(*corpus, one_row, INT64_MAX);  // The tokens are checked later, with better messages.
    try {
      for (i64 row = 0; row < corpus->rows(); ++row) kinds.insert(gpu_pass_kind(loader.read(row), settings));
    } catch (const Error&) {
      return {};  // A damaged row is reported when it is needed, which it may never be.
    }
  }
  return kinds;
}

// Token files that come without a tokenizer are taken to be GPT-2's or, if they are wide, Llama 3's.
i64 vocab_of(const Corpus& data, const std::string& tokenizer) {
  if (data.is_text()) return 256;
  if (const i64 known = Vocabulary(tokenizer, largest_model.vocab).size(); known > 0) return known;
  return data.is_wide() ? 128256 : 50257;
}
