// train_gpt trains transformers with FSDP, to the same bits in every stage and on any number of ranks.
//
// Start reading here. mpirun starts N copies of this program, the ranks, and each runs it from the top. `train` is the
// loop, and `run_job` builds the parts that it needs. From the loop, one training step goes down through
//
//   src/train/trainer.cpp   the step: gradient accumulation, then the gradient's norm, then the update
//   src/model/model.cpp     forward and backward over the blocks, borrowing each block's weights just in time
//   src/model/gpt2.cpp      what happens inside a block (or llama.cpp, beside it)
//   src/fsdp/fsdp.cpp       the engine, which gathers the weights and reduce-scatters the gradients
//   src/fsdp/optimizer.h    AdamW on this rank's slice
//
// docs/how-it-works.md follows the same path.
#include "src/base/signals.h"
#include "src/comm/job.h"
#include "src/plan/advice.h"
#include "src/run/finish.h"
#include "src/run/header.h"
#include "src/run/plan_report.h"
#include "src/run/planning_note.h"
#include "src/setup/path_checks.h"
#include "src/setup/run_folder.h"

namespace {

void train(const Run& run, Trainer& trainer, Session& session) {
  if (run.validates_first()) session.validate();

  while (!session.is_over()) {
    const i64 step = session.step + 1;
    session.log.begin_step(step);
    const StepResult result = trainer.step(step, session.loader);
    session.log.end_step(step, result);
    session.complete_step(result);

    if (run.validates_at(step)) session.validate();
    if (session.is_over()) break;  // `finish` makes the last save and the last sample.
    if (run.samples_at(step)) session.sample();
    if (run.saves_at(step)) session.save();
  }
}

void run_job(Job& job, const CommandLine& line) {
  Group& world = job.world;
  RunFolder folder(world, line);
  const Run run = resolve(world, line, folder.path());
  const Settings& settings = run.settings;

  // The device, and the connection to the other ranks' devices.
  Backend backend(world, settings, run.placement);
  const i64 spare_bytes = require_memory(backend, settings, run.placement);
  if (world.is_leader()) announce_planning(run);
  backend.settle_kernels(settings, run.makes_passes());

  // Whatever would go wrong with the outputs is found now, and not after the training.
  check_paths(world, run);
  std::list<Export> exports = open_exports(backend.comm().host(), run);
  folder.check(run);

  // The trainer: this rank's memory, the sharding engine and the model. Background saves are written from the copy.
  Trainer trainer(backend.device(), backend.comm(), settings);
  StateCopy copy(trainer.fsdp, settings.saves_in_background(run.past.step()) ? spare_bytes : 0);
  std::optional<Session> session;
  try {
    load_weights(trainer.fsdp, run);
    Messages messages;
    session.emplace(run, folder.begin(run, messages), trainer, copy, computed_on(run, backend));
    log_header(session->log, run, backend, world.size(), copy, messages);

    job.error_status = 1;
    const std::optional<Error> failure = agreed_error_of([&] { train(run, trainer, *session); });
    finish(*session, exports, line, failure);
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
      run_job(job, line);
    }
    return job.succeed();
  } catch (const std::exception& error) {
    return job.fail(error);
  }
}
