// The lasting state as the host sees it: fp32 pieces of named parameters. Initial weights, checkpoints and
// Hugging Face folders all go through here a piece at a time, so no rank ever holds the whole model.
#pragma once

#include <span>

#include "src/trainer.h"

// `master` is the most exact copy of the weights that the precision keeps.
enum class State { master, mean, variance };

// Supplies the values of a piece.
using Source = std::function<void(const Piece& piece, std::span<float> values)>;

// A value depends on (seed, parameter, element) alone, so each rank can make just its own part.
Source random_weights(i64 seed, int threads);

void load_state(Trainer& trainer, State state, const Source& source);

// The range must lie in what this rank updates.
std::vector<float> read_state(Trainer& trainer, State state, i64 unit, Range range);

// The sum of every chunk's hash, keyed by its place in its parameter: the same on any number of ranks.
std::string weights_hash(Trainer& trainer);

// Throws if a value is infinite or NaN. Such state is never stored, and never trained from.
void require_finite(std::span<const float> values, const std::string& what);
