#include "src/run/exporter.h"

#include "src/start/places.h"
#include "src/store/shelf.h"

Exporter::Exporter(Group& group, const Settings& settings, const Origin& origin, const Data& data)
    : group_(group), settings_(settings), origin_(origin), data_(data), path_(settings.output.export_to) {
  if (!path_.empty()) group.on_leader([&] { on_behalf_of("--export", [&] { open(); }); });
}

void Exporter::open() {
  refuse_inside_checkpoint(path_);
  if (is_there(path_ / "config.json")) refuse_if_used(path_, {settings_.model_name});
  for (const std::string& name : export_names()) refuse_if_input(path_ / name, origin_, data_);
  files_ = data_.tokenizer_files;
  if (settings_.tokenizer == byte_tokenizer) files_.merge(byte_tokenizer_files());

  folder_.emplace(path_);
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
bool Exporter::wrote_old_export() const {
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

bool Exporter::is_own(const ExportRecord& there, const Standing& standing) const {
  if (standing.run.empty()) return false;
  if (there.standing.run == standing.run) return true;
  // With --steps 0, the weights are those of the run that the checkpoint lies in.
  const bool is_borrowed = standing.run != origin_.record.name && origin_.checkpoint;
  const RunRecord record = is_borrowed ? read_run_record(origin_.checkpoint->folder / "../..") : origin_.record;
  return record.name == standing.run && std::ranges::count(record.exports, there.identity) > 0;
}

// Returns why these weights may not be exported there, or nothing. It throws if the folder has files that are not ours.
std::string Exporter::objection(const Standing& standing) {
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
std::string Exporter::objection_or_other_place(const Standing& standing) {
  try {
    return objection(standing);
  } catch (const Error& error) {
    if (settings_.output.checkpoint_every > 0) throw;
    path_ = fs::path(settings_.output.folder) / ("export_" + origin_.record.name);
    detour_ = cat("--export: ", error.what(), " The model is in ", path_.string(), " instead.");
    folder_.emplace(path_);
    return "";
  }
}

void Exporter::remember(const std::string& identity) const {
  try {
    RunRecord record = read_run_record(settings_.output.folder);
    if (std::ranges::count(record.exports, identity) == 0) record.exports.push_back(identity);
    write_run_record(settings_.output.folder, record);
  } catch (const Error&) {
    return;  // The run's disk may be full, and the export all that is left of it. So that must go on.
  }
}

std::string Exporter::write(const Fsdp& fsdp, const Standing& standing) {
  if (settings_.output.export_to.empty()) return "";
  const std::string reason = group_.ask_leader([&] { return objection_or_other_place(standing); });
  if (!reason.empty()) return cat("The export was withheld: ", reason);

  const Type type = settings_.export_type();
  const std::string file = group_.ask_leader([&] { return folder_->begin().string(); });
  const std::string checksum = export_weights(fsdp, type, file);
  group_.on_leader([&] {
    std::optional<int> separator;
    if (settings_.tokenizer != byte_tokenizer) separator = data_.vocabulary->start().front();
    const Json config = exported_config(settings_.model, type, separator, files_);
    const std::string identity = folder_->stage(config, standing, checksum, files_);
    if (standing.is_final()) remember(identity);
    folder_->publish();
    if (!detour_.empty()) throw Error(detour_);
  });
  return cat("Exported to ", path_.string(),
             standing.health == Health::sound ? "." : ", although its loss is far too high.");
}
