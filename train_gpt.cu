// train_gpt trains transformers with FSDP, to the same bits in every stage and on any number of ranks.
//
// Start reading here. mpirun starts N copies of this program, the ranks, and each runs it from the top. `train` is the
// loop, and `run` builds the parts that it needs. From the loop, one training step goes down through
//
//   src/train/trainer.cpp   the step: rounds of micro-batches, then the gradient's norm, then the update
//   src/model/model.cpp     forward and backward over the blocks, borrowing each block's weights just in time
//   src/model/gpt2.cpp      what happens inside a block (or llama.cpp, beside it)
//   src/fsdp/fsdp.cpp       the engine, which gathers the weights and reduce-scatters the gradients
//   src/fsdp/optimizer.h    AdamW on this rank's slice
//
// docs/how-it-works.md follows the same path.
#include "src/base/signals.h"
#include "src/comm/job.h"
#include "src/report/plan_report.h"
#include "src/run/between_steps.h"
#include "src/start/defaults.h"
#include "src/start/run_folder.h"

namespace {

// `step` is the number of steps that are complete: at the start, and in the result.
i64 train(Trainer& trainer, const Loader& loader, Log& log, BetweenSteps& between, i64 step) {
  bool goes_on = between.before_first_step();
  while (goes_on) {
    ++step;
    log.begin_step(step);
    const StepResult result = trainer.step(step, loader);
    log.end_step(step, result);
    goes_on = between.after_step(step, result);  // This validates, samples and saves, each if it is due.
  }
  return step;
}

void run(Job& job, const CommandLine& line) {
  Group& world = job.world;

  // The settings. Each of these parts completes them with what it finds.
  Settings settings = line.settings;
  Notices notices = line.notices;
  RunFolder folder(world, line, settings);                          // Locks --out.
  const Origin origin(world, line, settings, notices);              // A size, a pretrained model or a checkpoint.
  const Placement placement = place_ranks(world, settings.device);  // A GPU for each rank, or a share of the cores.
  Data data(world, origin, settings, notices);
  complete_settings(world, origin, data, settings, notices);
  data.check(world, origin, settings, notices);

  // The device, and the connection to the other ranks' devices.
  Backend backend(world, settings, placement);
  backend.require_room(settings);
  backend.settle_kernels(settings);

  // Whatever would go wrong with the outputs is found now, and not after the training.
  Exporter exporter(world, settings, origin, data);
  folder.prepare(settings, origin, data);

  // The trainer: this rank's memory, the sharding engine and the model.
  Trainer trainer(backend.device(), backend.comm(), settings);
  StateCopy copy = reserve_copy_for_saves(trainer.fsdp, backend, settings, origin, notices);
  try {
    origin.load(trainer.fsdp, placement.threads);
    const Loader loader = data.training_order(settings);
    Log log(trainer, backend, placement, settings, origin);
    BetweenSteps between(trainer, settings, origin, data, loader, copy, log);
    log.start(backend, origin, data, copy.bytes(), notices);

    job.error_status = 1;
    const i64 last_step = train(trainer, loader, log, between, origin.step());
    between.finish(last_step, exporter, line);
  } catch (const std::exception& error) {
    // This cannot wait for main. Freeing the trainer's GPU memory would wait for collectives that can no longer finish.
    job.abort_if_alone(error);
    throw;
  }
}

// Loading CUDA's libraries takes a moment before main, in which a signal would kill us. This runs before they do.
#ifdef __linux__
[[gnu::used, gnu::section(".preinit_array")]] constexpr auto before_the_libraries = hold_signals;
#endif

}  // namespace

int main(int argc, char** argv) {
  hold_signals();
  const CommandLine line(argc, argv);
  Job job(line.settings.timeout, line.trains());
  try {
    if (!line.accept(job.world)) return job.succeed();
    if (line.settings.plan) {
      print_plan(job.world, line);
    } else {
      run(job, line);
    }
    return job.succeed();
  } catch (const std::exception& error) {
    return job.fail(error);
  }
}
