// The files that go with a model's weights: its tokenizer, its chat templates and its generation settings. A run reads
// them once, at its start, all from one folder. Its checkpoints and its exports get that copy, whatever becomes of the
// originals.
#pragma once

#include <map>

#include "src/base/json.h"

// Contents, by the file's name.
using TokenizerFiles = std::map<std::string, std::string>;

constexpr const char* tokenizer_file_names[] = {
    "vocab.json",        "merges.txt",      "tokenizer.json",      "tokenizer_config.json", "special_tokens_map.json",
    "added_tokens.json", "tokenizer.model", "chat_template.jinja", "generation_config.json"};

// transformers reads further templates from this folder. We read it too, and never write it.
constexpr const char* further_templates_name = "additional_chat_templates";

// Those that the folder has. Wherever they store a chat template, it is the one that transformers would use.
// What is no absolute path, such as "bytes" or the name of a size, is no folder.
TokenizerFiles read_tokenizer_folder(const fs::path& folder);

// The object in one of the JSON files, or an empty one.
Json settings_in(const TokenizerFiles& files, const std::string& name);
// The default template or, if there are several, their list. It is null if there is none.
Json chat_template_in(const TokenizerFiles& files);
// The spelling of the token with which the tokenizer ends a text, or null.
Json end_token_in(const TokenizerFiles& files);
