// Frozen units in 4 bits (--quantize nf4), as in QLoRA. A first reading can skip this file.
//
// A unit's matrices come first, since they are the parameters that have weight decay. Those are packed as nf4.h says,
// and the rest stays as it is:
//
//   widened   | matrix          | matrix          | norms, biases |
//   packed    | blocks | norms, biases |
//
// The engine slices and gathers the packed bytes as it would any unit's. They are widened into one buffer, just before
// the model computes with them.
#pragma once

#include "src/fsdp/state.h"

// Names a matrix whose rows are not whole blocks, if there is one.
std::string unquantizable_in(const Unit& unit);

// Turns a placed unit into one that is held packed, in an array of that type.
void make_quantized(Unit& unit, Type type, i64 ranks);

// Fills a range of the packed array. It reads only the weights that go into that range.
void load_quantized(Fsdp& fsdp, i64 unit, Range range, const Source& source);

// Acquires a unit, and returns its weights as the model needs them. They are valid until `buffer` is used again.
Tensor acquire_widened(Fsdp& fsdp, i64 unit, const Tensor& buffer);
