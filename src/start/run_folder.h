// The --out folder, and the run's other outputs. One job owns the folder at a time. All that can be known about
// writing is checked before the first step, rather than at the first save: that there is room, that every rank can
// do what a save does, and that nothing will be destroyed that train_gpt did not write itself.
#pragma once

#include "src/start/data.h"

class RunFolder {
 public:
  // Creates and locks the folder. If --out was not given, it makes up a name first.
  RunFolder(Group& group, const CommandLine& line, Settings& settings);
  // Removes a folder that it created and that nothing was written to.
  ~RunFolder();

  // Makes the checks, and then sets damaged checkpoints aside and writes the run's record.
  void prepare(const Settings& settings, const Origin& origin, const Data& data);

 private:
  void claim(const CommandLine& line);
  void refuse_forgotten_run(const CommandLine& line) const;
  void rehearse_save();

  Group& group_;
  fs::path path_;
  bool created_ = false;
  std::optional<File> lock_;
};
