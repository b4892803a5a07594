// The flags, described once. The command line, --help, the settings in checkpoints and metrics, and the
// check that all ranks were started alike all come from this table.
#pragma once

#include <map>

#include "src/base/json.h"
#include "src/config/settings.h"

constexpr const char* train_gpt_version = "0.2.0";

// What --resume does with a flag's saved value.
enum class Role {
  shape,     // Restores it, and refuses a change.
  training,  // Restores it, and announces a change.
  output,    // Restores it.
  launch,    // Nothing: it is not saved.
};

struct Field {
  std::string hint;  // For --help. Empty for a switch.
  std::function<Json()> get;
  std::function<void(const std::string&)> set;  // Throws with the end of a sentence, such as "must be ...".
};

struct Flag {
  std::string name, letter;
  Role role;
  Field field;
  std::string help;
  std::string group = {};

  // The value as JSON and as it would be typed. One that is unset or empty is null, and "".
  Json value() const;
  std::string text() const;
};

constexpr const char* planning_group = "With --plan";  // Its flags have no meaning for a real run.

// The flags read and write `settings`.
std::vector<Flag> flags_of(Settings& settings);

// What the user asked for: values as typed, by the flag's name.
using Arguments = std::map<std::string, std::string>;
Settings with_arguments(Settings settings, const Arguments& arguments);

std::string text_of_flag(Settings settings, const std::string& name);

// The flags of one role that have other values in `after` than in `before`.
struct Difference {
  std::string flag, before, after;
};
std::vector<Difference> differences(Settings before, Settings after, Role role);
