// Reading JSON that may be anything at all, and writing it.
#pragma once

#include <nlohmann/json.hpp>

#include "src/base/file.h"

using Json = nlohmann::json;
using OrderedJson = nlohmann::ordered_json;  // For output that people read. Its look-ups are slow.

constexpr i64 most_json_bytes = i64{256} << 20;

// Parses `text` as an object and hands it to `use`. A missing or mistyped field becomes an error that names the file.
void use_json(const fs::path& file, std::string_view text, const std::function<void(const Json&)>& use);

// For text that may be damaged without that being an error. It then returns null.
Json try_json(std::string_view text);

// The object that a file holds. It is empty if the file is missing, or holds anything else.
Json try_json_file(const fs::path& file);

// The library would convert a fraction, or a number out of range, without a word.
i64 whole_number(const fs::path& file, const Json& value, i64 least, i64 most);

// Bytes that are not UTF-8, as a sample's may be, become U+FFFD.
std::string to_text(const Json& json, int indent = -1);
std::string to_text(const OrderedJson& json);
std::string as_utf8(const std::string& bytes);

// A path may have such bytes too, and must come back whole. The first of these lists the bytes of each of an object's
// strings that is not UTF-8, under the key "exact_bytes". The second puts them back.
Json with_exact_bytes(Json object);
Json from_exact_bytes(Json object);
