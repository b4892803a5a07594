// What is known about a set of weights: whose they are, how far they got, and whether they are any good. Checkpoints
// and exports record it, and it decides what may replace what.
#pragma once

#include "src/base/json.h"

// Doubtful weights do badly, but not for long enough to tell a spike from a divergence.
enum class Health { sound, doubtful, diverged };
NLOHMANN_JSON_SERIALIZE_ENUM(Health,
                             {{Health::sound, "sound"}, {Health::doubtful, "doubtful"}, {Health::diverged, "diverged"}})

struct Standing {
  std::string run;  // The name that the run drew at its start. It is empty if that is not known.
  i64 step = 0;
  bool finished = true;
  Health health = Health::sound;

  bool is_final() const { return finished && health == Health::sound; }
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Standing, run, step, finished, health)

// What a run remembers of its losses, so that a resume judges them as the run would have. src/train/divergence.h uses
// it.
struct LossHistory {
  static constexpr double none = 1e300;  // JSON has no infinity.

  double average = none;                         // A moving average of the good steps' losses.
  double best = none;                            // The lowest that this average has been.
  i64 last_good_step = 0, good_step_before = 0;  // The last two whose loss was well under the bar.
  i64 calm_from = 0;                     // From this step on, the last step that was not good lies far enough back.
  i64 bad_steps = 0, skipped_steps = 0;  // How many of each there have been in a row, up to now.
  bool has_fallen = false;               // It was far worse than guessing, and has not been near its best since.
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LossHistory, average, best, last_good_step, good_step_before, calm_from, bad_steps,
                                   skipped_steps, has_fallen)
