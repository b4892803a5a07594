// The flags, described once. The command line, --help, the settings in checkpoints and metrics, and the
// check that all ranks were started alike all come from this table.
#pragma once

#include <functional>
#include <map>
#include <variant>
#include <vector>

#include "src/settings.h"

constexpr const char* train_gpt_version = "0.1.0";

// What --resume does with a flag's saved value.
enum class Role {
  shape,     // Restores it, and refuses a change.
  training,  // Restores it, and announces a change.
  output,    // Restores it.
  launch,    // Nothing: it is not saved.
};

struct Field {
  using Value = std::variant<i64, double, bool, std::string>;
  std::string hint;  // For --help. Empty for a switch.
  std::function<Value()> get;
  std::function<void(const std::string&)> set;  // Throws with the end of a sentence, such as "must be ...".
};

struct Flag {
  std::string name, letter;
  Role role;
  Field field;
  std::string help;
  std::string group = {};

  std::string text() const;
};

// The flags read and write `settings`.
std::vector<Flag> flags_of(Settings& settings);

// Values as typed, by flag name.
using Arguments = std::map<std::string, std::string>;
void apply_arguments(const Arguments& arguments, Settings& settings);

// Sizes are bounded so that no product of them overflows 64 bits.
constexpr ModelShape largest_shape{
    .layers = 10'000, .heads = 1 << 14, .width = 1 << 17, .context = 1 << 20, .vocab = 1 << 24};
constexpr i64 most_micro_batch_tokens = 1 << 24;
