// AdamW with global-norm clipping, on whatever part of the model this rank updates.
// It works element by element, so a slice needs nothing from other ranks but one number: the norm.
#pragma once

#include "src/fsdp.h"

// Steps count from 1.
double learning_rate(const Settings& settings, i64 step);

// Adds this rank's share of the squared gradient norm to the totals, on the communication stream, where
// the gradients are summed.
void add_gradient_squares(Device& device, const Fsdp& fsdp, Totals* totals);

// Updates the weights, given totals that are summed over all ranks. If those are not usable, nothing changes.
void update_weights(Device& device, Fsdp& fsdp, const Settings& settings, const Memory& memory, i64 step);
