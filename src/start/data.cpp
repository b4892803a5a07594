#include "src/start/data.h"

#include "src/data/text.h"
#include "src/train/plan.h"

// Saved paths are absolute, so that a run can be resumed from any folder.
static std::string anchored(const std::string& pattern) {
  if (pattern.empty() || fs::path(pattern).is_absolute()) return pattern;
  if (is_there(pattern)) return fs::canonical(fs::absolute(pattern).parent_path()) / fs::path(pattern).filename();
  std::string here;  // This goes in front of a glob, so it must not be one itself.
  for (const char c : fs::current_path().string()) here += std::strchr("*?[\\", c) ? cat('\\', c) : cat(c);
  return here + "/" + pattern;
}

// The tiny models take their vocabulary from the data. Token files that come without a tokenizer are taken to be
// GPT-2's or, if they are wide, Llama 3's.
static i64 vocab_of(const Corpus& data, const Settings& settings) {
  if (data.is_text()) return 256;
  if (const i64 known = Vocabulary(settings.tokenizer, largest_model.vocab).size(); known > 0) return known;
  return data.is_wide() ? 128256 : 50257;
}

Data::Data(Group& world, const Origin& origin, Settings& settings, Notices& notices) {
  world.agree([&] {
    is_open_ = open_for(origin, settings);
    if (origin.resumed && !settings.plan) check_change(origin, settings, notices);
    models_tokenizer_ = settings.tokenizer;
    if (is_open_) settle_tokenizer(origin, settings, notices);
    if (settings.model.vocab == unset) settings.model.vocab = vocab_of(train, settings);
    take_row_length(settings);
  });
}

void Data::check(Group& world, const Origin& origin, const Settings& settings, Notices& notices) {
  bool suits_model = true;
  world.agree([&] {
    if (is_new) refuse_records();
    check_borrowed_tokenizer(origin, settings);
    check_overlap(origin, settings, notices);
    if (is_open_) count_val_batches(settings, notices);
    vocabulary.emplace(settings.tokenizer, settings.model.vocab, settings.sampling.prompt);
    suits_model =
        check_tokenizers(models_tokenizer_.empty() ? settings.tokenizer : models_tokenizer_, origin, settings);
    if (is_open_) check_tokens(settings, world.size(), notices);
  });
  require_same_settings(
      world, settings,
      {{"the fingerprint of --train-data and --val-data", fingerprint.main + fingerprint.samples + val.fingerprint()}});
  world.on_leader([&] { read_tokenizer_files(origin, settings, suits_model); });
}

Loader Data::training_order(const Settings& settings) const {
  const DataConfig& config = settings.data;
  const bool in_order = config.no_shuffle || config.overfit;
  return {train, config, settings.model.vocab, in_order ? std::nullopt : std::optional(settings.seed),
          config.overfit ? 0 : settings.sequence_shift};
}

// A resume that has no step left to train, as one that is only to export, does without data that has gone or changed.
// This then returns false.
bool Data::open_for(const Origin& origin, Settings& settings) {
  const bool needs_data = !origin.resumed || settings.optimizer.steps < 0 || origin.step() < settings.last_step() ||
                          !is_same_data(anchored(settings.data.train), origin.saved.data.train);
  try {
    open(settings);
    is_new = !origin.resumed || !fingerprint.matches(origin.checkpoint->manifest.data);
  } catch (const Error&) {
    if (needs_data) throw;
  }
  if (needs_data || !is_new) return true;

  train = {};
  val = {};
  fingerprint = origin.checkpoint->manifest.data;
  is_new = false;
  settings.data.train = origin.saved.data.train;
  settings.data.val = origin.saved.data.val;
  return false;
}

void Data::open(Settings& settings) {
  DataConfig& config = settings.data;
  train = Corpus("--train-data", config.train);
  if (train.is_text() && settings.holds_out) val = train.split_off(train.size() / 10);
  if (!config.val.empty()) {
    val = Corpus("--val-data", config.val);
    if (val.is_text() != train.is_text() && !(config.train.empty() && settings.optimizer.steps == 0)) {
      throw Error("--val-data and --train-data must be of one kind, but ", val.name(), " is ",
                  val.is_text() ? "text" : "tokens", " and ", train.name(), " is not.");
    }
  }
  fingerprint = {train.fingerprint(), train.fingerprint_of_samples()};
  config.train = anchored(config.train);
  config.val = anchored(config.val);
}

