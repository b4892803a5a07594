#include "src/setup/tokenizer.h"

#include "src/data/text.h"

std::string choose_tokenizer(const Weights& model, const Data& data, const Settings& settings, Messages& messages) {
  const std::string& own = model.found.tokenizer;
  const bool trains_nothing = settings.data.train.empty() && (settings.optimizer.steps == 0 || settings.plan);
  const bool only_validates = trains_nothing && !settings.data.val.empty();
  const bool reads_nothing = trains_nothing && !only_validates;
  const Corpus& corpus = only_validates ? data.val.front().corpus : data.train;
  // A model without tokenizer files still shows by its vocabulary that it has a tokenizer somewhere. A checkpoint that
  // does not say "bytes" was trained on token files, and the built-in text must not change that.
  const bool is_large = settings.model.vocab >= settings.model.facts().least_bpe_vocab;
  const bool shows_tokens = !own.empty() || is_large || (model.checkpoint && reads_nothing);
  const bool is_bpe = model.is_folder() && own != byte_tokenizer && shows_tokens;

  if (corpus.is_text() && !is_bpe) return byte_tokenizer;
  if (corpus.is_text() && !reads_nothing) {
    // Without --tokenizer, prepare.py uses GPT-2's.
    const std::string its = own.empty() && !settings.model.facts().has_usual_tokenizer ? "ITS_TOKENIZER" : own;
    throw Error(settings.model_name, " reads BPE tokens, not the bytes of ", corpus.name(),
                ", so --train-data must be token files. ",
                prepare_advice(settings.data.train.empty() && !only_validates ? "YOUR_TEXT" : corpus.name()),
                its.empty() ? "" : " --tokenizer " + shell_word(its));
  }
  if (own == byte_tokenizer && corpus.tokenizers().contains(Vocabulary(own, 256).fingerprint())) return own;
  if (fs::path(own).is_absolute() && holds_vocabulary(own)) return own;
  if (const fs::path beside = fs::absolute(corpus.folder() / "."); !corpus.is_text() && holds_vocabulary(beside))
    return fs::canonical(beside);
  if (fs::path(own).is_absolute())
    messages.push_back(
        cat("The tokenizer files are gone from ", own, ": samples will be numbers, and an export will have none."));
  return own;
}

// Older releases kept no copy of the tokenizer. If that lay beside data which has since been prepared anew, what lies
// there now may be another.
static void check_borrowed_tokenizer(const Weights& model) {
  const std::string& pattern = model.settings.data.train;
  if (!model.checkpoint || model.checkpoint->manifest.status || files_matching(pattern).empty()) return;
  const fs::path folder = fs::path(files_matching(pattern)[0]).parent_path();
  const Findings& found = model.found;
  const bool lends = !found.chat_folder.empty() || (!found.tokenizer.empty() && is_same_place(found.tokenizer, folder));
  if (!lends || Corpus("--train-data", pattern).fingerprint() == model.checkpoint->manifest.data.main) return;
  throw Error("the checkpoint has no copy of its tokenizer, and the data in ", folder.string(),
              " has changed since it was saved, so the tokenizer or the template there may be another. ",
              "Prepare the run's data there again. If they are the same, add --trust-data.");
}

bool check_tokenizers(const Run& run) {
  const Settings& settings = run.settings;
  const Corpus& train = run.data.train;
  if (settings.output.exports() && !settings.trust_data) check_borrowed_tokenizer(run.model);
  std::map<u64, std::string> recorded;
  if (settings.optimizer.steps > 0) recorded = train.tokenizers();
  for (const ScoredSet& set : run.data.val) {
    if (set.batches > 0) recorded.insert(set.corpus.tokenizers().begin(), set.corpus.tokenizers().end());
  }
  if (recorded.empty()) return true;

  // If the model's tokenizer is not known, the files must at least agree with each other.
  const std::string& tokenizer = run.model.found.tokenizer.empty() ? run.found.tokenizer : run.model.found.tokenizer;
  const u64 known = (tokenizer == run.found.tokenizer ? *run.vocabulary : Vocabulary(tokenizer, 1)).fingerprint();
  const u64 expected = known != 0 ? known : recorded.begin()->first;
  // Training files that a checkpoint has seen were accepted then, and need no --trust-data again.
  const bool were_accepted = !run.data.is_new && run.model.checkpoint->manifest.status;
  for (const auto& [its, path] : recorded) {
    if (its == expected || settings.trust_data || (were_accepted && train.tokenizers().contains(its))) continue;
    std::string remedy = cat(prepare_advice("YOUR_TEXT"), " --tokenizer ", shell_word(tokenizer));
    if (tokenizer == byte_tokenizer) remedy = "This model reads bytes: give it the text itself.";
    if (known == 0) remedy = "Prepare all of them with one tokenizer.";
    throw Error(path, " was made with another tokenizer than ", known != 0 ? "the model's" : recorded.begin()->second,
                ", so its tokens mean other things to the model. If you know better, add --trust-data. ", remedy);
  }
  return recorded.size() == 1 && recorded.contains(expected);
}
