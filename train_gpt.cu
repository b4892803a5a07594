// train_gpt trains transformers with FSDP, to the same bits in every stage and on any number of ranks.
//
// Start reading here. mpirun starts N copies of this program, the ranks, and each runs it from the top. `run` builds
// a rank's parts, and `train` is the loop. From there, one training step goes down through
//
//   src/train/trainer.cpp   the step: rounds of micro-batches, then the gradient's norm, then the update
//   src/model/model.cpp     forward and backward over the blocks, borrowing each block's weights just in time
//   src/model/gpt2.cpp      what happens inside a block (or llama.cpp, beside it)
//   src/fsdp/fsdp.cpp       the engine, which gathers the weights and reduce-scatters the gradients
//   src/fsdp/optimizer.h    AdamW on this rank's slice
//
// docs/how-it-works.md follows the same path.
#include "src/base/signals.h"
#include "src/cli/run_folder.h"
#include "src/cli/saver.h"
#include "src/comm/job.h"
#include "src/train/sampler.h"

namespace {

// What happens between two steps: validation, sampling and saving, each if it is due. Returns false if the run ends
// here.
bool between_steps(Trainer& trainer, const Settings& settings, const Data& data, Log& log, Saver& saver, i64 step,
                   bool stop) {
  const auto is_due = [&](i64 every) { return step == settings.optimizer.steps || (every > 0 && step % every == 0); };
  stop = stop || step >= settings.last_step();
  if (data.val_batches > 0 && is_due(settings.output.val_every)) {
    try {
      log.validation(step, trainer.validate(Loader(data.val, settings.data, settings.model.vocab), data.val_batches));
    } catch (const Error& error) {
      saver.save_and_throw(step, error);
    }
  }
  if (stop) saver.try_save(step);  // A sample can take long, so the last save does not wait for it.
  if (settings.sampling.generate > 0 && is_due(step > 0 ? settings.sampling.every : 0)) {
    const std::vector<int> tokens = sample(trainer, settings.sampling, data.vocabulary->start());
    if (!tokens.empty()) log.sample(step, tokens, data.vocabulary->decode(tokens));
    stop = stop || std::ssize(tokens) < settings.sampling.generate;  // A signal has cut it short.
  }
  if (!stop && step > 0) saver.save_if_due(step);
  return !stop;
}

// Trains on from `step`, which is the number of steps that are complete, and returns the last step that it completed.
i64 train(Trainer& trainer, const Settings& settings, const Data& data, Log& log, Saver& saver, i64 step) {
  const bool in_order = settings.data.no_shuffle || settings.data.overfit;
  const Loader loader(data.train, settings.data, settings.model.vocab,
                      in_order ? std::nullopt : std::optional(settings.seed));

  for (int skipped = 0; step < settings.last_step();) {
    log.begin_step(step + 1);
    const StepResult result = trainer.step(step + 1, loader);
    log.end_step(step + 1, result);
    if (result.failure) saver.save_and_throw(step, *result.failure);
    ++step;

    // All ranks have the same result, so they all take the same way out of this loop.
    skipped = result.usable ? 0 : skipped + 1;
    if (skipped == 3) {
      throw agreed(Error(
          "three steps in a row were not finite, so the run ends. Try a lower --lr, from an earlier checkpoint."));
    }
    if (!between_steps(trainer, settings, data, log, saver, step, result.stop)) break;
  }
  return step;
}

void run(Job& job, const CommandLine& line) {
  Group& world = job.world;

  // The settings. Each of these parts completes them with what it finds.
  Settings settings = line.settings;
  Notices notices = line.notices;
  RunFolder folder(world, settings);                                // Locks --out.
  const Origin origin(world, line, settings, notices);              // A size, a pretrained model or a checkpoint.
  const Placement placement = place_ranks(world, settings.device);  // A GPU for each rank, or a share of the cores.
  const Data data(world, origin, settings, notices);

  // The device, and the connection to the other ranks' devices.
  Backend backend(world, settings, placement);
  backend.require_room(settings);
  backend.settle_kernels(settings);
  folder.prepare(settings, origin, data);

  // The trainer: this rank's memory, the sharding engine and the model.
  Trainer trainer(backend.device(), backend.comm(), settings);
  try {
    origin.load(trainer.fsdp, placement.threads);
    Log log(trainer, backend, settings, origin);
    Saver saver(trainer.fsdp, settings, origin, data, log);
    log.start(backend, placement, data, notices);

    job.error_status = 1;
    if (!origin.resumed) between_steps(trainer, settings, data, log, saver, 0, false);
    saver.finish(train(trainer, settings, data, log, saver, origin.step()), line);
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
    if (line.accept(job.world)) line.settings.plan ? print_plan(job.world, line) : run(job, line);
    return job.succeed();
  } catch (const std::exception& error) {
    return job.fail(error);
  }
}
