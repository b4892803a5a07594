#include "src/export/export.h"

#include "src/checkpoint/inventory.h"
#include "src/setup/path_checks.h"

std::list<Export> open_exports(Group& group, const Run& run) {
  std::list<Export> exports;
  if (!run.settings.output.export_adapter_to.empty()) exports.emplace_back(group, run, true);
  if (!run.settings.output.export_to.empty()) exports.emplace_back(group, run, false);
  return exports;
}

Export::Export(Group& group, const Run& run, bool is_adapter)
    : group_(group),
      run_(run),
      is_adapter_(is_adapter),
      path_(is_adapter ? run.settings.output.export_adapter_to : run.settings.output.export_to) {
  group.on_leader([&] { prefix_errors(flag(), [&] { open(); }); });
}

void Export::open() {
  folder_.emplace(path_, kind());
  if (folder_->holds_old_export() && wrote_old_export()) folder_->adopt_old_export({.run = run_.past.record.id});
  // A job that trains may still finish, and then be allowed to replace it. With --steps 0 the refusal is final.
  const std::string reason = check({run_.initial.status}, small_files(run_.base));
  if (reason.empty() || run_.settings.optimizer.steps > 0) return;
  throw Error(reason,
              " Name a new folder or, if that model is no longer needed, remove its files: ", removal_command(path_));
}

// All that an export holds besides its weights and its record.
TokenizerFiles Export::small_files(const Weights& base) const {
  const Settings& settings = run_.settings;
  TokenizerFiles files = run_.tokenizer_files;
  if (run_.found.tokenizer == byte_tokenizer) files.merge(byte_tokenizer_files());
  const std::string& base_name = settings.base_name.empty() ? base.name : settings.base_name;
  if (is_adapter_)
    files[adapter_config_name] = to_text(exported_adapter_config(settings.model, settings.lora, base_name), 2) + "\n";
  return files;
}

// An export of an older release does not say whose it is. It is this run's if it has the weights of one of the run's
// checkpoints. If those have been pruned, it must lie in the run's folder, be older than the checkpoint that we resume
// from, and have been named by an earlier job.
bool Export::wrote_old_export() const {
  if (!run_.past.continues()) return false;
  const fs::path run = run_.settings.output.folder;
  for (const i64 step : list_checkpoints(run)) {
    const std::optional<Checkpoint> checkpoint = read_if_complete(run, step);
    if (checkpoint && is_export_of(path_, checkpoint->source(State::master))) return true;
  }
  const auto names_it = [&](const Json& job) {
    const Json named = job.value("/settings/export"_json_pointer, Json());
    return named.is_string() && is_same_place(named.get<std::string>(), path_);
  };
  const fs::path weights = path_ / "model.safetensors";
  return is_same_place(path_ / "..", run) && std::ranges::any_of(logged_events(run, {"start"}), names_it) &&
         is_there(weights) && fs::last_write_time(weights) < fs::last_write_time(run_.model.files.back());
}

bool Export::is_own(const ExportRecord& there, const Status& status) const {
  if (status.run.empty()) return false;
  if (there.status.run == status.run) return true;
  // With --steps 0, the weights are those of the run that the checkpoint lies in.
  const bool is_borrowed = status.run != run_.past.record.id && run_.model.checkpoint;
  const RunRecord record = is_borrowed ? read_run_record(run_.model.checkpoint->run_folder()) : run_.past.record;
  return record.id == status.run && std::ranges::count(record.exports, there.identity) > 0;
}

// Returns why the export is withheld, or nothing. It throws if that is a failure, as when files there are not ours.
std::string Export::check(const Candidate& candidate, const TokenizerFiles& files) {
  const std::optional<ExportRecord> there = folder_->inspect(files);
  const auto objection =
      there ? objection_to(candidate, there->status, is_own(*there, candidate.status)) : std::nullopt;
  if (!objection) return "";
  const std::string reason = cat(path_.string(), " ", objection->reason);
  if (objection->is_failure) throw Error(reason, " It was not replaced. To export all the same, name a new folder.");
  return reason;
}

std::string Export::write_weights(const Fsdp& fsdp, const Weights& base, const fs::path& file) const {
  const Settings& settings = run_.settings;
  if (is_adapter_) return export_weights(fsdp, Type::f32, file);
  if (!settings.lora.is_on()) return export_weights(fsdp, settings.export_type(), file);
  const Source frozen = base.read ? base.read : random_weights(run_.found.base.seed, 1);
  return export_merged(fsdp, settings.lora, frozen, run_.found.base.fingerprint, settings.export_type(), file);
}

void Export::publish(const Status& status, const std::string& weights_checksum, const TokenizerFiles& files) {
  const Settings& settings = run_.settings;
  std::optional<int> separator;
  if (run_.found.tokenizer != byte_tokenizer) separator = run_.vocabulary->start().front();
  const Json config = is_adapter_ ? Json{{"base_fingerprint", run_.found.base.fingerprint}}
                                  : exported_config(settings.model, settings.export_type(), separator, files);
  const std::string identity = folder_->stage(config, status, weights_checksum, files);
  try {
    RunRecord record = read_run_record(settings.output.folder);
    if (status.is_final() && std::ranges::count(record.exports, identity) == 0) record.exports.push_back(identity);
    write_run_record(settings.output.folder, record);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // The run's disk may be full, and the export all that is left of it. So that must go on.
  }
  folder_->publish();
}

std::string Export::write(const Fsdp& fsdp, const Candidate& candidate, const Weights& base) {
  const OutputConfig& output = run_.settings.output;
  const TokenizerFiles files = small_files(base);
  std::string detour;  // Why the export goes elsewhere than its flag says, if it does.
  const std::string reason = group_.ask_leader([&] {
    try {
      return check(candidate, files);
    } catch (const Error& error) {
      // Without checkpoints the model would be lost, so it goes into the run's own folder.
      if (output.checkpoint_every > 0) throw Error(flag(), ": ", error.what());
      path_ = fs::path(output.folder) / ((is_adapter_ ? "adapter_" : "export_") + run_.past.record.id);
      detour = cat(flag(), ": ", error.what(), " The model is in ", path_.string(), " instead.");
      folder_.emplace(path_, kind());
      return std::string();
    }
  });
  if (!reason.empty()) return cat("The export was withheld: ", reason);

  const std::string checksum = write_weights(fsdp, base, group_.ask_leader([&] { return folder_->begin().string(); }));
  group_.on_leader([&] {
    publish(candidate.status, checksum, files);
    if (!detour.empty()) throw Error(detour);
  });
  return cat("Exported ", is_adapter_ ? "the adapter " : "", "to ", path_.string(),
             candidate.status.health == Health::sound ? "." : ", although its loss is far too high.");
}
