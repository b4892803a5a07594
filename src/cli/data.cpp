// Opens the data, and checks that it suits the model: bytes or BPE tokens, within the vocabulary, and enough of it.
#include <strings.h>

#include "src/cli/setup.h"
#include "src/data/text.h"

// Saved paths are absolute, so that a run can be resumed from any folder.
static std::string anchored(const std::string& pattern) {
  if (pattern.empty() || fs::path(pattern).is_absolute()) return pattern;
  if (is_there(pattern)) return fs::canonical(fs::absolute(pattern).parent_path()) / fs::path(pattern).filename();
  std::string here;  // This goes in front of a glob, so it must not be one itself.
  for (const char c : fs::current_path().string()) here += std::strchr("*?[\\", c) ? cat('\\', c) : cat(c);
  return here + "/" + pattern;
}

// The tiny models take their vocabulary from the data. Token files that come without a tokenizer are taken to be
// GPT-2's or, if they are wide, Llama 3's. GPT-2's tiny always takes 16-bit files to be GPT-2's.
static i64 vocab_of(const Corpus& data, const Settings& settings) {
  if (data.is_text()) return 256;
  const bool may_ask = data.is_wide() || settings.model.is_llama();
  const i64 known = may_ask ? Vocabulary(settings.tokenizer, largest_model.vocab).size() : 0;
  return known > 0 ? known : data.is_wide() ? 128256 : 50257;
}

Data::Data(Group& world, const Origin& origin, Settings& settings, Notices& notices) {
  world.agree([&] {
    open(settings);
    const std::string own_tokenizer = settings.tokenizer;  // A model with weights may have brought one.
    settle_tokenizer(origin, settings, notices);
    if (settings.model.vocab == unset) settings.model.vocab = vocab_of(train, settings);
    check_model(settings.model, "");
    take_row_length(settings);
    complete_batch(settings);
    complete_schedule(settings, Loader(train, settings.data, settings.model.vocab).windows());
    if (origin.resumed) compare_with_saved(origin.saved, settings, origin.step(), notices);
    if (origin.resumed && fingerprint != origin.checkpoint->manifest.data_fingerprint)
      notices.push_back(cat("The training data has changed since the checkpoint was saved: ", train.name(), "."));
    if (settings.plan) return;
    check(settings, world.size(), notices);
    vocabulary.emplace(settings.tokenizer, settings.model.vocab, settings.sampling.prompt);
    warn_of_other_tokenizers(own_tokenizer.empty() ? settings.tokenizer : own_tokenizer, settings, notices);
  });
  require_same_settings(world, settings,
                        {{"the fingerprint of --train-data and --val-data", fingerprint + val.fingerprint()}});
}

void Data::open(Settings& settings) {
  DataConfig& config = settings.data;
  train = Corpus("--train-data", config.train);
  if (!config.val.empty()) {
    val = Corpus("--val-data", config.val);
    if (val.is_text() != train.is_text() && !(config.train.empty() && settings.optimizer.steps == 0)) {
      throw Error("--val-data and --train-data must be of one kind, but ", val.name(), " is ",
                  val.is_text() ? "text" : "tokens", " and ", train.name(), " is not.");
    }
  } else if (train.is_text()) {
    val = train.split_off(train.size() / 10);
  }
  fingerprint = train.fingerprint();
  config.train = anchored(config.train);
  config.val = anchored(config.val);
}

// A model that has weights already knows what its tokens mean. A new one learns that from the data.
void Data::settle_tokenizer(const Origin& origin, Settings& settings, Notices& notices) {
  std::string& tokenizer = settings.tokenizer;
  // A model that came without tokenizer files still shows by its vocabulary that it has a tokenizer somewhere.
  const bool is_large = settings.model.vocab >= (settings.model.is_llama() ? 257 : 50257);
  const bool is_bpe = origin.has_weights && tokenizer != byte_tokenizer && (!tokenizer.empty() || is_large);
  const bool trains_nothing = settings.data.train.empty() && (settings.optimizer.steps == 0 || settings.plan);
  const bool only_validates = trains_nothing && !settings.data.val.empty();
  const Corpus& data = only_validates ? val : train;

  if (is_bpe && data.is_text()) {
    if (!trains_nothing || only_validates) {
      // Without --tokenizer, prepare.py uses GPT-2's.
      const std::string its = tokenizer.empty() && settings.model.is_llama() ? "ITS_TOKENIZER" : tokenizer;
      throw Error(settings.model_name, " reads BPE tokens, not the bytes of ", data.name(),
                  ", so --train-data must be token files. ",
                  prepare_advice(settings.data.train.empty() && !only_validates ? "YOUR_TEXT" : data.name()),
                  its.empty() ? "" : " --tokenizer " + shell_word(its));
    }
    val = {};
  } else if (data.is_text()) {
    tokenizer = byte_tokenizer;
  } else if (tokenizer == byte_tokenizer && data.tokenizers().contains(Vocabulary(tokenizer, 256).fingerprint())) {
    return;  // The files hold bytes too.
  } else if (!holds_vocabulary(tokenizer) || !fs::path(tokenizer).is_absolute()) {
    const fs::path beside = fs::absolute(data.folder() / ".");
    if (holds_vocabulary(beside)) tokenizer = fs::canonical(beside);
  }
  if (fs::path(tokenizer).is_absolute() && !holds_vocabulary(tokenizer)) {
    notices.push_back(cat("The tokenizer files are gone from ", tokenizer,
                          ": samples will be numbers, and an export will have none."));
  }
}

