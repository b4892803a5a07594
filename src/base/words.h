// Numbers and paths, written for people to read.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "kernels/error.h"
#include "kernels/tensor.h"

// What start-up has to tell the user. It is collected, and printed once under the run's header.
// A message that begins with "WARNING" goes to standard error.
using Messages = std::vector<std::string>;

// Such as "1.50 GB", in powers of 1000.
inline std::string in_bytes(double bytes) {
  if (bytes < 1000) return fixed(bytes, 0) + " B";
  const int power = std::min(6, static_cast<int>(std::log10(bytes / 0.9995)) / 3);
  bytes /= std::pow(1000, power);
  return cat(fixed(bytes, bytes < 9.995 ? 2 : bytes < 99.95 ? 1 : 0), " ", " kMGTPE"[power], "B");
}

inline std::string with_commas(i64 number) {
  if (number < 1000) return cat(number);
  return cat(with_commas(number / 1000), ",", std::setw(3), std::setfill('0'), number % 1000);
}

// Such as "1 rank" or "8 ranks".
inline std::string counted(i64 count, const char* noun) { return cat(count, " ", noun, count == 1 ? "" : "s"); }

inline std::string duration(double seconds) {
  const i64 whole = std::llround(seconds);
  if (whole < 60) return cat(whole, "s");
  return whole < 3600 ? cat(whole / 60, "m ", whole % 60, "s") : cat(whole / 3600, "h ", whole / 60 % 60, "m");
}

// A name or a sample may hold any bytes, and must not drive the terminal or break a reader of the log. This replaces
// control characters, other than tabs and newlines, and bytes that are not UTF-8.
std::string printable(const std::string& bytes);

// Quotes a word if a shell would need that, for a command that the user is to copy.
std::string shell_word(const std::string& word);
