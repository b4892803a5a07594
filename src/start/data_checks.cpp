// Data with which a run is known to go wrong, although it could be computed. Each of these is refused.
#include <strings.h>
#include <sys/stat.h>

#include <set>

#include "src/data/text.h"
#include "src/start/data.h"

namespace {

// This is the same for every path that leads to one file.
using FileId = std::pair<dev_t, ino_t>;
FileId id_of(const std::string& path) {
  struct stat status {};
  stat(path.c_str(), &status);
  return {status.st_dev, status.st_ino};
}

std::set<FileId> ids_of(const std::vector<std::string>& paths) {
  std::set<FileId> ids;
  for (const std::string& path : paths) ids.insert(id_of(path));
  return ids;
}

}  // namespace

bool is_same_data(const std::string& pattern, const std::string& other) {
  if (pattern.empty() || other.empty()) return pattern == other;
  return pattern == other || ids_of(files_matching(pattern)) == ids_of(files_matching(other));
}

void Data::check_change(const Origin& origin, const Settings& settings, Notices& notices) const {
  if (!is_new) return;
  if (is_same_data(settings.data.train, origin.saved.data.train) && !settings.trust_data) {
    throw Error("the training data has changed since the checkpoint was saved: ", train.name(),
                ". Put the files back, ",
                "or name their copy with --train-data. To go on with them as they are now, add --trust-data.");
  }
  notices.push_back(cat("The training data has changed since the checkpoint was saved: ", train.name(), "."));
}

// Older releases kept no copy of the tokenizer. If that lay beside data which has since been prepared anew, what lies
// there now may be another.
void check_borrowed_tokenizer(const Origin& origin, const Settings& settings) {
  if (!origin.checkpoint || origin.checkpoint->manifest.standing) return;
  if (!settings.output.exports() || settings.trust_data) return;
  const Settings& saved = origin.saved;
  if (saved.data.train.empty() || files_matching(saved.data.train).empty()) return;
  const fs::path folder = fs::path(files_matching(saved.data.train)[0]).parent_path();
  const bool lends = !saved.chat_folder.empty() || (!saved.tokenizer.empty() && is_same_place(saved.tokenizer, folder));
  if (!lends || Corpus("--train-data", saved.data.train).fingerprint() == origin.checkpoint->manifest.data.main) return;
  throw Error("the checkpoint has no copy of its tokenizer, and the data in ", folder.string(),
              " has changed since it ",
              "was saved, so the tokenizer or the template there may be another. Prepare the run's data there again. ",
              "If they are the same, add --trust-data.");
}

// Returns true if all that the run reads is in the model's tokens, as far as the files say.
bool Data::check_tokenizers(const std::string& tokenizer, const Origin& origin, const Settings& settings) const {
  std::map<u64, std::string> recorded;
  if (settings.optimizer.steps > 0) recorded = train.tokenizers();
  if (val_batches > 0) recorded.insert(val.tokenizers().begin(), val.tokenizers().end());
  if (recorded.empty()) return true;

  // If the model's tokenizer is not known, the files must at least agree with each other.
  const u64 known = (tokenizer == settings.tokenizer ? *vocabulary : Vocabulary(tokenizer, 1)).fingerprint();
  const u64 expected = known != 0 ? known : recorded.begin()->first;
  // Training files that a checkpoint has seen were accepted then, and need no --trust-data again.
  const bool were_accepted = origin.resumed && !is_new && origin.checkpoint->manifest.standing;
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

// Whoever names such a file means the texts inside it, and not its field names and punctuation.
void Data::refuse_records() const {
  for (const Corpus* corpus : {&train, &val}) {
    if (!corpus->is_text()) continue;
    for (const fs::path path : corpus->paths()) {
      const auto is = [&](const char* extension) { return strcasecmp(path.extension().c_str(), extension) == 0; };
      if (!is(".jsonl") && !is(".ndjson") && !is(".json") && !is(".csv") && !is(".tsv")) continue;
      throw Error(path.string(), " holds records, and would be read as plain text, with its field names and ",
                  "punctuation. If you mean that, give it a name that ends in .txt. To train on the texts in its ",
                  "records, run: data/prepare.py ", shell_word(path), " --out FOLDER");
    }
  }
}

void Data::check_overlap(const Origin& origin, const Settings& settings, Notices& notices) {
  if (settings.optimizer.steps == 0 || settings.data.overfit || settings.output.val_every == 0) return;
  const std::set<FileId> trained = ids_of(train.paths());
  const auto shared =
      std::ranges::find_if(val.paths(), [&](const auto& path) { return trained.contains(id_of(path)); });
  if (shared == val.paths().end()) return;
  const std::string cause = cat(*shared, " is in both --train-data and --val-data, so its loss would not show how the ",
                                "model does on data that it has not seen.");

  // Older releases let such runs start, and their training cannot be changed now.
  const Settings& saved = origin.saved;
  const bool began_so = origin.resumed && !is_new && saved.output.val_every > 0 && !saved.data.overfit &&
                        is_same_data(settings.data.val, saved.data.val);
  if (!began_so) {
    throw Error(cause, " Narrow --train-data, as in '*train*.bin', or name other --val-data. With --val-every 0 there ",
                "is no validation.");
  }
  notices.push_back("There will be no validation: " + cause);
  val = {};
}
