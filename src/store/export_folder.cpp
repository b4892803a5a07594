#include "src/store/export_folder.h"

#include <fcntl.h>

#include <set>

#include "src/base/words.h"
#include "src/store/peft.h"

namespace {

constexpr const char* hidden_name = ".export_in_progress";
constexpr const char* record_key = "train_gpt_export";
constexpr const char* old_list_key = "train_gpt_files";

Json config_in(const fs::path& file) {
  const Json json = try_json(is_there(file) ? read_file(file, most_json_bytes) : "");
  return json.is_object() ? json : Json::object();
}

std::string identity_of(Json config) {
  config[record_key].erase("checksum");
  return checksum(to_text(config));
}

// The files that the export with this config wrote.
std::set<std::string> names_in(const Json& config) {
  std::set<std::string> names;
  if (const std::optional<ExportRecord> record = read_export_record(config)) {
    for (const auto& [name, sum] : record->checksums) names.insert(name);
  }
  return names;
}

// To trade places with the folder, the new export must lie beside it.
fs::path beside(const fs::path& folder) { return cat(fs::canonical(folder).string(), hidden_name); }

}  // namespace

std::vector<std::string> export_names() {
  std::vector<std::string> names = {model_export.config, model_export.weights, adapter_export.config,
                                    adapter_export.weights, adapter_config_name};
  names.insert(names.end(), std::begin(tokenizer_file_names), std::end(tokenizer_file_names));
  return names;
}

std::optional<ExportRecord> read_export_record(const Json& config) {
  try {
    const Json& record = config.at(record_key);
    if (record.at("checksum") != identity_of(config)) return {};
    return ExportRecord{record.at("standing"), record.at("files"), record.at("checksum")};
  } catch (const Json::exception&) {
    return {};
  }
}

ExportFolder::ExportFolder(fs::path path, ExportKind kind)
    : kind_(kind),
      path_(std::move(path)),
      hidden_(path_ / hidden_name),
      staged_(hidden_ / "new"),
      created_(!is_there(path_)) {
  make_folder(path_);
  lock();
  // A staged export is whole once it has its config.json. Older releases staged in the hidden folder itself.
  for (const fs::path& staged : {staged_, hidden_}) {
    if (is_there(staged / kind_.config) && !is_there(path_ / kind_.config)) move_files(staged);
  }
  std::error_code ignored;
  fs::remove_all(beside(path_), ignored);
  for (const fs::path& remains : std::vector<fs::path>(fs::directory_iterator(hidden_), {})) {
    if (remains != lock_->path()) fs::remove_all(remains, ignored);
  }
  write_file(hidden_ / "probe", "Can a file be written, synced and renamed here?");
}

ExportFolder::~ExportFolder() {
  std::error_code ignored;
  const bool is_half_moved = fs::exists(staged_ / kind_.config, ignored) && !fs::exists(path_ / kind_.config, ignored);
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

Json ExportFolder::config() const { return config_in(path_ / kind_.config); }

// transformers passes our keys on when it saves a model, but it adds its version, which we leave out.
bool ExportFolder::holds_old_export() const {
  const Json json = config();
  return json.contains(byte_level_key) && !json.contains(record_key) && !json.contains("transformers_version");
}

void ExportFolder::adopt_old_export(const Standing& standing) {
  adopted_ = {standing, {{kind_.weights, checksum_of_file(path_ / kind_.weights)}}, to_text(config())};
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
  if (is_there(path_ / (files.contains(adapter_config_name) ? model_export.config : adapter_config_name)))
    throw Error(path_.string(), " cannot hold both a model and an adapter, and has the other. Name another folder.");
  for (const std::string& name : export_names()) {
    const fs::path file = path_ / name;
    if (!is_there(file) || (ours && name == kind_.config)) continue;
    const bool is_listed = ours && ours->checksums.contains(name);
    if (is_listed && ours->checksums.at(name) == checksum_of_file(file)) continue;
    if (files.contains(name) && files.at(name) == read_file(file, most_json_bytes)) continue;
    throw Error(path_.string(), " holds a ", name, " that train_gpt did not export, or that has been changed since. ",
                "Move it, or name another folder.");
  }
  return ours;
}

fs::path ExportFolder::begin() {
  lock();
  make_folder(staged_);
  return staged_ / kind_.weights;
}

std::string ExportFolder::stage(Json config, const Standing& standing, const std::string& weights_checksum,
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
  Standing shown = standing;
  if (shown.is_final()) shown.run.clear();
  config.erase(old_list_key);
  config[record_key] = {{"standing", shown}, {"files", checksums}};
  const std::string identity = identity_of(config);
  config[record_key]["checksum"] = identity;
  write_file(staged_ / kind_.config, to_text(config, 2) + "\n");
  return identity;
}

// Wherever this is killed, the folder is never a mixture of two models that would open.
void ExportFolder::publish() {
  if (!trade_places()) move_files(staged_);
}

// If the folder holds nothing but an export, it and the staged folder trade places, which is one step.
bool ExportFolder::trade_places() {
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

// Otherwise the files move one by one. Without its config.json the folder is no model, so that goes first and comes
// back last. After a kill, a second call carries on from where the first was.
void ExportFolder::move_files(const fs::path& staged) {
  if (is_there(path_ / kind_.config)) rename_durably(path_ / kind_.config, hidden_ / "replaced");
  const std::set<std::string> earlier = names_in(config_in(hidden_ / "replaced"));
  const std::set<std::string> present = names_in(config_in(staged / kind_.config));
  // An adapter opens without our record, so its weights also go first and come back last.
  const bool has_weights = is_there(staged / kind_.weights);
  if (has_weights) fs::remove(path_ / kind_.weights);
  for (const std::string& name : export_names()) {
    if (name == kind_.config || name == kind_.weights) continue;
    if (is_there(staged / name)) {
      rename_durably(staged / name, path_ / name);
    } else if (earlier.contains(name) && !present.contains(name)) {
      fs::remove(path_ / name);  // That model's tokenizer is not this one's.
    }
  }
  if (has_weights) rename_durably(staged / kind_.weights, path_ / kind_.weights);
  rename_durably(staged / kind_.config, path_ / kind_.config);
}

std::string removal_command(const fs::path& folder) {
  std::string command = "rm --";
  for (const std::string& name : export_names()) {
    if (is_there(folder / name)) command += " " + shell_word(folder / name);
  }
  return command;
}
