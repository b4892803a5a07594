// What a run will cost each rank in memory and traffic, and what to change if it cannot fit.
#pragma once

#include "src/memory.h"

struct Plan {
  i64 parameters;
  Bytes bytes;
  double wire_bytes;  // Sent by a rank in one step. (For absurd runs it outgrows an integer.)
};

Plan make_plan(const Settings& settings, i64 ranks);

// The memory that one rank may use, and where that figure comes from.
struct Budget {
  i64 bytes;
  std::string source;
};

// Empty if the run fits. Otherwise: what is too large, and a change that has been checked to fit.
std::string diagnose(const Settings& settings, i64 ranks, const Budget& budget);

// Such as "1.50 GB", in powers of 1000.
std::string in_bytes(double bytes);
