#include "src/setup/resume.h"

#include <random>

#include "src/base/hash.h"
#include "src/fsdp/optimizer.h"

// A run that ended before its first save starts again, with the flags that it had. Those given now go on top of them.
static Arguments with_earlier_flags(Arguments asked, const Arguments& earlier, const fs::path& out,
                                    Messages& messages) {
  Settings defaults;
  std::string recalled;
  for (const Flag& flag : flags_of(defaults)) {
    if (const auto found = earlier.find(flag.name); found != earlier.end() && asked.insert(*found).second)
      recalled += format_flag(flag, found->second);
  }
  messages.push_back(cat(out.string(), " has no checkpoint yet, so the run starts afresh",
                         recalled.empty() ? "." : ", with these of its earlier flags:", recalled));
  return asked;
}

Past find_past(Group& world, const CommandLine& line, const fs::path& out, Messages& messages) {
  Past past;
  const std::string record = world.ask_leader([&] {
    RunRecord found = line.settings.resume ? read_run_record(out) : RunRecord{};
    std::random_device source;
    if (found.id.empty()) found.id = hex(std::uniform_int_distribution<u64>()(source));
    return to_text(found, out);
  });
  world.agree([&] { past.record = parse_run_record(out, record); });

  past.asked = line.arguments;
  if (const auto own = line.settings.resume ? find_checkpoint(world, out, past.damaged, messages) : std::nullopt) {
    past.resumed = weights_of(world, *own);
    if (!own->manifest.status) past.resumed->status.run = past.record.id;
  } else if (line.settings.resume) {
    past.asked = with_earlier_flags(line.arguments, past.record.arguments, out, messages);
  }

  if (const auto source = past.asked.find("resume-from"); !past.resumed && source != past.asked.end()) {
    past.resumed = open_weights(world, source->second, {.flag = "--resume-from", .only_checkpoints = true}, messages);
    past.is_branch = true;
  }
  if (past.resumed) messages.push_back(cat("Resuming from ", past.resumed->checkpoint->folder.string(), "."));
  return past;
}

void check_model_flag_on_resume(const Weights& resumed, const Arguments& asked, Messages& messages) {
  const Settings& saved = resumed.settings;
  if (!asked.contains("model")) return;
  const std::string& name = asked.at("model");
  if (fs::path(name).extension() == ".json")
    return messages.push_back(cat("--model ", name, " is not read: the architecture comes from the checkpoint."));
  if (name == saved.model_name) return;
  if (const std::optional<ModelConfig> size = named_model(name)) {
    Settings wanted = saved;
    wanted.model = *size;
    if (size->vocab == unset) wanted.model.vocab = saved.model.vocab;
    wanted = with_arguments(wanted, asked);
    wanted.lora = saved.lora;
    require_same_shape(saved, wanted, resumed.name);
  } else if (is_there(name) && fs::canonical(name) != saved.model_name) {
    messages.push_back(cat("--model ", name, " is not read: the weights come from the checkpoint."));
  }
}

void require_same_shape(const Settings& fixed, const Settings& wanted, const std::string& folder) {
  for (const auto& [flag, before, after] : differences(fixed, wanted, Role::shape)) {
    const auto shown = [&, &name = flag](const std::string& value) {
      return value.empty() ? cat("no --", name) : cat("--", name, " ", value);
    };
    throw Error("the weights in ", folder, " have ", shown(before), ", and this run would have ", shown(after),
                ". Their shape cannot change, so leave out the flags that ask for another.");
  }
}

void announce_changes(const Settings& saved, const Settings& settings, i64 step, Messages& messages) {
  for (const auto& [flag, before, after] : differences(saved, settings, Role::training))
    messages.push_back(cat("--", flag, " changed from \"", before, "\" to \"", after, "\"."));
  if (step >= settings.last_step()) {
    messages.push_back(cat("The run is already at step ", step, step > settings.last_step() ? ", past" : ", which is",
                           " its end at step ", settings.last_step(),
                           ", so there is nothing to train. To go on, raise ",
                           settings.last_step() < settings.optimizer.steps ? "--stop-after." : "--steps."));
    return;
  }
  // The rate depends on the schedule's length, so a longer run goes back up the curve.
  const double was = learning_rate(saved.optimizer, std::max<i64>(step, 1));
  const double next = learning_rate(settings.optimizer, step + 1);
  if (next > 1.5 * was && settings.optimizer.steps != saved.optimizer.steps && step >= saved.optimizer.warmup) {
    messages.push_back(cat(std::scientific, std::setprecision(2),
                           "WARNING: with the new --steps, the learning rate jumps from ", was, " to ", next,
                           ", which can make the loss spike. To go on without a jump, add --schedule ",
                           "constant --lr ", was, "."));
  }
}

i64 sequence_shift(const Description& saved, const DataConfig& now, i64 step) {
  const DataConfig& before = saved.settings.data;
  const i64 tokens_read = step * before.batch_tokens + saved.found.sequence_shift * before.seq_len;
  return ceil_div(tokens_read, now.seq_len) - step * (now.batch_tokens / now.seq_len);
}

DataSources with_saved_places(DataSources sources, const Weights& resumed, const DataConfig& now, Messages& messages) {
  const DataSources& saved = resumed.checkpoint->manifest.sources;
  for (DataSource& source : sources) {
    const auto same = std::ranges::find(saved, source.name, &DataSource::name);
    if (same == saved.end()) {
      messages.push_back(cat("The checkpoint has no source named \"", source.name, "\", so that begins at its start."));
    } else {
      source.place = ceil_div(same->place * resumed.settings.data.seq_len, now.seq_len);
    }
  }
  return sources;
}
