#include "src/setup/data_checks.h"

#include <strings.h>

#include "src/base/hash.h"
#include "src/setup/stored_paths.h"

// Files with the same bytes have the same size and start. A pipe or an empty file is a copy of nothing.
static std::optional<std::string> size_and_start(const fs::path& path) {
  if (!fs::is_regular_file(path) || fs::is_empty(path)) return {};
  const File file(path, File::Mode::read);
  return cat(file.size(), " ", checksum(file.read_start(1 << 14)));
}

static void refuse_copies(const Data& data, const char* harm) {
  std::multimap<std::string, std::string> val_files;
  for (const std::string& path : data.val.paths()) {
    if (const auto key = size_and_start(path)) val_files.emplace(*key, path);
  }
  if (val_files.empty()) return;
  for (const std::string& path : data.train.paths()) {
    const auto [first, end] = val_files.equal_range(size_and_start(path).value_or(""));
    for (auto alike = first; alike != end; ++alike) {
      if (checksum_of_file(path) != checksum_of_file(alike->second)) continue;
      throw Error("--val-data ", alike->second, " is a copy of ", path, " in --train-data", harm,
                  " Name other --val-data, or add --trust-data if you mean it.");
    }
  }
}

bool check_val_is_unseen(const Run& run, Messages& messages) {
  const Settings &settings = run.settings, &saved = run.model.settings;
  if (settings.optimizer.steps == 0 || settings.data.overfit || settings.output.val_every == 0) return true;
  const bool began_so = !run.data.is_new && saved.output.val_every > 0 && !saved.data.overfit &&
                        is_same_data(settings.data.val, saved.data.val);
  constexpr const char* harm = ", so its loss would not show how the model does on data that it has not seen.";

  const std::set<FileId> trained = ids_of(run.data.train.paths());
  for (const std::string& path : run.data.val.paths()) {
    if (!std::ranges::includes(trained, ids_of({path}))) continue;
    const std::string cause = cat(path, " is in both --train-data and --val-data", harm);
    if (!began_so) {
      throw Error(cause, " Narrow --train-data, as in '*train*.bin', or name other --val-data. With --val-every 0 ",
                  "there is no validation.");
    }
    messages.push_back("There will be no validation: " + cause);
    return false;
  }

  if (!began_so && !settings.trust_data) refuse_copies(run.data, harm);
  return true;
}

// Whoever names such a file means the texts inside it, and not its field names and punctuation.
static void refuse_records(const Corpus& corpus) {
  for (const fs::path path : corpus.paths()) {
    const auto is = [&](const char* extension) { return strcasecmp(path.extension().c_str(), extension) == 0; };
    if (!is(".jsonl") && !is(".ndjson") && !is(".json") && !is(".csv") && !is(".tsv")) continue;
    throw Error(path.string(), " holds records, and would be read as plain text, with its field names and ",
                "punctuation. If you mean that, give it a name that ends in .txt. To train on the texts in its ",
                "records, run: data/prepare.py ", shell_word(path), " --out FOLDER");
  }
}

void check_tokens(const Run& run) {
  const Settings& settings = run.settings;
  const Corpus &train = run.data.train, &val = run.data.val;
  for (const Corpus* corpus : {&train, &val}) {
    if (run.data.is_new && corpus->is_text()) refuse_records(*corpus);
  }
  if (settings.optimizer.steps > 0 && run.data.is_open) {
    if (run.training_order().windows() == 0) {
      throw Error("--train-data ", train.name(), " has ", train.size(), " tokens to train on, and one sequence takes ",
                  "--seq-len ", settings.data.seq_len, " + 1. Use more data, or a shorter --seq-len.");
    }
    train.check(settings.model.vocab);
  }
  if (run.val_batches > 0) val.check(settings.model.vocab);
}
