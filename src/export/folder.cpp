#include "src/export/folder.h"

#include <fcntl.h>

#include <set>

#include "src/base/words.h"

namespace {

constexpr const char* hidden_name = ".export_in_progress";
constexpr const char* old_list_key = "train_gpt_files";

// The files that the export with this config wrote.
std::set<std::string> names_in(const Json& config) {
  std::set<std::string> names;
  if (const std::optional<ExportRecord> record = read_export_record(config)) {
    for (const auto& [name, sum] : record->checksums) names.insert(name);
  }
  return names;
}

bool matches(const std::optional<ExportRecord>& record, const fs::path& file) {
  const std::string name = file.filename();
  return record && record->checksums.contains(name) && record->checksums.at(name) == checksum_of_file(file);
}

// To trade places with the folder, the new export must lie beside it.
fs::path beside(const fs::path& folder) { return cat(fs::canonical(folder).string(), hidden_name); }

}  // namespace

ExportFolder::ExportFolder(fs::path path, ExportKind kind)
    : kind_(kind),
      path_(std::move(path)),
      hidden_(path_ / hidden_name),
      staged_(hidden_ / "new"),
      created_(!is_there(path_)) {
  make_folder(path_);
  lock();
  // Older releases staged in the hidden folder itself.
  for (const fs::path& staged : {staged_, hidden_}) complete_interrupted_move(staged);
  std::error_code ignored;
  fs::remove_all(beside(path_), ignored);
  for (const fs::path& remains : std::vector<fs::path>(fs::directory_iterator(hidden_), {})) {
    if (remains != lock_->path()) fs::remove_all(remains, ignored);
  }
  write_file(hidden_ / "probe", "Can a file be written, synced and renamed here?");
}

ExportFolder::~ExportFolder() {
  std::error_code ignored;
  const bool is_half_moved = fs::exists(staged_ / kind_.record, ignored) && !fs::exists(path_ / kind_.record, ignored);
  if (is_half_moved || !lock_ || !lock_->is_still_named()) return;
  fs::remove_all(staged_, ignored);
  lock_.reset();  // NFS keeps a folder for as long as a file in it is open.
  fs::remove_all(hidden_, ignored);
  if (created_) fs::remove(path_, ignored);  // Only if it is empty.
}

// The folder may have been moved or removed since the run began, and then the lock has gone with it.
void ExportFolder::lock() {
  if (lock_ && lock_->is_still_named()) return;
  make_folder(hidden_);
  lock_.emplace(hidden_ / "lock", File::Mode::append);
  if (lock_->try_lock() && lock_->is_still_named()) return;
  lock_.reset();
  throw Error(path_.string(), " is the --export of another train_gpt that is still running. Stop that one, or name ",
              "another folder.");
}

void ExportFolder::refuse_foreign_files(const std::function<bool(const std::string& name)>& is_ours) const {
  for (const std::string& name : export_names()) {
    if (!is_there(path_ / name) || is_ours(name)) continue;
    throw Error(path_.string(), " holds a ", name, " that train_gpt did not export, or that has been changed since. ",
                "Move it, or name another folder.");
  }
}

// A staged export is whole once it has its record. Moving the rest of it must destroy only the old export's files.
void ExportFolder::complete_interrupted_move(const fs::path& staged) {
  if (!is_there(staged / kind_.record) || record() || holds_old_export()) return;
  const std::optional<ExportRecord> replaced = read_export_record(try_json_file(hidden_ / "replaced"));
  const std::set<std::string> going = names_in(try_json_file(hidden_ / "replaced"));
  const std::set<std::string> coming = names_in(try_json_file(staged / kind_.record));
  refuse_foreign_files([&](const std::string& name) {
    if (matches(replaced, path_ / name)) return true;
    if (is_there(staged / name)) return checksum_of_file(staged / name) == checksum_of_file(path_ / name);
    return coming.contains(name) || !going.contains(name);  // It would be left alone.
  });
  move_files(staged);
}

// transformers passes our keys on when it saves a model, but it adds its version, which we leave out.
bool ExportFolder::holds_old_export() const {
  const Json json = config();
  return json.contains(byte_level_key) && !json.contains(export_record_key) && !json.contains("transformers_version");
}

void ExportFolder::adopt_old_export(const Status& status) {
  adopted_ = {status, {{kind_.weights, checksum_of_file(path_ / kind_.weights)}}, to_text(config())};
}

std::optional<ExportRecord> ExportFolder::record() const {
  const Json json = config();
  return adopted_ && adopted_->identity == to_text(json) ? adopted_ : read_export_record(json);
}

