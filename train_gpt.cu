// train_gpt trains GPT-2 with FSDP, to the same bits in every stage and on any number of ranks.
//
// Start reading here. Every rank runs this same program, from the top, and one training step goes
//   src/trainer.cpp    rounds of micro-batches, then the norm, then the update
//   src/model.cpp      forward and backward, borrowing each block's weights from
//   src/fsdp.cpp       the engine, which gathers weights and reduce-scatters gradients
//   src/optimizer.cpp  AdamW on this rank's slice
// docs/how-it-works.md follows the same path.
#include <chrono>

#include "src/cli/run.h"
#include "src/cli/trace.h"
#include "src/sampler.h"
#include "src/signals.h"

namespace {

void validate_and_sample(const Run& run, i64 step) {
  const Setup& setup = run.setup;
  const Settings& settings = setup.settings;
  const auto is_due = [&](i64 every) { return step == settings.steps || (every > 0 && step % every == 0); };

  if (setup.val_batches > 0 && is_due(settings.val_every)) {
    run.log.validation(step, run.trainer.validate(Loader(setup.val_data, settings, false), setup.val_batches));
  }
  if (settings.generate > 0 && is_due(step > 0 ? settings.sample_every : 0)) {
    const std::vector<int> tokens = sample(run.trainer, run.vocabulary.start());
    run.log.sample(step, tokens, run.vocabulary.decode(tokens));
  }
}

// Returns the last step that is complete.
i64 train(const Run& run) {
  const Settings& settings = run.setup.settings;
  const Loader data(run.setup.train_data, settings, !settings.no_shuffle && !settings.overfit);
  i64 step = run.setup.start_step();
  if (!run.setup.resumed) validate_and_sample(run, step);

  for (int skipped = 0; step < settings.last_step();) {
    const auto start = std::chrono::steady_clock::now();
    run.world.set_step(step + 1);
    run.timeline.begin_step(is_traced(settings, run.setup.start_step(), step + 1));
    const StepResult result = run.trainer.step(step + 1, data);
    run.timeline.end_step();
    if (result.failure) run.saver.save_and_throw(step, *result.failure);
    run.log.step(++step, result, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());

    skipped = result.updated ? 0 : skipped + 1;
    if (skipped == 3) {
      throw agreed(Error(
          "three steps in a row were not finite, so the run ends. Try a lower --lr, from an earlier checkpoint."));
    }
    try {
      validate_and_sample(run, step);
    } catch (const Error& error) {
      run.saver.save_and_throw(step, error);
    }
    if (result.stop || step == settings.last_step()) break;
    run.saver.save_if_due(step);
  }
  return step;
}

}  // namespace

int main(int argc, char** argv) {
  catch_signals();
  return run_job("train_gpt", [&](Job& job) { with_run(job, argc, argv, train); });
}
