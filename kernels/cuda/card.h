// All that the form of cuDNN's attention may depend on, besides its shape. This header needs no CUDA toolkit.
#pragma once

#include "kernels/tensor.h"

struct CardKind {
  int capability = 0;     // As in 90 for 9.0. It is 0 in a plan that has no card to ask.
  i64 cudnn_version = 0;  // As in 91900 for 9.19.0.
  // The most that one call may store of the (T, T) matrices. Only tests change it, to reach every form at small sizes.
  i64 most_stored_bytes = i64{4} << 30;
};
