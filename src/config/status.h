// The status of a set of weights: which run trained them, how far, and how well. Checkpoints and exports record it, and
// it decides what may replace what.
#pragma once

#include "src/base/json.h"

// Spiking weights have a loss that is far too high, but not yet for long enough to call it a divergence.
enum class Health { sound, spiking, diverged };
NLOHMANN_JSON_SERIALIZE_ENUM(Health,
                             {{Health::sound, "sound"}, {Health::spiking, "doubtful"}, {Health::diverged, "diverged"}})

struct Status {
  std::string run;  // The run's random id. It is empty if that is not known.
  i64 step = 0;
  bool finished = true;
  Health health = Health::sound;

  bool is_final() const { return finished && health == Health::sound; }
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Status, run, step, finished, health)
