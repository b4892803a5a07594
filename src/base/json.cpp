#include "src/base/json.h"

constexpr int most_depth = 32;

// Copying and printing JSON recurse, so its depth must be bounded. The library can report the depth while it parses,
// but then takes quadratic time.
static bool is_too_deep(std::string_view text) {
  bool quoted = false;
  for (i64 i = 0, depth = 0; i < std::ssize(text); ++i) {
    const char c = text[i];
    if (c == '\\') ++i;
    if (c == '"') quoted = !quoted;
    if (!quoted) depth += (c == '[' || c == '{') - (c == ']' || c == '}');
    if (depth > most_depth) return true;
  }
  return false;
}

void use_json(const fs::path& file, std::string_view text, const std::function<void(const Json&)>& use) {
  if (is_too_deep(text)) throw Error(file.string(), " is nested too deeply: the limit is ", most_depth, " levels.");
  try {
    const Json json = Json::parse(text);
    if (!json.is_object()) throw Error(file.string(), " does not hold a JSON object.");
    use(json);
  } catch (const Json::exception& exception) {
    const std::string detail = exception.what();
    throw Error(file.string(), " does not hold the JSON that it should: ", detail.substr(detail.find(']') + 2, 120),
                ".");
  }
}

Json try_json(std::string_view text) {
  Json json = is_too_deep(text) ? Json() : Json::parse(text, nullptr, false);
  return json.is_discarded() ? Json() : json;
}

Json try_json_file(const fs::path& file) {
  const Json json = try_json(is_there(file) ? read_file(file, most_json_bytes) : "");
  return json.is_object() ? json : Json::object();
}

i64 whole_number(const fs::path& file, const Json& value, i64 least, i64 most) {
  const bool fits = value.is_number_integer() && (!value.is_number_unsigned() || value.get<u64>() <= INT64_MAX);
  if (fits && value.get<i64>() >= least && value.get<i64>() <= most) return value.get<i64>();
  throw Error(file.string(), " has ", to_text(value).substr(0, 40), " where a whole number from ", least, " to ", most,
              " belongs.");
}

std::string to_text(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}
std::string to_text(const OrderedJson& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }
std::string as_utf8(const std::string& bytes) { return Json::parse(to_text(Json(bytes))); }

Json with_exact_bytes(Json object) {
  Json exact;
  for (const auto& [key, value] : object.items()) {
    const std::string text = value.is_string() ? value.get<std::string>() : "";
    if (as_utf8(text) != text) exact[key] = std::vector<unsigned char>(text.begin(), text.end());
  }
  if (!exact.empty()) object["exact_bytes"] = exact;
  return object;
}

Json from_exact_bytes(Json object) {
  const Json exact = object.value("exact_bytes", Json::object());
  object.erase("exact_bytes");
  for (const auto& [key, value] : exact.items()) {
    const auto bytes = value.get<std::vector<unsigned char>>();
    object[key] = std::string(bytes.begin(), bytes.end());
  }
  return object;
}
