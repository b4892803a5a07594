// Which rows go through the output head. In running text all of them do, and this does nothing. In conversations most
// rows have no target, so those that have one are gathered first, and their gradients are put back afterwards.
// Picking rows by their numbers is what an embedding does, so that operation serves for both.
#pragma once

#include "src/model/model.h"

class HeadRows {
 public:
  // The gathered rows borrow d_residual, which the backward pass writes later. Once they are gathered nothing needs
  // `normed`, so that takes their gradient.
  HeadRows(Device& device, const Activations& a, const Batch& batch)
      : in(a.normed), d_in(a.d_normed), device_(device), a_(a), batch_(batch) {
    if (!batch.head_rows) return;
    in = a.d_residual.row_range(0, batch.head_rows.size());
    d_in = a.normed.row_range(0, batch.head_rows.size());
    device.run(Embedding{.out = in, .tokens = batch.head_rows, .token_table = a.normed});
  }

  // Fills d_normed. The rows that were left out all get a row of zeros, which is put after the last of d_in.
  void return_gradient() const {
    if (!batch_.head_rows) return;
    device_.fill(a_.normed.row_range(d_in.rows, 1), 0);
    device_.run(Embedding{.out = a_.d_normed, .tokens = batch_.head_places, .token_table = a_.normed});
  }

  Tensor in, d_in;  // (rows, C): the head's input, and where its gradient goes.

 private:
  Device& device_;
  const Activations& a_;
  const Batch& batch_;
};
