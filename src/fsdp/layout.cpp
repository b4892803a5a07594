#include "src/fsdp/layout.h"

#include <algorithm>

std::vector<Piece> Piece::in_parts() const {
  constexpr i64 most = 1 << 24;
  std::vector<Piece> parts;
  for (i64 done = 0; done < count; done += most)
    parts.push_back({parameter, first + done, std::min(most, count - done), unit});
  return parts;
}

Layout::Layout(std::vector<Unit> unplaced, i64 rank_count) : units(std::move(unplaced)), ranks(rank_count) {
  i64 next_id = 0;
  for (Unit& unit : units) {
    for (Parameter& parameter : unit.parameters) {
      parameter.id = next_id++;
      parameter_count += parameter.size();
      if (!unit.frozen) trained_count += parameter.size();
    }
    i64 written = 0;  // Where the latest overwritten parameter ends.
    // With the decayed parameters first, the optimizer needs only one boundary to tell them from the rest.
    for (const bool decayed : {true, false}) {
      for (Parameter& parameter : unit.parameters) {
        if (parameter.decayed != decayed) continue;
        parameter.offset = unit.size;
        unit.size += round_up(parameter.padded_rows * parameter.cols, chunk_size);
        if (!parameter.overwritten) continue;
        if (written < parameter.offset) unit.unwritten.push_back({written, parameter.offset});
        written = parameter.offset + parameter.padded_rows * parameter.cols;
      }
      if (decayed) unit.decayed = unit.size;
    }
    unit.size = round_up(unit.size, ranks * chunk_size);
    if (written < unit.size) unit.unwritten.push_back({written, unit.size});
  }
  for (i64 unit = 0; unit < unit_count(); ++unit) {
    if (!units[unit].frozen) trained.push_back(unit);
  }
}

std::vector<Piece> Layout::pieces(i64 rank, bool frozen) const {
  std::vector<Piece> found;
  for (i64 unit = 0; unit < unit_count(); ++unit) {
    if (units[unit].frozen != frozen) continue;
    for (const Piece& piece : pieces_in(unit, rank < 0 ? Range{0, INT64_MAX} : slice(unit, rank, ranks)))
      found.push_back(piece);
  }
  return found;
}

std::vector<Piece> Layout::pieces_in(i64 unit, Range range) const {
  std::vector<Piece> found;
  for (const Parameter& parameter : units[unit].parameters) {
    const i64 first = std::max<i64>(range.begin - parameter.offset, 0);
    const i64 end = std::min(range.end - parameter.offset, parameter.size());
    if (first < end) found.push_back({&parameter, first, end - first, unit});
  }
  return found;
}
