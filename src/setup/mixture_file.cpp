#include "src/setup/mixture_file.h"

#include <set>

#include "src/base/hash.h"
#include "src/data/text.h"
#include "src/hf/tokenizer_files.h"
#include "src/setup/stored_paths.h"

namespace {

constexpr i64 most_mixture_bytes = 1 << 20;

std::string in_lower_case(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

// The object with its keys in lower case. A key that is not known is most likely a misspelling, so it is refused.
Json with_known_keys(const std::string& where, const Json& object, const std::vector<std::string>& known) {
  if (!object.is_object()) throw Error(where, " is not an object with the keys ", to_text(Json(known)), ".");
  Json result = Json::object();
  for (const auto& [key, value] : object.items()) {
    if (std::ranges::count(known, in_lower_case(key)) == 0)
      throw Error(where, " has the key \"", key.substr(0, 40), "\", which is none of ", to_text(Json(known)), ".");
    if (!value.is_null()) result[in_lower_case(key)] = value;
  }
  return result;
}

DataSource parse_source(const std::string& where, const Json& entry) {
  const Json fields = with_known_keys(where, entry, {"name", "weight", "train", "val"});
  const auto text = [&](const char* key) {
    const Json value = fields.value(key, Json());
    if (!value.is_string() || value == "") throw Error(where, " needs a \"", key, "\" that is one text in quotes.");
    return value.get<std::string>();
  };
  const std::string name = text("name");
  const Json weight = fields.value("weight", Json());
  if (!weight.is_number() || !is_weight(weight)) {
    throw Error(where, ", \"", name, "\", has ", weight.is_null() ? "no weight" : "the weight " + to_text(weight),
                ". It must be a number above 0 and at most 1e18. To do without the source, take it out of the file.");
  }
  return {.name = name, .weight = weight, .train = text("train"), .val = fields.contains("val") ? text("val") : ""};
}

Json template_beside(const Corpus& rows) {
  return chat_template_in(read_tokenizer_folder(fs::absolute(rows.folder())));
}

// Says how a source's files differ in kind from those of the sources before it, or nothing.
const char* clash_between(const Corpus& earlier, const Corpus& next) {
  if ((earlier.row_length() > 0) != (next.row_length() > 0)) return "are not both conversations, nor both running text";
  std::map<u64, std::string> tokenizers = earlier.tokenizers();
  tokenizers.insert(next.tokenizers().begin(), next.tokenizers().end());
  if (tokenizers.size() > 1 || earlier.is_wide() != next.is_wide()) return "were made with different tokenizers";
  if (earlier.row_length() != next.row_length() || earlier.is_packed() != next.is_packed())
    return "have rows of different lengths or forms";
  if (next.row_length() > 0 && template_beside(earlier) != template_beside(next))
    return "have different chat templates";
  return nullptr;
}

}  // namespace

DataSources read_mixture(const std::string& pattern) {
  const fs::path file = pattern;
  if (in_lower_case(file.extension()) != ".json" || !is_there(file) || !fs::is_regular_file(file) ||
      File(file, File::Mode::read).size() > most_mixture_bytes) {
    return {};
  }
  // Other JSON files hold records, and have a refusal of their own.
  const std::string text = clean_text(file, read_file(file, most_mixture_bytes));
  const std::string lower = in_lower_case(text);
  const auto has = [&](const char* key) { return lower.find(cat('"', key, '"')) != std::string::npos; };
  const bool is_object = lower.find('{') < lower.find('[');
  if (!(is_object && has("sources")) && !(has("weight") && has("train") && has("name"))) return {};

  DataSources sources;
  std::set<std::string> names;
  use_json(file, text, [&](const Json& json) {
    const Json entries = with_known_keys(pattern, json, {"sources"}).value("sources", Json());
    if (!entries.is_array() || entries.empty() || std::ssize(entries) > most_sources)
      throw Error(pattern, " must have a list of 1 to ", most_sources, " \"sources\".");
    for (const Json& entry : entries) {
      const DataSource& source = sources.emplace_back(parse_source(cat(pattern, ": source ", names.size() + 1), entry));
      if (!names.insert(source.name).second)
        throw Error(pattern, " has two sources with the name \"", source.name, "\". Give each its own.");
    }
  });
  return sources;
}

Corpus open_source(const fs::path& file, const DataSource& source, const std::string& glob) {
  const std::string where = cat(file.string(), ", source \"", source.name, "\":");
  const fs::path folder = fs::absolute(file).parent_path();
  if (fs::path(glob).is_relative() && !is_there(folder))
    throw Error(where, " its folder is gone. Name the mixture's new place with --train-data.");
  Corpus corpus(where, absolute_pattern(glob, folder));
  if (corpus.is_text())
    throw Error(where, " ", corpus.name(), " is text, and a source must be token files. ",
                prepare_advice(corpus.name()));
  return corpus;
}

Corpus join_sources(const fs::path& file, DataSources& sources) {
  Corpus joined = Corpus::of_text(file, "");
  for (DataSource& source : sources) {
    const Corpus corpus = open_source(file, source, source.train);
    if (const char* clash = joined.is_text() ? nullptr : clash_between(joined, corpus)) {
      throw Error(file.string(), ": the source \"", source.name, "\" and those before it ", clash,
                  ". Prepare them together, as in: data/prepare.py A B --weights 70,30 --out FOLDER");
    }
    source.fingerprint = corpus.fingerprint() + corpus.fingerprint_of_samples();
    source.first = joined.extent();
    source.extent = corpus.extent();
    joined.append(corpus);
  }
  return joined;
}

std::string fingerprint_of_mixture(const DataSources& sources) {
  Json facts = parts_of_period(sources);
  for (const DataSource& source : sources) facts.push_back(source.name + " " + source.fingerprint);
  return checksum(to_text(facts));
}
