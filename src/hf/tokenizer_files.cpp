#include "src/hf/tokenizer_files.h"

// transformers takes the templates in files of their own, and then ignores the one inside tokenizer_config.json. Other
// programs read only that one. So it is made to agree. Several templates go there alone, as a list, which all can read.
static void store_templates_once(TokenizerFiles& files, const fs::path& further_templates) {
  std::map<std::string, std::string> templates;
  std::error_code missing;
  for (const fs::path& path : fs::directory_iterator(further_templates, missing)) {
    if (path.extension() == ".jinja") templates[path.stem()] = read_file(path, most_json_bytes);
  }
  const bool has_several = !templates.empty();
  if (files.contains("chat_template.jinja")) templates["default"] = files.at("chat_template.jinja");
  Json config = settings_in(files, "tokenizer_config.json");
  const Json inside = config.value("chat_template", Json());
  if (!has_several && (templates.empty() || inside.is_null() || inside == templates["default"])) return;

  Json list;
  for (const auto& [name, text] : templates) list.push_back({{"name", name}, {"template", text}});
  config["chat_template"] = has_several ? list : Json(templates["default"]);
  files["tokenizer_config.json"] = to_text(config, 2) + "\n";
  if (has_several) files.erase("chat_template.jinja");
}

TokenizerFiles read_tokenizer_folder(const fs::path& folder) {
  TokenizerFiles files;
  if (!folder.is_absolute()) return files;
  for (const char* name : tokenizer_file_names) {
    if (is_there(folder / name)) files[name] = read_file(folder / name, most_json_bytes);
  }
  store_templates_once(files, folder / further_templates_name);
  return files;
}

Json settings_in(const TokenizerFiles& files, const std::string& name) {
  const Json json = files.contains(name) ? try_json(files.at(name)) : Json();
  return json.is_object() ? json : Json::object();
}

Json chat_template_in(const TokenizerFiles& files) {
  if (files.contains("chat_template.jinja")) return files.at("chat_template.jinja");
  return settings_in(files, "tokenizer_config.json").value("chat_template", Json());
}

Json end_token_in(const TokenizerFiles& files) {
  for (const char* name : {"tokenizer_config.json", "special_tokens_map.json"}) {
    const Json token = settings_in(files, name).value("eos_token", Json());
    if (!token.is_null()) return token.is_object() ? token.value("content", Json()) : token;
  }
  return {};
}