// A model that has weights already knows what its tokens mean. A new one learns that from the data.
void Data::settle_tokenizer(const Origin& origin, Settings& settings, Notices& notices) {
  std::string& tokenizer = settings.tokenizer;
  // A model that came without tokenizer files still shows by its vocabulary that it has a tokenizer somewhere.
  const bool is_large = settings.model.vocab >= settings.model.facts().least_bpe_vocab;
  const bool trains_nothing = settings.data.train.empty() && (settings.optimizer.steps == 0 || settings.plan);
  const bool only_validates = trains_nothing && !settings.data.val.empty();
  // A checkpoint that does not say "bytes" was trained on token files, and the built-in text must not change that.
  const bool shows_tokens = !tokenizer.empty() || is_large || (origin.checkpoint && trains_nothing && !only_validates);
  const bool is_bpe = origin.has_weights && tokenizer != byte_tokenizer && shows_tokens;
  const Corpus& data = only_validates ? val : train;

  if (is_bpe && data.is_text()) {
    if (!trains_nothing || only_validates) {
      // Without --tokenizer, prepare.py uses GPT-2's.
      const std::string its =
          tokenizer.empty() && !settings.model.facts().has_usual_tokenizer ? "ITS_TOKENIZER" : tokenizer;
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
    settings.data.has_rows = true;
    if (corpus->is_packed()) settings.data.packed = true;
    if (T == unset) T = corpus->row_length();
    if (T == corpus->row_length()) continue;
    throw Error(corpus->name(), " has conversations in rows of ", corpus->row_length(), " tokens, but --seq-len is ", T,
                ". Use --seq-len ", corpus->row_length(), ", or run data/prepare.py again with --seq-len ", T, ".");
  }
  if (train.row_length() > 0) settings.chat_folder = fs::canonical(fs::absolute(train.folder() / "."));
}

void Data::count_val_batches(const Settings& settings, Notices& notices) {
  const DataConfig& config = settings.data;
  if (settings.output.val_every == 0) return;
  if (train.is_text() && config.val.empty() && !settings.holds_out)
    notices.push_back("There will be no validation: this run trains on all of its text. Give it --val-data.");
  if (val.name().empty()) return;
  // Held-out conversations may be few, so their last micro-batch need not be full.
  const i64 padding = val.row_length() > 0 ? config.micro_batch - 1 : 0;
  const i64 windows = Loader(val, config, settings.model.vocab).windows() + padding;
  val_batches = std::min(settings.output.val_batches, windows / config.micro_batch);
  if (val_batches > 0) return;
  notices.push_back(cat("There will be no validation: ", val.name(), " has ", val.size(),
                        " tokens, too short for one micro-batch of ", config.micro_batch_tokens(),
                        " + 1. Give more --val-data, or a smaller --micro-batch."));
}

void Data::check_tokens(const Settings& settings, int ranks, Notices& notices) const {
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
  if (val_batches > 0) val.check(vocab);
}

// Each file comes from the first of these that has it: the folder of the conversations, which says how the model is
// taught to chat and to stop; the checkpoint's copy, or else the adapter's folder and the model's; and the tokenizer's.
void Data::read_tokenizer_files(const Origin& origin, const Settings& settings, bool data_suits_model) {
  constexpr const char* chat_names[] = {"chat_template.jinja", "generation_config.json", "tokenizer_config.json",
                                        "special_tokens_map.json"};
  const bool has_copy = origin.checkpoint && origin.checkpoint->manifest.standing;
  const bool learns_new_chats = is_new && train.row_length() > 0 && settings.optimizer.steps > 0;
  if (data_suits_model && (learns_new_chats || !has_copy))
    add_missing(tokenizer_files, settings.chat_folder, chat_names);
  if (!has_copy) add_missing(tokenizer_files, settings.adapter, chat_names);
  // A template may also lie inside tokenizer_config.json. transformers would prefer a file from elsewhere to that.
  const bool template_is_inside = !tokenizer_files.contains(chat_names[0]) &&
                                  settings_in(tokenizer_files, "tokenizer_config.json").contains("chat_template");

  if (has_copy) {
    add_missing(tokenizer_files, fs::absolute(origin.checkpoint->tokenizer_folder()), tokenizer_file_names);
  } else {
    add_missing(tokenizer_files, settings.model_name, std::span(chat_names).first(2));
  }
  add_missing(tokenizer_files, settings.tokenizer, tokenizer_file_names);
  if (template_is_inside) tokenizer_files.erase(chat_names[0]);
}