std::optional<ExportRecord> ExportFolder::inspect(const TokenizerFiles& files) {
  lock();
  std::optional<ExportRecord> ours = record();
  if (!ours && holds_old_export()) {
    throw Error(path_.string(), " holds an export of an earlier train_gpt. That has no checksums, so it may have been ",
                "changed since, and it is not known to be this run's. Name another folder or, if that model is no ",
                "longer needed, remove its files: ", removal_command(path_));
  }
  if (is_there(path_ / (files.contains(adapter_config_name) ? model_export.record : adapter_config_name)))
    throw Error(path_.string(), " cannot hold both a model and an adapter, and has the other. Name another folder.");
  if (is_there(path_ / further_templates_name)) {
    throw Error(path_.string(), " holds ", further_templates_name, ", which would hide the export's own templates. ",
                "Move that, or name another folder.");
  }
  refuse_foreign_files([&](const std::string& name) {
    const bool is_new_too = files.contains(name) && files.at(name) == read_file(path_ / name, most_json_bytes);
    return (ours && name == kind_.record) || matches(ours, path_ / name) || is_new_too;
  });
  return ours;
}

fs::path ExportFolder::begin() {
  lock();
  make_folder(staged_);
  return staged_ / kind_.weights;
}

std::string ExportFolder::stage(Json config, const Status& status, const std::string& weights_checksum,
                                const TokenizerFiles& files) {
  const std::optional<ExportRecord> earlier = record();
  Json checksums = {{kind_.weights, weights_checksum}};
  for (const auto& [name, contents] : files) {
    write_file(staged_ / name, contents);
    // A file that was in the folder already, as the tokenizer's own, stays its owner's.
    const bool was_ours = earlier && (adopted_ || earlier->checksums.contains(name));
    if (was_ours || !is_there(path_ / name)) checksums[name] = checksum(contents);
  }

  // A finished model does not name its run, so that runs with the same bits export the same bytes.
  Status shown = status;
  if (shown.is_final()) shown.run.clear();
  config.erase(old_list_key);
  config[export_record_key] = {{"standing", shown}, {"files", checksums}};
  const std::string identity = identity_of(config);
  config[export_record_key]["checksum"] = identity;
  write_file(staged_ / kind_.record, to_text(config, 2) + "\n");
  return identity;
}

// Wherever this is killed, the folder is never a mixture of two models that would open.
void ExportFolder::publish() {
  if (!swap_atomically()) move_files(staged_);
}

// If the folder holds nothing but an export, it and the staged folder trade places, which is one step.
bool ExportFolder::swap_atomically() {
#ifdef RENAME_EXCHANGE
  const std::set<std::string> earlier = names_in(config());
  const auto is_replaced = [&](const fs::path& entry) {
    const fs::path name = entry.filename();
    return name == hidden_name || earlier.contains(name) || is_there(staged_ / name);
  };
  if (is_same_place(path_, ".") || !std::all_of(fs::directory_iterator(path_), {}, is_replaced)) return false;

  const fs::path other = beside(path_);
  std::error_code failed;
  fs::permissions(staged_, fs::status(path_).permissions(), failed);
  fs::rename(staged_, other, failed);
  if (failed) return false;
  if (renameat2(AT_FDCWD, other.c_str(), AT_FDCWD, fs::canonical(path_).c_str(), RENAME_EXCHANGE) == 0) {
    sync_folder(other.parent_path());
    fs::remove_all(other, failed);
    return true;
  }
  rename_durably(other, staged_);
#endif
  return false;
}

// Otherwise the files move one by one. Without its record the folder is no model, so that goes first and comes
// back last. After a kill, a second call carries on from where the first was.
void ExportFolder::move_files(const fs::path& staged) {
  if (is_there(path_ / kind_.record)) rename_durably(path_ / kind_.record, hidden_ / "replaced");
  const std::set<std::string> earlier = names_in(try_json_file(hidden_ / "replaced"));
  const std::set<std::string> present = names_in(try_json_file(staged / kind_.record));
  // An adapter opens without our record, so its weights also go first and come back last.
  const bool has_weights = is_there(staged / kind_.weights);
  if (has_weights) fs::remove(path_ / kind_.weights);
  for (const std::string& name : export_names()) {
    if (name == kind_.record || name == kind_.weights) continue;
    if (is_there(staged / name)) {
      rename_durably(staged / name, path_ / name);
    } else if (earlier.contains(name) && !present.contains(name)) {
      fs::remove(path_ / name);  // That model's tokenizer is not this one's.
    }
  }
  if (has_weights) rename_durably(staged / kind_.weights, path_ / kind_.weights);
  rename_durably(staged / kind_.record, path_ / kind_.record);
}

std::string removal_command(const fs::path& folder) {
  std::string command = "rm --";
  for (const std::string& name : export_names()) {
    if (is_there(folder / name)) command += " " + shell_word(folder / name);
  }
  return command;
}