void Data::take_row_length(Settings& settings) const {
  i64& T = settings.data.seq_len;
  for (const Corpus* corpus : {&train, &val}) {
    if (corpus->row_length() == 0) continue;
    if (T == unset) T = corpus->row_length();
    if (T == corpus->row_length()) continue;
    throw Error(corpus->name(), " has conversations in rows of ", corpus->row_length(), " tokens, but --seq-len is ", T,
                ". Use --seq-len ", corpus->row_length(), ", or run data/prepare.py again with --seq-len ", T, ".");
  }
  if (train.row_length() > 0) settings.chat_folder = fs::canonical(fs::absolute(train.folder() / "."));
}

void Data::warn_of_other_tokenizers(const std::string& tokenizer, const Settings& settings, Notices& notices) const {
  const u64 own = (tokenizer == settings.tokenizer ? *vocabulary : Vocabulary(tokenizer, 1)).fingerprint();
  for (const Corpus* corpus : {&train, &val}) {
    for (const auto& [recorded, path] : corpus->tokenizers()) {
      if (own == 0 || recorded == own) continue;
      notices.push_back(cat("WARNING: ", path, " was made with another tokenizer than the model's, so its tokens mean ",
                            "other things to the model. ",
                            tokenizer == byte_tokenizer
                                ? "This model reads bytes: give it the text itself."
                                : cat(prepare_advice("YOUR_TEXT"), " --tokenizer ", shell_word(tokenizer))));
    }
    // Such a file can be trained on, but whoever gives it most likely means the texts inside.
    const auto records = std::ranges::find_if(corpus->paths(), [](const fs::path& path) {
      const auto is = [&](const char* extension) { return strcasecmp(path.extension().c_str(), extension) == 0; };
      return is(".jsonl") || is(".ndjson") || is(".json") || is(".csv") || is(".tsv");
    });
    if (!corpus->is_text() || records == corpus->paths().end()) continue;
    notices.push_back(cat("WARNING: ", *records, " is read as plain text, with its field names and punctuation. ",
                          "To train on the texts in its records, run: data/prepare.py ", shell_word(*records),
                          " --out FOLDER"));
  }
}

void Data::check(const Settings& settings, int ranks, Notices& notices) {
  const DataConfig& config = settings.data;
  const i64 vocab = settings.model.vocab;
  if (settings.optimizer.steps > 0) {
    if (Loader(train, config, vocab).windows() == 0) {
      throw Error("--train-data ", train.name(), " has ", train.size(), " tokens to train on, and one sequence takes ",
                  "--seq-len ", config.seq_len, " + 1. Use more data, or a shorter --seq-len.");
    }
    train.check(vocab);
    if (const std::string idle = idle_ranks(config, ranks); !idle.empty()) notices.push_back(idle);
  }
  if (settings.output.val_every == 0 || val.name().empty()) return;
  // Held-out conversations may be few, so their last micro-batch need not be full.
  const i64 windows = Loader(val, config, vocab).windows() + (val.row_length() > 0 ? config.micro_batch - 1 : 0);
  val_batches = std::min(settings.output.val_batches, windows / config.micro_batch);
  if (val_batches > 0) return val.check(vocab);
  notices.push_back(cat("There will be no validation: ", val.name(), " has ", val.size(),
                        " tokens, too short for one micro-batch of ", config.micro_batch_tokens(),
                        " + 1. Give more --val-data, or a smaller --micro-batch."));
}
