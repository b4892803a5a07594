// --export: whether a run's model may take the place of what the folder holds.
//
//   a finished, sound model    replaces any export of ours that nobody has changed
//   an unfinished one          replaces only an earlier export of the same run
//   one that is not sound      replaces nothing
//
// The folder is locked and looked at before the first step, so that a refusal comes before the work.
#pragma once

#include "src/start/data.h"
#include "src/store/export_folder.h"

// All calls are collective, and do nothing without --export.
class Exporter {
 public:
  Exporter(Group& group, const Settings& settings, const Origin& origin, const Data& data);

  // Writes the export or withholds it, and returns a sentence that says which.
  std::string write(const Fsdp& fsdp, const Standing& standing);

 private:
  void open();
  bool wrote_old_export() const;
  bool is_own(const ExportRecord& there, const Standing& standing) const;
  std::string objection(const Standing& standing);
  std::string objection_or_other_place(const Standing& standing);
  void remember(const std::string& identity) const;

  Group& group_;
  const Settings& settings_;
  const Origin& origin_;
  const Data& data_;
  // Only the leader has these.
  fs::path path_;
  TokenizerFiles files_;
  std::optional<ExportFolder> folder_;
  std::string detour_;  // Why the export goes elsewhere than --export says, if it does.
};
