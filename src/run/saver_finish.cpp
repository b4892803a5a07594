// The end of a run: its last save, its export, and what it tells the user to do next.
#include "src/fsdp/optimizer.h"
#include "src/run/saver.h"

// The checkpoint to which a diverged run can go back is one of its own, or else the one that it branched from.
std::optional<Checkpoint> Saver::find_refuge() const {
  const fs::path run = settings_.output.folder;
  if (const std::optional<i64> step = shelf_->refuge(watch_.history())) return glance_at(run, *step);
  const Arguments& first = origin_.record.arguments;
  std::optional<Checkpoint> source;
  if (first.contains("resume-from")) source = glance_at(first.at("resume-from"));
  if (origin_.branched) source = origin_.checkpoint;
  const bool is_sound = source && source->manifest.standing.value_or(Standing{}).health == Health::sound;
  return is_sound ? source : std::nullopt;
}

// The command branches off at the refuge. Its rate is a tenth of the highest that this run had reached by then, or the
// checkpoint's own if that is lower, as it is when a resume raised the rate.
std::string Saver::way_back(const CommandLine& line) const {
  const fs::path run = fs::path(settings_.output.folder) / "";
  const OptimizerConfig& optimizer = settings_.optimizer;
  const std::optional<Checkpoint> refuge = find_refuge();
  if (!refuge) {
    return "There is no checkpoint from before that. Start again with another --out, and a lower --lr or a longer "
           "--warmup.";
  }

  const i64 back_to = refuge->manifest.step;
  const double reached = back_to < optimizer.warmup ? learning_rate(optimizer, back_to + 1) : optimizer.lr;
  const double rate = std::min(reached / 10, refuge->manifest.settings.value("lr", reached));
  fs::path out = cat(run.parent_path().string(), "-again");
  if (run.parent_path().filename().string().starts_with('.')) out = run / "again";  // The folder is "." or "..".
  while (is_there(out)) out += "-again";
  return cat("The checkpoint of step ", back_to, " is from before that. To go back to it, with a lower rate:\n  ",
             launch_command(line, settings_, fsdp_.comm.size(),
                            cat("--resume-from ", shell_word(refuge->folder), " --out ", shell_word(out), " --steps ",
                                optimizer.steps, " --lr ", std::setprecision(2), rate)));
}

void Saver::report_end(i64 step, Health health) {
  const std::string weights_hash = hash_state(fsdp_, {State::master});
  log_.end(step, health, weights_hash, hash_state(fsdp_, {State::master, State::mean, State::variance}));
}

void Saver::finish(i64 step, Exporter& exporter, const CommandLine& line) {
  const OutputConfig& output = settings_.output;
  const Standing standing = standing_at(step);
  const std::optional<Error> failure = try_last_save(step);
  if (standing.health == Health::diverged && settings_.optimizer.steps > 0) {
    report_end(step, standing.health);
    throw agreed(Error("the run has diverged: at step ", step, ", ", watch_.evidence(), ". ",
                       output.exports() ? "Nothing was exported. " : "",
                       fsdp_.comm.host().ask_leader([&] { return way_back(line); })));
  }

  // The export is tried even if the last save failed, because it may then be all that is left of the run.
  std::string exported;
  try {
    exported = exporter.write(fsdp_, standing);
  } catch (const Error& error) {
    if (!failure || !error.agreed) throw;
  }
  if (failure) throw Error(*failure);

  report_end(step, standing.health);
  if (!exported.empty()) log_.say(exported);
  if (step >= settings_.optimizer.steps) return;
  if (step != saved_step_) return log_.say("Stopped. This step was not saved, because of --checkpoint-every 0.");
  const std::string resume = cat("--out ", shell_word(output.folder), " --resume");
  log_.say(cat("Stopped and saved. To continue:\n  ", launch_command(line, settings_, fsdp_.comm.size(), resume)));
}
