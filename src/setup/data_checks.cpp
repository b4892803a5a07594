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

static std::vector<std::string> validated_files(const Data& data) {
  std::vector<std::string> paths;
  for (const ScoredSet& set : data.val) {
    if (!set.is_watched()) std::ranges::copy(set.corpus.paths(), std::back_inserter(paths));
  }
  return paths;
}

static void refuse_copies(const Data& data, const char* harm) {
  std::multimap<std::string, std::string> val_files;
  for (const std::string& path : validated_files(data)) {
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

bool check_val_is_unseen(const Run& run, bool looks_for_copies, Messages& messages) {
  const Settings &settings = run.settings, &saved = run.model.settings;
  if (settings.optimizer.steps == 0 || settings.data.overfit) return true;
  const bool began_so = !run.data.is_new && saved.output.val_every > 0 && !saved.data.overfit &&
                        is_same_data(settings.data.val, saved.data.val) &&
                        std::ranges::equal(run.data.sources, run.model.checkpoint->manifest.sources, {},
                                           &DataSource::val, &DataSource::val);
  constexpr const char* harm = ", so its loss would not show how the model does on data that it has not seen.";

  const std::set<FileId> trained = ids_of(run.data.train.paths());
  for (const std::string& path : validated_files(run.data)) {
    if (!std::ranges::includes(trained, ids_of({path}))) continue;
    if (run.mixture && settings.data.val.empty())
      throw Error(path, " is under both \"train\" and \"val\" in ", settings.data.train, harm,
                  " Narrow the globs there.");
    const std::string cause = cat(path, " is in both --train-data and --val-data", harm);
    if (!began_so) {
      throw Error(cause, " Narrow --train-data, as in '*train*.bin', or name other --val-data. With --val-every 0 ",
                  "there is no validation.");
    }
    messages.push_back("There will be no validation: " + cause);
    return false;
  }

  if (looks_for_copies && !began_so && !settings.trust_data) refuse_copies(run.data, harm);
  return true;
}

// Whoever names such a file means the texts inside it, and not its field names and punctuation.
static void refuse_records(const Corpus& corpus) {
  for (const fs::path path : corpus.paths()) {
    const auto is = [&](const char* extension) { return strcasecmp(path.extension().c_str(), extension) == 0; };
    if (!is(".jsonl") && !is(".ndjson") && !is(".json") && !is(".csv") && !is(".tsv")) continue;
    throw Error(path.string(), " holds records, and would be read as plain text, with its field names and ",
                "punctuation. If you mean that, give it a name that ends in .txt. ",
                is(".json") ? "A mixture of data needs a list of \"sources\", in at most 1 MiB. " : "",
                "To train on the texts in its records, run: data/prepare.py ", shell_word(path), " --out FOLDER");
  }
}

static void require_one_sequence(const Run& run) {
  const auto require = [&](const std::string& what, i64 extent, const char* remedy) {
    if (run.training_order().windows_in(extent) > 0) return;
    throw Error(what, " has ", extent, " tokens to train on, and one sequence takes --seq-len ",
                run.settings.data.seq_len, " + 1. ", remedy, ", or a shorter --seq-len.");
  };
  for (const DataSource& source : run.data.sources) {
    require(cat("the source \"", source.name, "\""), source.extent,
            "Make one source of several files, by naming their folder or their glob in quotes. Or use more data");
  }
  require("--train-data " + run.data.train.name(), run.data.train.extent(), "Use more data");
}

void check_tokens(const Run& run) {
  const Settings& settings = run.settings;
  const Data& data = run.data;
  if (data.is_new && data.train.is_text()) refuse_records(data.train);
  for (const ScoredSet& set : data.val) {
    if (data.is_new && set.corpus.is_text()) refuse_records(set.corpus);
  }
  if (settings.optimizer.steps > 0 && data.is_open) {
    require_one_sequence(run);
    data.train.check(settings.model.vocab);
  }
  for (const ScoredSet& set : data.val) {
    if (set.batches > 0) set.corpus.check(settings.model.vocab);
  }
}
