// train_gpt trains GPT-2 with FSDP, to the same bits in every stage and on any number of ranks.
//
// Start reading here. Every rank runs this same program, from the top, and one training step goes
//   src/trainer.cpp    rounds of micro-batches, then the norm, then the update
//   src/model.cpp      forward and backward, borrowing each block's weights from
//   src/fsdp.cpp       the engine, which gathers weights and reduce-scatters gradients
//   src/optimizer.cpp  AdamW on this rank's slice
// docs/how-it-works.md follows the same path.
#include <chrono>
#include <iostream>

#include "src/cli/plan_report.h"
#include "src/cli/run_folder.h"
#include "src/cli/same_start.h"
#include "src/cli/saver.h"
#include "src/cli/trace.h"
#include "src/comm/job.h"
#include "src/data/vocabulary.h"
#include "src/sampler.h"
#include "src/signals.h"
#include "src/store/hugging_face.h"

namespace {

struct Run {
  const CommandLine& line;
  const Setup& setup;
  const Vocabulary& vocabulary;
  Timeline& timeline;
  Trainer& trainer;
  Log& log;
  const Settings& settings = setup.settings;
  Saver saver{trainer, setup, log};
  i64 step = setup.start_step();  // The last one that is complete.

  void evaluate() {
    const auto is_due = [&](i64 every) { return step == settings.steps || (every > 0 && step % every == 0); };
    if (setup.val_batches > 0 && is_due(settings.val_every)) {
      log.validation(step, trainer.validate(Loader(setup.val_data, settings, false), setup.val_batches));
    }
    if (settings.generate > 0 && is_due(step > 0 ? settings.sample_every : 0)) {
      const std::vector<int> tokens = sample(trainer, vocabulary.start());
      log.sample(step, tokens, vocabulary.decode(tokens));
    }
  }

  // A file that goes bad ends the run, but the steps so far are good.
  [[noreturn]] void save_and_fail(const Error& error) {
    if (!error.agreed || step == setup.start_step()) throw Error(error);
    if (const std::optional<Error> failure = saver.try_save(step)) log.warn(failure->what());
    throw Error(error);
  }

  void train(Group& world) {
    const Loader data(setup.train_data, settings, !settings.no_shuffle && !settings.overfit);
    if (!setup.resumed) evaluate();
    for (int skipped = 0; step < settings.last_step();) {
      world.set_step(step + 1);
      const auto start = std::chrono::steady_clock::now();
      timeline.begin_step(is_traced(settings, setup.start_step(), step + 1));
      const StepResult result = trainer.step(step + 1, data);
      timeline.end_step();
      if (result.failure) save_and_fail(*result.failure);
      log.step(++step, result, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());

      skipped = result.updated ? 0 : skipped + 1;
      if (skipped == 3)
        throw agreed(Error(
            "three steps in a row were not finite, so the run ends. Try a lower --lr, from an earlier checkpoint."));
      try {
        evaluate();
      } catch (const Error& error) {
        save_and_fail(error);
      }
      if (result.stop || step == settings.last_step()) break;
      saver.save_if_due(step);
    }
  }

  void finish() {
    // The export is tried even if the save fails: it may be all that is left of the run.
    const std::optional<Error> failure = saver.try_save(step);
    try {
      if (!settings.export_to.empty()) export_model(trainer, settings.export_to);
    } catch (const Error& error) {
      if (!failure || !error.agreed) throw;
    }
    if (failure) throw Error(*failure);
    if (!settings.trace.empty()) write_trace(trainer.comm.host(), timeline, settings.trace);
    log.end(step, trainer, weights_hash(trainer), timeline.seconds_waited());
    if (!settings.export_to.empty()) log.say(cat("Exported to ", settings.export_to, "."));
    if (step >= settings.steps) return;
    log.say(settings.checkpoint_every == 0
                ? "Stopped. Nothing was saved, because of --checkpoint-every 0."
                : cat("Stopped and saved. To continue:\n  ", resume_command(line, settings, trainer.comm.size())));
  }
};

void start(Job& job, int argc, char** argv) {
  Group& world = job.world;
  const auto print = [&](const std::string& text) { std::cout << (world.is_leader() ? text : "") << std::flush; };

  CommandLine line;
  world.agree([&] { line = parse_command_line(argc, argv); });
  world.set_timeout(line.settings.timeout);
  require_same_command(world, line.settings);
  if (!line.reply.empty()) return print(line.reply);
  if (line.settings.plan) {
    const Settings settings = Setup(world, line).settings;
    return print(describe_plan(settings, settings.plan_ranks == unset ? world.size() : settings.plan_ranks));
  }

  RunFolder folder(world, line.settings);
  const Setup setup(world, line);
  Backend backend(world, setup.settings, setup.placement);
  std::optional<Vocabulary> vocabulary;
  world.agree([&] {
    vocabulary.emplace(setup.settings);
    if (const std::string problem = diagnose(setup.settings, world.size(), backend.budget()); !problem.empty())
      throw Error(problem);
  });
  folder.prepare(setup);

  std::optional<Trainer> trainer;
  world.agree([&] { trainer.emplace(backend.device(), backend.comm(), setup.settings); });
  abort_on_lone_error(world, [&] {
    setup.load_start(*trainer);
    Log log(backend.comm().host(), setup);
    log.start(*trainer, backend);

    job.error_status = 1;
    Run run{line, setup, *vocabulary, backend.device(), *trainer, log};
    run.train(world);
    run.finish();
  });
}

}  // namespace

int main(int argc, char** argv) {
  catch_signals();
  return run_job("train_gpt", [&](Job& job) { start(job, argc, argv); });
}
