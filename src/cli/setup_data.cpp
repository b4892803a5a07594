// Opens the data, and checks that it suits the model: bytes or BPE tokens, within the vocabulary, and enough of it.
#include "src/cli/setup.h"
#include "src/data/text.h"
#include "src/data/vocabulary.h"

namespace {

// Saved paths are absolute, so that a run can be resumed from any folder.
std::string anchored(const std::string& pattern) {
  if (pattern.empty() || fs::path(pattern).is_absolute()) return pattern;
  if (is_there(pattern)) return fs::canonical(fs::absolute(pattern).parent_path()) / fs::path(pattern).filename();
  std::string here;  // Goes in front of a glob, so it must not be one.
  for (const char c : fs::current_path().string())
    here += std::string_view("*?[\\").find(c) == std::string::npos ? cat(c) : cat('\\', c);
  return here + "/" + pattern;
}

}  // namespace

void Setup::open_data() {
  train_data = Corpus("--train-data", settings.train_data);
  if (!settings.val_data.empty()) {
    val_data = Corpus("--val-data", settings.val_data);
    if (val_data.is_text() != train_data.is_text() && !(settings.train_data.empty() && settings.steps == 0)) {
      throw Error("--val-data and --train-data must be of one kind, but ", val_data.name(), " is ",
                  val_data.is_text() ? "text" : "tokens", " and ", train_data.name(), " is not.");
    }
  } else if (train_data.is_text()) {
    val_data = train_data.split_off(train_data.size() / 10);
  }
  data_fingerprint = train_data.fingerprint();
  settings.train_data = anchored(settings.train_data);
  settings.val_data = anchored(settings.val_data);
}

// A model that has weights already knows what its tokens mean. A new one learns it from the data.
void Setup::settle_tokenizer() {
  const bool has_weights = pretrained_ || checkpoint_;
  const bool is_bpe = has_weights && settings.tokenizer != byte_tokenizer &&
                      (!settings.tokenizer.empty() || settings.shape.vocab >= 50257);
  const bool trains_nothing = settings.train_data.empty() && (settings.steps == 0 || settings.plan);
  const Corpus& data = trains_nothing && !settings.val_data.empty() ? val_data : train_data;

  if (is_bpe && data.is_text()) {
    if (!trains_nothing || !settings.val_data.empty()) {
      const bool built_in = settings.train_data.empty() && !trains_nothing;
      throw Error(settings.model, " reads BPE tokens, not the bytes of ", data.name(), ". ",
                  prepare_advice(built_in ? "YOUR_TEXT" : data.name()), ", and give those to --train-data.");
    }
    val_data = {};
  } else if (data.is_text()) {
    settings.tokenizer = byte_tokenizer;
  } else if (!holds_vocabulary(settings.tokenizer) || !fs::path(settings.tokenizer).is_absolute()) {
    const fs::path beside = fs::absolute(data.folder() / ".");
    if (holds_vocabulary(beside)) settings.tokenizer = fs::canonical(beside);
  }
  if (fs::path(settings.tokenizer).is_absolute() && !holds_vocabulary(settings.tokenizer)) {
    notices.push_back(cat("The tokenizer files are gone from ", settings.tokenizer,
                          ": samples will be numbers, and an export will have none."));
  }
}

void Setup::check_data(int ranks) {
  const i64 T = settings.seq_len, G = settings.micro_batches();
  if (settings.steps > 0) {
    if (train_data.size() <= T) {
      throw Error("--train-data ", train_data.name(), " has ", train_data.size(),
                  " tokens to train on, and one sequence takes --seq-len ", T,
                  " + 1. Use more data, or a shorter --seq-len.");
    }
    train_data.check(settings.shape.vocab);
    if (G % ranks != 0) {
      notices.push_back(cat("A step has ", G, " micro-batches, so ", ranks - G % ranks, " of ", ranks,
                            " ranks idle in its last round. --batch-tokens ",
                            round_up(G, ranks) * settings.micro_batch * T, " would fill them."));
    }
  }
  if (settings.val_every == 0 || val_data.name().empty()) return;
  val_batches = std::min(settings.val_batches, Loader(val_data, settings, false).windows() / settings.micro_batch);
  if (val_batches > 0) return val_data.check(settings.shape.vocab);
  notices.push_back(cat("There will be no validation: ", val_data.name(), " has ", val_data.size(),
                        " tokens, too short for one micro-batch of ", settings.micro_batch * T,
                        " + 1. Give more --val-data, or a smaller --micro-batch."));
}
