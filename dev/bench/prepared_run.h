// For the programs in dev/ that take train_gpt's flags and look inside real steps: a rank that is ready to train.
#pragma once

#include "src/comm/job.h"
#include "src/setup/run.h"
#include "src/train/backend.h"
#include "src/train/trainer.h"

// The kernels are settled before the trainer takes its memory.
inline Backend& settled(Backend& backend, const Settings& settings) {
  backend.settle_kernels(settings);
  return backend;
}

struct PreparedRun {
  PreparedRun(Group& world, const CommandLine& line)
      : run(resolve(world, line, "")),
        backend(world, settings, run.placement),
        trainer(settled(backend, settings).device(), backend.comm(), settings) {
    load_weights(trainer.fsdp, run);
  }

  const Run run;
  const Settings& settings = run.settings;
  const Loader loader = run.training_order();
  Backend backend;
  Trainer trainer;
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
