// Whether new weights may replace an export of ours. This only decides: folder.h knows whose the files are.
//
//   finished and sound          replace any, but with --export-best another run's only if they beat their own start
//   unfinished                  replace only an earlier export of the same run
//   spiking or diverged         replace nothing
#pragma once

#include "src/config/status.h"

struct Candidate {
  Status status;
  bool is_no_better =
      false;  // With --export-best: its validation loss is not known to be below that of the run's start.
};

struct Objection {
  std::string reason;       // The end of a sentence that begins with the folder.
  bool is_failure = false;  // The run has finished, and still its export is not where it was asked to be.
};

inline std::optional<Objection> objection_to(const Candidate& candidate, const Status& there, bool is_own) {
  const Status& ours = candidate.status;
  if (ours.health != Health::sound) {
    return Objection{cat("holds a model already, and the weights of step ", ours.step,
                         ours.health == Health::diverged ? " have diverged." : " are in a spike of the loss.")};
  }
  if (!is_own && !ours.finished) return Objection{"holds another run's model, and this run is unfinished."};
  if (!is_own && candidate.is_no_better)
    return Objection{"holds another run's model, and validation does not show this run to be better than its start.",
                     true};
  if (ours.finished || there.step < ours.step || (there.step == ours.step && !there.finished)) return {};
  return Objection{cat("holds this run's model of step ", there.step, ", which is ",
                       there.step > ours.step ? cat("later than step ", ours.step, ".") : "finished.")};
}
