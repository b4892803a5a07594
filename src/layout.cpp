#include "src/layout.h"

#include <algorithm>

Layout::Layout(std::vector<Unit> unplaced, i64 rank_count) : units(std::move(unplaced)), ranks(rank_count) {
  i64 next_id = 0;
  for (Unit& unit : units) {
    for (Parameter& parameter : unit.parameters) {
      parameter.id = next_id++;
      parameter_count += parameter.size();
    }
    for (const bool decayed : {true, false}) {
      for (Parameter& parameter : unit.parameters) {
        if (parameter.decayed != decayed) continue;
        parameter.offset = unit.size;
        unit.size += round_up(parameter.padded_rows * parameter.cols, chunk_size);
      }
      if (decayed) unit.decayed = unit.size;
    }
    unit.size = round_up(unit.size, ranks * chunk_size);
  }
}

std::vector<Piece> Unit::pieces(Range range) const {
  std::vector<Piece> found;
  for (const Parameter& parameter : parameters) {
    const i64 first = std::max<i64>(range.begin - parameter.offset, 0);
    const i64 end = std::min(range.end - parameter.offset, parameter.size());
    if (first < end) found.push_back({&parameter, first, end - first});
  }
  return found;
}
