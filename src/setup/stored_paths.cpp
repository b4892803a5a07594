#include "src/setup/stored_paths.h"

#include <sys/stat.h>

#include <cstring>

#include "src/data/corpus.h"

std::string absolute_pattern(const std::string& pattern, const fs::path& folder) {
  if (pattern.empty() || fs::path(pattern).is_absolute()) return pattern;
  if (const fs::path path = folder / pattern; is_there(path))
    return fs::canonical(path.parent_path()) / path.filename();
  std::string start;  // This goes in front of a glob, so it must not be one itself.
  for (const char c : fs::canonical(folder).string()) start += std::strchr("*?[\\", c) ? cat('\\', c) : cat(c);
  return start + "/" + pattern;
}

std::set<FileId> ids_of(const std::vector<std::string>& paths) {
  std::set<FileId> ids;
  for (const std::string& path : paths) {
    if (struct stat status{}; stat(path.c_str(), &status) == 0) ids.emplace(status.st_dev, status.st_ino);
  }
  return ids;
}

bool is_same_data(const std::string& pattern, const std::string& other) {
  if (pattern == other || pattern.empty() || other.empty()) return pattern == other;
  return ids_of(files_matching(pattern)) == ids_of(files_matching(other));
}

Json with_stored_paths(Json object, const fs::path& run_folder) {
  Json relative;
  for (const char* key : {"train_data", "train-data", "val_data", "val-data", "watch_data", "watch-data", "model",
                          "adapter", "base_folder"}) {
    const Json value = object.value(key, Json());
    const fs::path path = value.is_string() ? value.get<std::string>() : "";
    for (fs::path above = path.parent_path(); above.is_absolute() && above.has_relative_path();
         above = above.parent_path()) {
      if (is_same_data(above, run_folder)) relative[key] = path.lexically_relative(above).string();
    }
  }
  if (!relative.empty()) object["inside_run"] = with_exact_bytes(relative);
  return with_exact_bytes(object);
}

Json from_stored_paths(const Json& object, const fs::path& run_folder) {
  Json restored = from_exact_bytes(object);
  const Json relative = from_exact_bytes(restored.value("inside_run", Json::object()));
  restored.erase("inside_run");
  for (const auto& [key, path] : relative.items()) {
    // A checkpoint that was copied out of its run's folder still finds the files where they were.
    const std::string here = absolute_pattern(path, run_folder);
    if (!files_matching(here).empty() && !is_same_data(here, restored.at(key))) restored[key] = here;
  }
  return restored;
}
