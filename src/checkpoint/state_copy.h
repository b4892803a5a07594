// A copy, in host memory, of the state that this rank writes to a checkpoint. Training goes on to change the state
// itself, while a thread writes the copy. On a GPU the memory is pinned, so that the copy runs at the speed of the bus.
#pragma once

#include <map>

#include "src/fsdp/state.h"

// There is room for three floats an element, even where the weights are bf16.
i64 state_copy_bytes(const Layout& layout, int rank);

class StateCopy {
 public:
  // This is collective. Unless every rank has `spare_bytes` enough for its copy, and is given them, no rank keeps any.
  StateCopy(const Fsdp& fsdp, i64 spare_bytes);

  void release() { memory_.reset(); }
  bool is_reserved() const { return memory_ != nullptr; }
  i64 bytes() const { return state_copy_bytes(fsdp_.layout, fsdp_.comm.rank()); }

  // Returns once the copy holds the present state.
  void take();
  // The piece must lie inside one of this rank's. Any thread may call this, since it does not use the device.
  std::vector<float> read(State state, const Piece& piece) const;

 private:
  // This rank's piece of one parameter, as one of the three states has it.
  struct Part {
    i64 first;
    Tensor values;
  };

  const Fsdp& fsdp_;
  Allocation memory_{nullptr, nullptr};
  std::map<std::pair<const Parameter*, State>, Part> parts_;
};
