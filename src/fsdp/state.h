// The engine's lasting state as the host sees it: pieces of named parameters, in fp32. Initial weights, checkpoints
// and Hugging Face folders all pass through here a piece at a time, so no rank ever holds the whole model.
#pragma once

#include <algorithm>

#include "src/fsdp/fsdp.h"

// `master` is the most exact copy of the weights that the precision keeps. The others are AdamW's moments.
enum class State { master, mean, variance };
Tensor pick(const UnitState& held, State state);

// A source writes the values of any piece that it is asked for.
using Source = std::function<void(const Piece& piece, std::span<float> values)>;

// Each initial value depends on the seed, the parameter and the element alone, so a rank can make just its own part.
Source random_weights(i64 seed, int threads);

// Fills the part of the state that this rank does not gather, in the trained units or else in the frozen ones.
void load_state(Fsdp& fsdp, State state, const Source& source, bool frozen = false);

// The range must lie inside what this rank updates.
std::vector<float> read_state(const Fsdp& fsdp, State state, i64 unit, Range range);

// The hash of some weights is the sum of their pieces' hashes, however they are cut into whole chunks.
u64 hash_piece(const Piece& piece, State state, std::span<const float> values);

// Of the trained units. All ranks must call this, and all get the same hash, whatever their number and the stage.
std::string hash_state(const Fsdp& fsdp, std::initializer_list<State> states);

// Throws if a value is infinite or NaN. Such state is never stored, and never trained from.
inline void require_finite(std::span<const float> values, const std::string& what) {
  if (std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) return;
  throw Error(what, " holds values that are not finite.");
}
