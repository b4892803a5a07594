// The program's one exception type, and the string helpers that build its messages.
#pragma once

#include <iomanip>
#include <sstream>
#include <stdexcept>
#include <string>

// Writes its arguments one after another, as a stream would.
template <class... Parts>
std::string cat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

inline std::string fixed(double value, int decimals) { return cat(std::fixed, std::setprecision(decimals), value); }

// The message is for the user: it names the flag or file, the cause, and what to do.
struct Error : std::runtime_error {
  template <class... Parts>
  explicit Error(const std::string& first, const Parts&... rest) : std::runtime_error(cat(first, rest...)) {}

  // True once every rank is throwing this same error (see Group::agree), so that one rank can print it
  // and all can leave in good order. Otherwise the others know nothing, and the job must be aborted.
  bool agreed = false;
  bool is_damage = false;  // The cause is a checkpoint that is proven not to be whole.
};

// For an error that every rank is known to reach by itself, from data that they all share.
inline Error agreed(Error error) {
  error.agreed = true;
  return error;
}
