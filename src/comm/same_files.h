// A path need not mean the same file on every host. Each rank reads only its own slices of a model or a checkpoint, so
// without these checks the ranks could train a mixture of two models, and never know. All are collective.
#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <set>

#include "src/base/file.h"
#include "src/base/hash.h"
#include "src/base/host.h"
#include "src/comm/group.h"

// Throws, naming the host and the file, if some rank can read a file in the folder that another cannot.
inline void require_same_listing(Group& group, const fs::path& folder) {
  std::string mine;
  std::error_code unreadable;
  for (const auto& entry : fs::directory_iterator(folder, unreadable)) {
    if (access(entry.path().c_str(), R_OK) == 0) mine += entry.path().filename().string() + "/";
  }
  const std::vector<std::string> all = group.collect(mine);
  group.agree([&] {
    for (const std::string& listing : std::set(all.begin(), all.end())) {
      std::istringstream names(listing);
      for (std::string name; listing != mine && std::getline(names, name, '/');) {
        if (access((folder / name).c_str(), R_OK) == 0) continue;
        throw Error("host ", host_name(), " cannot see ", (folder / name).string(), ", which other ranks can. Nothing ",
                    "was changed. Check that all hosts share that folder, and try again.");
      }
    }
  });
}

// Throws, naming the host, if the file's contents differ between ranks. Ranks that see the very same file on one host
// share the reading of it, and if all ranks do, nothing is read.
inline void require_same_contents(Group& group, const fs::path& path) {
  struct stat status {};
  stat(path.c_str(), &status);
  const std::vector<std::string> copies = group.collect(cat(host_name(), " ", status.st_dev, " ", status.st_ino));
  const std::string& mine = copies[group.rank()];
  const i64 readers = std::ranges::count(copies, mine), turn = std::count(copies.data(), &mine, mine);
  if (readers == group.size()) return;

  constexpr i64 block = 1 << 22;
  u64 my_blocks = 0, whole = 0;
  group.agree([&] {
    const File file(path, File::Mode::read);
    std::string bytes;
    for (i64 at = turn * block; at < file.size(); at += readers * block) {
      bytes.resize(std::min(block, file.size() - at));
      file.read(bytes.data(), at, std::ssize(bytes));
      my_blocks += XXH3_64bits_withSeed(bytes.data(), bytes.size(), at);
    }
  });
  const std::vector<u64> sums = group.collect(my_blocks);
  for (int rank = 0; rank < group.size(); ++rank) whole += copies[rank] == mine ? sums[rank] : 0;
  group.require_same({{"the checksum of " + path.string(), hex(whole)}}, "Give every host the same files.");
}

// The same for the files that are read from one folder.
inline void require_same_files(Group& group, const fs::path& folder, const std::vector<fs::path>& files) {
  group.require_same({{"the number of files in " + folder.string(), cat(files.size())}},
                     "Give every host the same files.");
  for (const fs::path& file : files) require_same_contents(group, file);
}
