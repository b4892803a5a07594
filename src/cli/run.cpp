#include "src/cli/run.h"

#include <iostream>

#include "src/cli/plan_report.h"
#include "src/cli/run_folder.h"
#include "src/cli/same_start.h"
#include "src/cli/trace.h"
#include "src/store/hugging_face.h"

namespace {

void finish(const Run& run, const CommandLine& line, i64 step) {
  const Settings& settings = run.setup.settings;
  // The export is tried even if the save fails: it may be all that is left of the run.
  const std::optional<Error> failure = run.saver.try_save(step);
  try {
    if (!settings.export_to.empty()) export_model(run.trainer, settings.export_to);
  } catch (const Error& error) {
    if (!failure || !error.agreed) throw;
  }
  if (failure) throw Error(*failure);
  if (!settings.trace.empty()) write_trace(run.trainer.comm.host(), run.timeline, settings.trace);
  run.log.end(step, run.trainer, weights_hash(run.trainer), run.timeline.seconds_waited());
  if (!settings.export_to.empty()) run.log.say(cat("Exported to ", settings.export_to, "."));
  if (step >= settings.steps) return;
  run.log.say(settings.checkpoint_every == 0
                  ? "Stopped. Nothing was saved, because of --checkpoint-every 0."
                  : cat("Stopped and saved. To continue:\n  ", resume_command(line, settings, run.world.size())));
}

}  // namespace

void with_run(Job& job, int argc, char** argv, i64 (*train)(const Run&)) {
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
    const std::string problem = diagnose(setup.settings, world.size(), backend.budget());
    if (!problem.empty()) throw Error(problem);
  });
  folder.prepare(setup);

  std::optional<Trainer> trainer;
  world.agree([&] { trainer.emplace(backend.device(), backend.comm(), setup.settings); });
  abort_on_lone_error(world, [&] {
    setup.load_start(*trainer);
    Log log(backend.comm().host(), setup);
    log.start(*trainer, backend);

    job.error_status = 1;
    Saver saver(*trainer, setup, log);
    const Run run{setup, *vocabulary, world, backend.device(), *trainer, saver, log};
    finish(run, line, train(run));
  });
}
