// The --out folder, which one job owns at a time. All that can be known about writing there is checked before the first
// step, and not at the first save. Nothing in the folder changes until every check has passed.
#pragma once

#include "src/setup/run.h"

// All calls are collective.
class RunFolder {
 public:
  // Creates and locks the folder. If --out was not given, it makes up a name first.
  RunFolder(Group& group, const CommandLine& line);
  // Removes a folder that it created and that nothing was written to.
  ~RunFolder();

  const fs::path& path() const { return path_; }
  // Throws unless every rank can do what a save does, and the disks have space for all that is to be written.
  void check(const Run& run);
  // Makes the job's first changes. On the leader it returns a LoRA run's base, as hold_base does.
  Weights begin(const Run& run, Messages& messages);

 private:
  void claim(const CommandLine& line);
  void refuse_forgotten_run(const CommandLine& line) const;
  void rehearse_save();

  Group& group_;
  fs::path path_;
  bool created_ = false;
  std::optional<File> lock_;
};
