// For tests that every rank of a job runs together. mpi_main.cpp starts them.
#pragma once

#include <gtest/gtest.h>

#include "dev/tests/reference/trial.h"

Group& world();

// awkward_settings, on the device that TEST_DEVICE names (cpu if it is not set).
Settings test_settings();

// A backend whose staging memory is large enough for `settings` in any stage and precision.
inline Backend open_backend(Group& group, Settings settings) {
  settings.sharding.stage = 0;
  settings.sharding.precision = Precision::fp32;
  return {group, settings, place_ranks(group, settings.device)};
}

constexpr Precision precisions[] = {Precision::fp32, Precision::bf16, Precision::bf16_lean};

inline std::string label(const Settings& s, const Group& group) {
  return cat("stage ", s.sharding.stage, ", precision ", static_cast<int>(s.sharding.precision), ", reduce ",
             static_cast<int>(s.sharding.reduce), ", ranks ", group.size());
}

inline std::ostream& operator<<(std::ostream& out, const History& history) {
  return out << std::setprecision(17) << "last loss " << history.losses.back() << ", last norm " << history.norms.back()
             << ", validation " << history.validation_loss << ", hash " << history.weights_hash;
}
