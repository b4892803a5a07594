// For tests that every rank of a job runs together. mpi_main.cpp starts them.
#pragma once

#include <gtest/gtest.h>

#include "dev/tests/reference/trial.h"
#include "src/fsdp/optimizer.h"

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

// Feeds the engine a step whose micro-batch j has the gradient value(j) in every parameter. Returns the norm.
inline double reduce_constants(Trainer& trainer, const std::function<float(i64)>& value) {
  const i64 G = trainer.config.data.micro_batches();
  for (i64 i = 0; i < trainer.memory.batches.rows; ++i) {
    const Round round = trainer.fsdp.round(1, G, i);
    trainer.fsdp.begin_round(round);
    for (i64 unit = 0; unit < trainer.layout.unit_count(); ++unit) {
      const Tensor gradient = trainer.fsdp.acquire_gradient(unit);
      trainer.device.fill(gradient, 0);
      for (const Parameter& p : trainer.layout.units[unit].parameters) {
        upload_floats(trainer.device, gradient.slice(p.offset, p.size()),
                      std::vector<float>(p.size(), round.is_idle ? NAN : value(round.mine)));
      }
      trainer.fsdp.reduce_gradient(unit);
    }
  }
  trainer.device.fill(trainer.memory.totals, 0, Stream::comm);
  add_gradient_squares(trainer.fsdp, trainer.memory.totals.as<Totals>());
  trainer.comm.all_reduce(trainer.memory.totals);
  trainer.comm.host();
  StepTotals totals{};
  trainer.device.download(&totals, trainer.memory.totals);
  return std::sqrt(totals.squares.value());
}

inline std::ostream& operator<<(std::ostream& out, const History& history) {
  return out << std::setprecision(17) << "last loss " << history.losses.back() << ", last norm " << history.norms.back()
             << ", validation " << history.validation_loss << ", hash " << history.weights_hash;
}
