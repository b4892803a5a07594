// The files that go with a model's weights: its tokenizer, its chat template and its generation settings. A run reads
// them once, at its start. Its checkpoints and its export get that copy, whatever becomes of the originals.
#pragma once

#include <map>
#include <span>

#include "src/base/json.h"

// Contents, by the file's name.
using TokenizerFiles = std::map<std::string, std::string>;

constexpr const char* tokenizer_file_names[] = {
    "vocab.json",        "merges.txt",      "tokenizer.json",      "tokenizer_config.json", "special_tokens_map.json",
    "added_tokens.json", "tokenizer.model", "chat_template.jinja", "generation_config.json"};

// Adds those of the named files that the folder has and `files` lacks. So the first folder that has a file wins.
// What is no absolute path, such as "bytes" or the name of a size, is no folder.
inline void add_missing(TokenizerFiles& files, const fs::path& folder, std::span<const char* const> names) {
  if (!folder.is_absolute()) return;
  for (const char* name : names) {
    if (!files.contains(name) && is_there(folder / name)) files[name] = read_file(folder / name, most_json_bytes);
  }
}

// The object in one of the JSON files, or an empty one.
inline Json settings_in(const TokenizerFiles& files, const std::string& name) {
  const Json json = files.contains(name) ? try_json(files.at(name)) : Json();
  return json.is_object() ? json : Json::object();
}
