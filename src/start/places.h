// Checks on where an output is to go: it may be no input, no other output, and not inside a checkpoint.
#pragma once

#include "src/start/data.h"

// Starts the message of any error with the flag that it is about.
inline void on_behalf_of(const char* flag, const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& error) {
    throw Error(flag, ": ", error.what());
  }
}

// A checkpoint is removed whole, so nothing else may be written inside one, or where one is going to be.
inline void refuse_inside_checkpoint(const fs::path& output) {
  for (fs::path path = fs::weakly_canonical(fs::absolute(output)); path.has_relative_path();
       path = path.parent_path()) {
    if (!path.filename().string().starts_with("step_0") || path.parent_path().filename() != "checkpoints") continue;
    const fs::path run = path.parent_path().parent_path();
    throw Error(output.string(), " is inside a checkpoint of the run in ", run.string(), ". To continue that run, use ",
                "--out ", shell_word(run), " --resume. Otherwise name another place.");
  }
}

inline void refuse_if_used(const fs::path& output, const std::vector<fs::path>& others) {
  for (const fs::path& other : others) {
    if (!is_same_place(output, other)) continue;
    throw Error(output.string(), " is the same as ", other.string(),
                ", which this run uses, and would be overwritten. ", "Name another place.");
  }
}

inline void refuse_if_input(const fs::path& output, const Origin& origin, const Data& data) {
  if (!is_there(output)) return;
  if (origin.pretrained) refuse_if_used(output, origin.pretrained->files);
  if (origin.adapter) refuse_if_used(output, origin.adapter->files);
  for (const Corpus* corpus : {&data.train, &data.val})
    refuse_if_used(output, {corpus->paths().begin(), corpus->paths().end()});
}
