// Finding, verifying and reading checkpoints. The leader alone lists folders and reads manifests, so ranks
// cannot disagree on what exists. The files are verified in parallel, each by one rank.
#include <charconv>

#include "src/checkpoint/checkpoint.h"
#include "src/comm/same_files.h"

namespace {

// Returns how the file differs from the one that was saved, or nothing. A file that cannot be read may be whole, so
// that is thrown instead.
std::string find_damage(const fs::path& path, std::optional<i64> bytes, const std::string& checksum) {
  if (is_missing(path)) return cat(path.string(), " is missing.");
  const i64 size = File(path, File::Mode::read).size();
  if (bytes && size != *bytes) return cat(path.string(), " has ", size, " bytes, but was saved with ", *bytes, ".");
  return checksum_of_file(path) == checksum ? "" : cat(path.string(), " does not match its checksum.");
}

// The same for this rank's share of the files.
std::string find_damage(const Group& group, const Checkpoint& checkpoint) {
  std::string damage;
  const std::vector<ShardFile>& files = checkpoint.manifest.files;
  for (size_t i = group.rank(); i < files.size() && damage.empty(); i += group.size())
    damage = find_damage(checkpoint.folder / files[i].name, files[i].bytes, files[i].checksum);
  if (!group.is_leader()) return damage;
  for (const auto& [name, checksum] : checkpoint.manifest.tokenizer_checksums) {
    if (damage.empty()) damage = find_damage(checkpoint.tokenizer_folder() / name, std::nullopt, checksum);
  }
  return damage;
}

// Runs reading that is collective. If it fails, the message says what that does and does not mean.
void read_carefully(const std::function<void()>& reading) {
  try {
    reading();
  } catch (const Error& error) {
    throw agreed(Error(error.what(), " That does not show that the checkpoint is damaged, so nothing was changed. ",
                       "Try again once the file can be read."));
  }
}

// Returns why the checkpoint is damaged, or nothing if it is whole. A fault that is not the checkpoint's own is thrown
// instead, since going back to an older checkpoint would then lose work for no reason.
std::string verify(Group& group, Checkpoint& checkpoint) {
  const fs::path path = checkpoint.folder / "manifest.json";
  require_same_listing(group, checkpoint.folder);
  std::string text, damage;
  read_carefully([&] {
    damage = group.ask_leader([&] { return is_missing(path) ? cat(path.string(), " is missing.") : ""; });
    if (damage.empty()) text = group.ask_leader([&] { return read_file(path, most_json_bytes); });
  });
  if (!damage.empty()) return damage;
  require_same_contents(group, path);
  const Json json = try_json(text), version = json.is_object() ? json.value("format_version", Json()) : Json();
  if (version.is_number_integer() && version > checkpoint_format_version) {
    throw agreed(Error(checkpoint.folder.string(), " has checkpoint format version ", to_text(version),
                       ", and this train_gpt reads up to version ", checkpoint_format_version,
                       ". Use a newer train_gpt."));
  }
  try {
    checkpoint.manifest = parse_manifest(path, text);
  } catch (const Error& error) {
    return error.what();
  }
  read_carefully([&] { group.agree([&] { damage = find_damage(group, checkpoint); }); });
  for (const std::string& found : group.collect(damage)) {
    if (!found.empty()) return found;
  }
  return "";
}

}  // namespace

fs::path checkpoint_folder(const fs::path& run, i64 step) {
  return checkpoints_of(run) / cat("step_", std::setw(8), std::setfill('0'), step);
}

std::vector<i64> list_checkpoints(const fs::path& run) {
  std::vector<i64> steps;
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(checkpoints_of(run), error)) {
    const std::string name = entry.path().filename();
    i64 step = 0;
    if (name.starts_with("step_")) std::from_chars(name.data() + 5, name.data() + name.size(), step);
    if (name == checkpoint_folder(run, step).filename()) steps.push_back(step);
  }
  // A folder that cannot be listed must not pass for an empty one.
  if (error && error != std::errc::no_such_file_or_directory) {
    throw Error("cannot list ", checkpoints_of(run).string(), ": ", error.message(), ".");
  }
  std::sort(steps.rbegin(), steps.rend());
  return steps;
}

Checkpoint open_checkpoint(Group& group, const fs::path& folder) {
  Checkpoint checkpoint{folder, {}};
  const std::string damage = verify(group, checkpoint);
  if (damage.empty()) return checkpoint;
  Error error(damage);
  error.is_damage = true;
  throw agreed(error);
}

std::optional<Checkpoint> find_checkpoint(Group& group, const fs::path& run, std::vector<fs::path>& damaged,
                                          Messages& messages) {
  std::string causes;
  for (const i64 step : try_json(group.ask_leader([&] { return to_text(Json(list_checkpoints(run))); }))) {
    Checkpoint checkpoint{checkpoint_folder(run, step), {}};
    std::string damage = verify(group, checkpoint);
    if (damage.empty() && checkpoint.manifest.step == step) return checkpoint;
    if (damage.empty()) damage = cat("its manifest is that of step ", checkpoint.manifest.step, ".");
    damaged.push_back(checkpoint.folder);
    messages.push_back(cat("The checkpoint ", checkpoint.folder.string(), " is damaged: ", damage,
                           " Falling back to the one before."));
    causes += cat(" ", checkpoint.folder.filename().string(), ": ", damage);
  }
  if (causes.empty()) return {};
  throw agreed(Error("no checkpoint in ", checkpoints_of(run).string(), " is whole.", causes,
                     " Nothing was deleted. Restore the files, or start again with another --out."));
}
