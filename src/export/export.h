// --export and --export-adapter. The folder is locked and looked at before the first step, so that a refusal comes
// before the work.
#pragma once

#include <list>

#include "src/export/folder.h"
#include "src/export/policy.h"
#include "src/setup/run.h"

// All calls are collective.
class Export {
 public:
  Export(Group& group, const Run& run, bool is_adapter);

  // Writes the engine's weights or withholds them, and returns a sentence that says which. With LoRA, `base` is the
  // frozen model.
  std::string write(const Fsdp& fsdp, const Candidate& candidate, const Weights& base);

 private:
  void open();
  TokenizerFiles small_files(const Weights& base) const;
  bool wrote_old_export() const;
  bool is_own(const ExportRecord& there, const Status& status) const;
  std::string check(const Candidate& candidate, const TokenizerFiles& files);
  std::string write_weights(const Fsdp& fsdp, const Weights& base, const fs::path& file) const;
  void publish(const Status& status, const std::string& weights_checksum, const TokenizerFiles& files);
  const char* flag() const { return is_adapter_ ? "--export-adapter" : "--export"; }
  ExportKind kind() const { return is_adapter_ ? adapter_export : model_export; }

  Group& group_;
  const Run& run_;
  const bool is_adapter_;
  fs::path path_;
  std::optional<ExportFolder> folder_;  // Only the leader has it.
};

// Those that the run asks for.
std::list<Export> open_exports(Group& group, const Run& run);
