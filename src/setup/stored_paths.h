// Paths and globs as a run stores them. They are absolute, so that it can be resumed from any folder. Those that lead
// into the run's own folder are stored relative to it as well, so that the folder can be moved or copied.
#pragma once

#include <set>

#include "src/base/json.h"

// The same files, named from the root. A relative pattern starts from `folder`.
std::string absolute_pattern(const std::string& pattern, const fs::path& folder = ".");

// An id is the same for every path that leads to one file.
using FileId = std::pair<u64, u64>;
std::set<FileId> ids_of(const std::vector<std::string>& paths);
// Do two names or globs stand for the same files?
bool is_same_data(const std::string& pattern, const std::string& other);

// These take an object of settings or flags. They also keep any bytes that are not UTF-8.
Json with_stored_paths(Json object, const fs::path& run_folder);
Json from_stored_paths(const Json& object, const fs::path& run_folder);
