// --export and --export-adapter: whether a run's model may take the place of what the folder holds.
//
//   a finished, sound model    replaces any export of ours that nobody has changed
//   an unfinished one          replaces only an earlier export of the same run
//   one that is not sound      replaces nothing
//
// The folder is locked and looked at before the first step, so that a refusal comes before the work.
#pragma once

#include "src/start/data.h"
#include "src/store/export_folder.h"

// One of the two exports. All calls are collective, and do nothing without its flag.
class Export {
 public:
  Export(Group& group, const Settings& settings, const Origin& origin, const Data& data, bool is_adapter);

  // Writes the export or withholds it, and returns a sentence that says which.
  std::string write(const Fsdp& fsdp, const Standing& standing);

 private:
  void open();
  bool wrote_old_export() const;
  bool is_own(const ExportRecord& there, const Standing& standing) const;
  std::string objection(const Standing& standing);
  std::string objection_or_other_place(const Standing& standing);
  void remember(const std::string& identity) const;
  std::string write_weights(const Fsdp& fsdp, const fs::path& file) const;
  Json config() const;
  const char* flag() const { return is_adapter_ ? "--export-adapter" : "--export"; }
  ExportKind kind() const { return is_adapter_ ? adapter_export : model_export; }

  Group& group_;
  const Settings& settings_;
  const Origin& origin_;
  const Data& data_;
  const bool is_adapter_;
  fs::path path_;
  // Only the leader has these.
  TokenizerFiles files_;
  std::optional<ExportFolder> folder_;
  std::string detour_;  // Why the export goes elsewhere than its flag says, if it does.
};

class Exporter {
 public:
  Exporter(Group& group, const Settings& settings, const Origin& origin, const Data& data)
      : model_(group, settings, origin, data, false), adapter_(group, settings, origin, data, true) {}

  // Returns a line for each export.
  std::string write(const Fsdp& fsdp, const Standing& standing);

 private:
  Export model_, adapter_;
};
