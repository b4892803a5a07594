// The kinds of value that a flag can have. Each is parsed strictly: all of the text, within bounds.
#pragma once

#include <cfloat>
#include <charconv>
#include <set>

#include "src/plan/cards.h"
#include "src/setup/flags.h"

namespace field {

inline Field whole(i64& value, i64 least, i64 most = INT32_MAX) {
  return {"N", [&] { return value; },
          [=, &value](const std::string& text) {
            i64 parsed = 0;
            const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), parsed);
            if (error != std::errc() || *end || parsed < least || parsed > most)
              throw Error("must be a whole number from ", least, " to ", most);
            value = parsed;
          }};
}

// The numbers that a flag allows, both ends included.
struct Interval {
  const char* in_words;
  double least, most;
};
constexpr Interval not_negative{"that is 0 or more", 0, FLT_MAX}, positive{"above 0", DBL_TRUE_MIN, FLT_MAX};
constexpr Interval fraction{"from 0 to 1", 0, 1}, below_one{"from 0 to just under 1", 0, 1 - DBL_EPSILON / 2};
constexpr Interval alpha{"above 0 and at most 1e8", DBL_TRUE_MIN, 1e8};

inline Field real(double& value, Interval allowed) {
  return {"X", [&] { return value; },
          [=, &value](const std::string& text) {
            char* end = nullptr;
            const double parsed = std::strtod(text.c_str(), &end);
            if (text.empty() || *end || !(parsed >= allowed.least && parsed <= allowed.most))
              throw Error("must be a finite number ", allowed.in_words);
            value = parsed;
          }};
}

inline std::string in_lower_case(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

inline Field bytes(i64& value) {
  return {"SIZE", [&] { return value; },
          [&](const std::string& text) {
            const std::map<std::string, double> units = {
                {"", 1},      {"b", 1},        {"kb", 1e3},     {"mb", 1e6},     {"gb", 1e9},
                {"tb", 1e12}, {"kib", 0x1p10}, {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40}};
            char* end = nullptr;
            const double number = std::strtod(text.c_str(), &end);
            const std::string unit = in_lower_case(end + (*end == ' '));
            const double size = units.contains(unit) ? number * units.at(unit) : 0;
            if (!(size >= 1 && size < 0x1p62)) throw Error("must be a size such as 80GB or 1.5GiB");
            value = static_cast<i64>(size);
          }};
}

// A capital B usually means bytes, which would be eight times as much, so it is refused.
inline Field bit_rate(double& value) {
  return {"RATE", [&] { return value; },
          [&](const std::string& text) {
            const std::map<char, double> prefixes = {{'k', 1e3}, {'m', 1e6}, {'g', 1e9}, {'t', 1e12}};
            const std::set<std::string> endings = {"", "b", "b/s", "bps", "bit", "bit/s", "be"};
            char* end = nullptr;
            const double number = std::strtod(text.c_str(), &end);
            const std::string unit = in_lower_case(end + (*end == ' '));
            const bool is_known = prefixes.contains(unit[0]) && endings.contains(unit.substr(1));
            const double rate = is_known && !std::strchr(end, 'B') ? number * prefixes.at(unit[0]) : 0;
            if (!(rate >= 1 && rate < 1e18))
              throw Error("must be bits a second, with a small b, such as 100Gb or 500Mb");
            value = rate;
          }};
}

// "RTX 4090" is rtx4090 too.
inline Field card(std::string& value) {
  return {"NAME", [&] { return value; },
          [&](const std::string& text) {
            const auto letters = [](std::string name) {
              std::erase_if(name, [](char c) { return c == ' ' || c == '-' || c == '_'; });
              return in_lower_case(name);
            };
            std::string all;
            for (const Card& known : cards) {
              if (letters(known.name) == letters(text)) return void(value = known.name);
              all += cat(known.name, ", ");
            }
            throw Error("must be one of ", all, "or the nearest of those with --memory-limit");
          }};
}

// The names are in the order of the enumeration.
template <class Enum>
Field choice(Enum& value, const std::vector<std::string>& names) {
  std::string all;
  for (const std::string& name : names) all += (all.empty() ? "" : "|") + name;
  return {all,
          [=, &value] { return static_cast<size_t>(value) < names.size() ? names[static_cast<size_t>(value)] : ""; },
          [=, &value](const std::string& text) {
            const auto found = std::find(names.begin(), names.end(), text);
            if (found == names.end()) throw Error("must be one of ", all);
            value = static_cast<Enum>(found - names.begin());
          }};
}

// An empty path is most often a shell variable that was not set, so only other texts may be empty.
inline Field text(std::string& value, const char* hint, bool may_be_empty = false) {
  return {hint, [&] { return value; },
          [=, &value](const std::string& given) {
            if (given.empty() && !may_be_empty) throw Error("must not be empty");
            value = given;
          }};
}

inline Field toggle(bool& value) {
  return {"", [&] { return value; }, [&](const std::string& text) { value = text == "true"; }};
}

}  // namespace field
