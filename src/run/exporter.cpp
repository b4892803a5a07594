#include "src/run/exporter.h"

#include "src/start/places.h"
#include "src/store/shelf.h"

Export::Export(Group& group, const Settings& settings, const Origin& origin, const Data& data, bool is_adapter)
    : group_(group),
      settings_(settings),
      origin_(origin),
      data_(data),
      is_adapter_(is_adapter),
      path_(is_adapter ? settings.output.export_adapter_to : settings.output.export_to) {
  if (!path_.empty()) group.on_leader([&] { on_behalf_of(flag(), [&] { open(); }); });
}

void Export::open() {
  refuse_inside_checkpoint(path_);
  if (is_adapter_ && !settings_.output.export_to.empty()) refuse_if_used(path_, {settings_.output.export_to});
  if (is_there(path_ / "config.json")) refuse_if_used(path_, {settings_.model_name});
  for (const std::string& name : export_names()) refuse_if_input(path_ / name, origin_, data_);
  files_ = data_.tokenizer_files;
  if (settings_.tokenizer == byte_tokenizer) files_.merge(byte_tokenizer_files());
  if (is_adapter_) {
    std::string base = settings_.base_name;
    if (base.empty() && origin_.pretrained) base = settings_.base.folder;
    files_[adapter_config_name] = to_text(exported_adapter_config(settings_.model, settings_.lora, base), 2) + "\n";
  }

  folder_.emplace(path_, kind());
  if (folder_->holds_old_export() && wrote_old_export()) folder_->adopt_old_export({.run = origin_.record.name});
  // A job that trains goes ahead in any case, since it may finish. One that only exports has nothing else to do.
  const std::string reason = objection(origin_.standing);
  if (reason.empty() || settings_.optimizer.steps > 0) return;
  throw Error(reason,
              " Name a new folder or, if that model is no longer needed, remove its files: ", removal_command(path_));
}

// An export of an older release does not say whose it is. It is this run's if it has the weights of one of the run's
// checkpoints. If those have been pruned, it must lie in the run's folder, be older than the checkpoint that we resume
// from, and have been named by an earlier job.
bool Export::wrote_old_export() const {
  if (!origin_.resumed || origin_.branched) return false;
  const fs::path run = settings_.output.folder;
  for (const i64 step : list_checkpoints(run)) {
    const std::optional<Checkpoint> checkpoint = glance_at(run, step);
    if (checkpoint && is_export_of(path_, checkpoint->source(State::master))) return true;
  }
  const auto names_it = [&](const Json& job) {
    const Json named = job.value("export", Json());
    return named.is_string() && is_same_place(named.get<std::string>(), path_);
  };
  const fs::path weights = path_ / "model.safetensors";
  return is_same_place(path_ / "..", run) && std::ranges::any_of(logged_settings(run), names_it) && is_there(weights) &&
         fs::last_write_time(weights) < fs::last_write_time(origin_.checkpoint->folder / "manifest.json");
}

bool Export::is_own(const ExportRecord& there, const Standing& standing) const {
  if (standing.run.empty()) return false;
  if (there.standing.run == standing.run) return true;
  // With --steps 0, the weights are those of the run that the checkpoint lies in.
  const bool is_borrowed = standing.run != origin_.record.name && origin_.checkpoint;
  const RunRecord record = is_borrowed ? read_run_record(origin_.checkpoint->folder / "../..") : origin_.record;
  return record.name == standing.run && std::ranges::count(record.exports, there.identity) > 0;
}

// Returns why these weights may not be exported there, or nothing. It throws if the folder has files that are not ours.
std::string Export::objection(const Standing& standing) {
  const std::optional<ExportRecord> there = folder_->inspect(files_);
  if (!there || standing.is_final()) return "";
  const std::string place = path_.string();
  if (standing.health != Health::sound) {
    return cat(place, " holds a model already, and the weights of step ", standing.step,
               standing.health == Health::diverged ? " have diverged." : " are in a spike of the loss.");
  }
  if (!is_own(*there, standing)) return cat(place, " holds another run's model, and this run is unfinished.");
  if (there->standing.step <= standing.step) return "";
  return cat(place, " holds this run's model of step ", there->standing.step, ", which is later than step ",
             standing.step, ".");
}

// Somebody may have put their files in the folder while we trained. Without checkpoints the model would then be lost,
// so it goes into the run's own folder instead.
std::string Export::objection_or_other_place(const Standing& standing) {
  try {
    return objection(standing);
  } catch (const Error& error) {
    if (settings_.output.checkpoint_every > 0) throw;
    path_ = fs::path(settings_.output.folder) / ((is_adapter_ ? "adapter_" : "export_") + origin_.record.name);
    detour_ = cat(flag(), ": ", error.what(), " The model is in ", path_.string(), " instead.");
    folder_.emplace(path_, kind());
    return "";
  }
}

void Export::remember(const std::string& identity) const {
  try {
    RunRecord record = read_run_record(settings_.output.folder);
    if (std::ranges::count(record.exports, identity) == 0) record.exports.push_back(identity);
    write_run_record(settings_.output.folder, record);
  } catch (const Error&) {
    return;  // The run's disk may be full, and the export all that is left of it. So that must go on.
  }
}

std::string Export::write_weights(const Fsdp& fsdp, const fs::path& file) const {
  if (is_adapter_) return export_weights(fsdp, Type::f32, file);
  if (!settings_.lora.is_on()) return export_weights(fsdp, settings_.export_type(), file);
  try {
    const Source base = origin_.base_weights(1);
    return export_merged(fsdp, settings_.lora, base, settings_.base.fingerprint, settings_.export_type(), file);
  } catch (const Error& error) {
    if (!error.agreed) throw;
    throw agreed(
        Error("--export: the adapters were not merged into their base ", settings_.base.folder, ": ", error.what()));
  }
}

Json Export::config() const {
  if (is_adapter_) return Json::object();
  std::optional<int> separator;
  if (settings_.tokenizer != byte_tokenizer) separator = data_.vocabulary->start().front();
  return exported_config(settings_.model, settings_.export_type(), separator, files_);
}

std::string Export::write(const Fsdp& fsdp, const Standing& standing) {
  if (path_.empty()) return "";
  const std::string reason = group_.ask_leader([&] { return objection_or_other_place(standing); });
  if (!reason.empty()) return cat("The export was withheld: ", reason);

  const std::string checksum = write_weights(fsdp, group_.ask_leader([&] { return folder_->begin().string(); }));
  group_.on_leader([&] {
    const std::string identity = folder_->stage(config(), standing, checksum, files_);
    if (standing.is_final()) remember(identity);
    folder_->publish();
    if (!detour_.empty()) throw Error(detour_);
  });
  return cat("Exported ", is_adapter_ ? "the adapter " : "", "to ", path_.string(),
             standing.health == Health::sound ? "." : ", although its loss is far too high.");
}

// Either export may be all that is left of the run, so each is tried even if the other fails.
std::string Exporter::write(const Fsdp& fsdp, const Standing& standing) {
  std::string lines, failures;
  for (Export* one : {&adapter_, &model_}) {
    try {
      const std::string line = one->write(fsdp, standing);
      lines += lines.empty() || line.empty() ? line : "\n" + line;
    } catch (const Error& error) {
      if (!error.agreed) throw;
      failures += cat(failures.empty() ? "" : " ", error.what());
    }
  }
  if (!failures.empty()) throw agreed(Error(failures, lines.empty() ? "" : " ", lines));
  return lines;
}
