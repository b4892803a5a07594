// Where each parameter lives, and which rank owns it.
//
// Parameters are grouped into units, such as one transformer block. A unit is stored as one flat array, which is
// padded so that the N ranks own equal slices of it:
//
//   | matrix        |.| matrix   | bias |.|.......|      every tensor starts at a whole chunk of 256 elements
//   |    rank 0     |    rank 1     |    rank 2   |      slices cut straight through tensors
//
// So one collective moves a whole unit without any staging copy, and every rank has the same amount of work whatever
// the tensors' sizes. A rank may own nothing but padding. Padding stays zero, and counts nowhere.
#pragma once

#include <string>
#include <vector>

#include "kernels/tensor.h"

// A parameter's initial values are drawn from a normal distribution.
struct Init {
  float mean, deviation;
};

// How a model's files hold a parameter, where that differs from how we do.
struct StoredForm {
  std::string prefix = {};  // It goes before the name.
  bool transposed = false;
  // A fused parameter is stored as several tensors. In the name of each, `fused` gives way to the part's word.
  const char* fused = "";
  std::vector<std::pair<const char*, i64>> parts = {};  // Each has that many of the rows, or of a vector's elements.

  std::string name_of_part(std::string name, const char* word) const {
    return name.replace(name.find(fused), std::string_view(fused).size(), word);
  }
};

struct Parameter {
  std::string name;
  i64 rows, cols;  // A vector, such as a bias, has one row.
  Init init;
  bool decayed = false;      // Does weight decay apply?
  i64 padded_rows = rows;    // The matrix may be stored with extra rows of zeros.
  bool overwritten = false;  // The backward pass writes its gradient, where for other parameters it adds to it.
  bool is_matrix = false;
  StoredForm stored = {};

  // Layout fills these in. Neither depends on the number of ranks.
  i64 offset = 0;  // Where it starts in its unit.
  i64 id = 0;      // Its place among all parameters, which selects its random numbers.

  i64 size() const { return rows * cols; }
  Tensor view(const Tensor& unit) const { return unit ? unit.view(offset, padded_rows, cols) : Tensor{}; }
};

// The elements from `begin` up to, but not including, `end`.
struct Range {
  i64 begin, end;
  i64 size() const { return end - begin; }
};

// `count` elements of a parameter, from its element `first` on.
struct Piece {
  const Parameter* parameter;
  i64 first, count;
  i64 unit = 0;

  Range in_unit() const { return {parameter->offset + first, parameter->offset + first + count}; }
  // The same elements in pieces of 64 MB or less as floats, so that the host never holds a large table whole.
  std::vector<Piece> in_parts() const;
};

struct Unit {
  std::vector<Parameter> parameters;
  bool resident = false;  // A resident unit is needed throughout a pass, so it has buffers of its own.
  bool frozen = false;    // A frozen unit is not trained. It has weights, but no gradient and no optimizer state.
  i64 decayed = 0;        // The parameters with weight decay are placed first, and end here.
  i64 size = 0;           // In elements, with all padding.
  // A frozen unit may be held in fewer bytes, as quantized.h does it. Then `size` is that of the packed form,
  // which is all that the engine sees, and the parameters have their places in an array of this size.
  i64 widened_size = 0;
  std::vector<Range> unwritten = {};  // All of it that lies outside the parameters that are `overwritten`.
};

struct Layout {
  Layout(std::vector<Unit> unplaced, i64 rank_count);

  // One of `count` equal slices of a unit. The count must divide the number of ranks.
  Range slice(i64 unit, i64 index, i64 count) const {
    const i64 share = units[unit].size / count;
    return {index * share, (index + 1) * share};
  }
  i64 unit_count() const { return std::ssize(units); }

  // The pieces of parameters that a rank owns, without padding, in the trained units or else in the frozen ones.
  // With no rank, those units' parameters whole.
  std::vector<Piece> pieces(i64 rank = -1, bool frozen = false) const;
  // The same for any range of one unit.
  std::vector<Piece> pieces_in(i64 unit, Range range) const;

  std::vector<Unit> units;
  i64 ranks;
  std::vector<i64> trained;                    // The units that are not frozen.
  i64 parameter_count = 0, trained_count = 0;  // In elements, without padding.
};
