// For the programs in dev/ that take train_gpt's flags and look inside real steps: a rank that is ready to train.
#pragma once

#include "src/comm/job.h"
#include "src/start/defaults.h"
#include "src/train/backend.h"
#include "src/train/trainer.h"

inline Data checked_data(Group& world, const Origin& origin, Settings& settings, Notices& notices) {
  Data data(world, origin, settings, notices);
  complete_settings(world, origin, data, settings, notices);
  data.check(world, origin, settings, notices);
  return data;
}

// The kernels are settled before the trainer takes its memory.
inline Backend& settled(Backend& backend, const Settings& settings) {
  backend.settle_kernels(settings);
  return backend;
}

struct PreparedRun {
  PreparedRun(Group& world, const CommandLine& line)
      : settings(line.settings),
        origin(world, line, settings, notices),
        placement(place_ranks(world, settings.device)),
        data(checked_data(world, origin, settings, notices)),
        backend(world, settings, placement),
        trainer(settled(backend, settings).device(), backend.comm(), settings),
        loader(data.train, settings.data, settings.model.vocab, settings.seed) {
    origin.load(trainer.fsdp, placement.threads);
  }

  Settings settings;
  Notices notices;
  const Origin origin;
  const Placement placement;
  const Data data;
  Backend backend;
  Trainer trainer;
  const Loader loader;
};

// The whole of such a program's main.
inline int run_tool(const CommandLine& line, void (*tool)(PreparedRun&)) {
  Job job(line.settings.timeout);
  try {
    if (line.accept(job.world)) tool(*std::make_unique<PreparedRun>(job.world, line));
    return job.succeed();
  } catch (const std::exception& error) {
    return job.fail(error);
  }
}
