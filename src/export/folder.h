// The folder of an export: who may write there, whose files it holds, and how a new model takes their place.
//
// A file that does not match the checksum in the export's record is somebody else's, and is never replaced. A new
// export is written in a hidden folder, and moves into place only when it is whole. Only the leader has an
// ExportFolder.
#pragma once

#include "src/hf/export_record.h"

// A command that removes the files of an export from the folder, for the user to run.
std::string removal_command(const fs::path& folder);

class ExportFolder {
 public:
  // Creates and locks the folder, and completes or clears away an export that was interrupted there.
  ExportFolder(fs::path path, ExportKind kind);
  // Removes what is hidden there, and the folder itself if it was created for nothing.
  ~ExportFolder();

  // Does it hold an export of an older release? Those have no checksums, so nothing shows whether they were changed.
  bool holds_old_export() const;
  // Takes such an export's config and weights, as they are now, to be ours.
  void adopt_old_export(const Status& status);

  // Returns the record of the export that is there, if any. Throws if writing an export with these files would destroy,
  // or be mixed with, a file that is not ours.
  std::optional<ExportRecord> inspect(const TokenizerFiles& files);

  // An export takes three calls. The first returns where to write the weights, and the second the export's identity.
  fs::path begin();
  std::string stage(Json config, const Status& status, const std::string& weights_checksum,
                    const TokenizerFiles& files);
  void publish();

 private:
  void lock();
  Json config() const { return try_json_file(path_ / kind_.record); }
  void refuse_foreign_files(const std::function<bool(const std::string& name)>& is_ours) const;
  void complete_interrupted_move(const fs::path& staged);
  std::optional<ExportRecord> record() const;
  bool swap_atomically();
  void move_files(const fs::path& staged);

  ExportKind kind_;
  fs::path path_, hidden_, staged_;
  bool created_;
  std::optional<File> lock_;
  std::optional<ExportRecord> adopted_;
};
