#include "src/run/finish.h"

#include "src/fsdp/optimizer.h"
#include "src/run/header.h"

namespace {

// The checkpoint to which a diverged run can go back is one of its own, or else the one that it branched from.
std::optional<Checkpoint> find_last_good(const Session& session) {
  const Run& run = session.run;
  if (const std::optional<i64> step = last_good_checkpoint(session.saver.checkpoints, session.watch.history()))
    return read_if_complete(run.settings.output.folder, *step);
  const Arguments& first = run.past.record.arguments;
  std::optional<Checkpoint> source;
  if (first.contains("resume-from")) source = read_if_complete(first.at("resume-from"));
  if (run.past.is_branch) source = *run.model.checkpoint;
  const bool is_sound = source && source->manifest.status.value_or(Status{}).health == Health::sound;
  return is_sound ? source : std::nullopt;
}

// The command branches off at the last good checkpoint. Its rate is a tenth of the highest that this run had reached by
// then, or the checkpoint's own if that is lower, as it is when a resume raised the rate.
std::string rollback_advice(const Session& session, const CommandLine& line) {
  const Settings& settings = session.run.settings;
  const OptimizerConfig& optimizer = settings.optimizer;
  const std::optional<Checkpoint> good = find_last_good(session);
  if (!good) {
    return "There is no checkpoint from before that. Start again with another --out, and a lower --lr or a longer "
           "--warmup.";
  }

  const i64 back_to = good->manifest.step;
  const double reached = back_to < optimizer.warmup ? learning_rate(optimizer, back_to + 1) : optimizer.lr;
  const double rate = std::min(reached / 10, good->manifest.settings.value("lr", reached));
  const fs::path run = fs::path(settings.output.folder) / "";
  fs::path out = cat(run.parent_path().string(), "-again");
  if (run.parent_path().filename().string().starts_with('.')) out = run / "again";  // The folder is "." or "..".
  while (is_there(out)) out += "-again";
  return cat("The checkpoint of step ", back_to, " is from before that. To go back to it, with a lower rate:\n  ",
             launch_command(line, settings, session.trainer.comm.size(),
                            cat("--resume-from ", shell_word(good->folder), " --out ", shell_word(out), " --steps ",
                                optimizer.steps, " --lr ", std::setprecision(2), rate)));
}

// Among the checkpoints and the present weights, the step with the lowest loss on the latest validation data.
i64 best_step(Session& session, const Status& status) {
  if (session.validations.empty()) return session.step;
  return std::stoll(session.trainer.comm.host().ask_leader([&] {
    const auto& [latest_step, latest] = *session.validations.rbegin();
    Summaries all = session.saver.checkpoints;
    if (latest_step == session.step)
      all.insert(all.begin(), {.step = session.step, .health = status.health, .validation = latest});
    const auto best = best_checkpoints(all);
    return cat(best.contains(latest.scored_on) ? best.at(latest.scored_on).step : session.step);
  }));
}

// For --export-best. This puts the best step's weights into the engine. A damaged checkpoint gives way to the next
// best.
Candidate load_best_weights(Session& session, Status status) {
  const Validations& losses = session.validations;
  Group& group = session.trainer.comm.host();
  const i64 best = best_step(session, status);
  const fs::path folder = checkpoint_folder(session.run.settings.output.folder, best);
  // A validation that a signal has cut short might have found a better step.
  if (session.run.has_validation_loss() && session.run.validates_at(session.step) && !losses.contains(session.step))
    status.finished = false;
  if (best != session.step) {
    Checkpoint checkpoint;
    if (const std::optional<Error> error = agreed_error_of([&] { checkpoint = open_checkpoint(group, folder); })) {
      if (!error->is_damage) throw Error(*error);
      session.log.warn(cat("the best checkpoint is damaged, so the next best is exported: ", error->what()));
      group.on_leader([&] { set_aside(folder); });
      std::erase_if(session.saver.checkpoints, [&](const CheckpointSummary& one) { return one.step == best; });
      return load_best_weights(session, status);
    }
    group.agree([&] { load_state(session.trainer.fsdp, State::master, checkpoint.source(State::master)); });
    status = {.run = status.run, .step = best, .finished = status.finished, .health = Health::sound};
  }
  // An older release exported the best epoch by another run's name, so such a run cannot tell its own export.
  if (best == 0 || !losses.contains(0) || session.run.found.began_in_older_release) return {status};
  const bool is_comparable = losses.contains(best) && losses.at(best).scored_on == losses.at(0).scored_on;
  return {status, !is_comparable || losses.at(best).loss >= losses.at(0).loss};
}

std::string advice_to_continue(const Session& session, const CommandLine& line) {
  const Settings& settings = session.run.settings;
  if (session.step != session.saver.saved_step)
    return "Stopped. This step was not saved, because of --checkpoint-every 0.";
  const std::string resume = cat("--out ", shell_word(settings.output.folder), " --resume");
  return cat("Stopped and saved. To continue:\n  ",
             launch_command(line, settings, session.trainer.comm.size(), resume));
}

}  // namespace

