// Where each parameter lives, and which rank owns it.
//
// Parameters are grouped in units. A unit is one flat array, padded so that N ranks own equal slices:
//
//   | matrix        |.| matrix   | bias |.|.......|      every tensor starts on a chunk
//   |    rank 0     |    rank 1     |    rank 2   |      slices cut through tensors
//
// So one collective moves a whole unit, with no staging copy, and the load is even whatever the tensors'
// sizes. A rank may own nothing but padding. Padding stays zero, and counts nowhere.
#pragma once

#include <string>
#include <vector>

#include "kernels/tensor.h"

// Initial values are drawn from a normal distribution.
struct Init {
  float mean, deviation;
};

struct Parameter {
  std::string name;
  i64 rows, cols;  // A bias or a norm's weight has one row.
  Init init;
  bool decayed = false;
  i64 padded_rows = rows;
  i64 offset = 0;  // In its unit. It does not depend on the number of ranks.
  i64 id = 0;      // Its place among all parameters, which keys its random numbers.

  i64 size() const { return rows * cols; }
  Tensor view(const Tensor& unit) const { return unit.view(offset, padded_rows, cols); }
};

struct Range {
  i64 begin, end;
  i64 size() const { return end - begin; }
};

// The elements [first, first + count) of a parameter.
struct Piece {
  const Parameter* parameter;
  i64 first, count;
  Range in_unit() const { return {parameter->offset + first, parameter->offset + first + count}; }
};

struct Unit {
  std::vector<Parameter> parameters;
  bool resident = false;  // Needed throughout a pass, so it has buffers of its own.
  i64 decayed = 0;        // Decayed parameters come first, and end here.
  i64 size = 0;           // With all padding.

  // What of the parameters lies in a range of the unit, padding left out.
  std::vector<Piece> pieces(Range range) const;
};

struct Layout {
  Layout(std::vector<Unit> unplaced, i64 rank_count);

  Range slice(i64 unit, i64 rank) const {
    const i64 share = units[unit].size / ranks;
    return {rank * share, (rank + 1) * share};
  }
  i64 unit_count() const { return static_cast<i64>(units.size()); }

  std::vector<Unit> units;
  i64 ranks;
  i64 parameter_count = 0;  // Without padding.
};
