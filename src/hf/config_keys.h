// The keys of a config.json or an adapter_config.json, read strictly. Each refusal names the file and the key.
#pragma once

#include "src/base/json.h"

struct Keys {
  const fs::path& path;
  const Json& json;

  bool has(const char* key) const { return json.contains(key) && !json[key].is_null(); }

  [[noreturn]] void refuse(const char* key, const std::string& instead) const {
    throw Error(path.string(), " has \"", key, "\": ", to_text(json.value(key, Json())).substr(0, 80), ", but ",
                instead, ".");
  }
  // If the key is there, it must have one of these values.
  void require(const char* key, const std::vector<Json>& accepted) const {
    if (!json.contains(key) || std::ranges::count(accepted, json[key]) > 0) return;
    refuse(key, "train_gpt computes only a \"model_type\" in which that is " + to_text(accepted[0]));
  }
  i64 size(const char* key, i64 usual) const {
    return has(key) ? whole_number(cat(path.string(), ", for \"", key, "\","), json[key], 1, INT32_MAX) : usual;
  }
  double positive(const char* key, double usual) const {
    if (has(key) && !(json[key].is_number() && json[key] > 0)) refuse(key, "that must be a number above 0");
    return has(key) ? json[key].get<double>() : usual;
  }
  bool flag(const char* key, bool usual = false) const {
    if (has(key) && !json[key].is_boolean()) refuse(key, "that must be true or false");
    return has(key) ? json[key].get<bool>() : usual;
  }
};