void finish(Session& session, std::list<Export>& exports, const CommandLine& line,
            const std::optional<Error>& failure) {
  const Run& run = session.run;
  const Settings& settings = run.settings;
  const Fsdp& fsdp = session.trainer.fsdp;
  const i64 step = session.step;
  const bool has_trained = step > run.past.step();
  if (failure && !has_trained) throw Error(*failure);

  // Any one output may be all that is left of the run, so each is tried, whatever has failed before it.
  std::string errors = failure ? failure->what() : "";
  const auto attempt = [&](const std::function<void()>& work) {
    const std::optional<Error> error = agreed_error_of(work);
    if (error) errors += cat(errors.empty() ? "" : " ", error->what());
  };

  // A sample can take long, so the save comes first.
  session.saver.wait();
  const bool wants_save = settings.output.checkpoint_every > 0 || run.saves_at(step);
  if (wants_save && step != session.saver.saved_step && !session.saver.has_given_up())
    attempt([&] { session.save(true); });
  session.saver.release_copy();  // The export can use the memory.
  if (errors.empty() && run.samples_at(step) && (has_trained || !run.past.resumed)) session.sample();
  const bool is_complete = errors.empty();
  const Status status = session.status();
  const std::string weights_hash = hash_state(fsdp, {State::master});
  const std::string state_hash = hash_state(fsdp, {State::master, State::mean, State::variance});

  const bool has_diverged = status.health == Health::diverged && settings.optimizer.steps > 0;
  Messages outcomes;
  if (!has_diverged) {
    attempt([&] {
      const Candidate candidate = settings.output.export_best ? load_best_weights(session, status) : Candidate{status};
      for (Export& one : exports) attempt([&] { outcomes.push_back(one.write(fsdp, candidate, session.base)); });
    });
    if (const i64 best = best_step(session, status); best != step)
      outcomes.push_back(
          cat(checkpoint_folder(settings.output.folder, best).string(), " has the lowest validation loss."));
  }

  if (is_demonstration(run) && step == settings.optimizer.steps && status.health == Health::sound)
    session.log.say(explain_demonstration(session.last_loss));
  if (is_complete || has_diverged) attempt([&] { session.log.end(step, weights_hash, state_hash); });
  for (const std::string& outcome : outcomes) session.log.say(outcome);
  if (has_diverged) {
    errors += cat(errors.empty() ? "" : " ", "the run has diverged: at step ", step, ", ", session.watch.evidence(),
                  ". ", exports.empty() ? "" : "Nothing was exported. ",
                  fsdp.comm.host().ask_leader([&] { return rollback_advice(session, line); }));
  }
  if (!errors.empty()) throw agreed(Error(errors));
  if (step < settings.optimizer.steps) session.log.say(advice_to_continue(session, line));
}
