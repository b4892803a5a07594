// The folder that --export names: who may write there, whose files it holds, and how a new model takes their place.
//
// An export's config.json records the checksum of every file that we wrote, and its own. A file that does not match is
// somebody else's. A new export is written in a hidden folder, and moves into place only when it is whole.
// PEFT warns of any key that it does not know, so an adapter's export has that record in a file of its own.
// Only the leader has an ExportFolder.
#pragma once

#include "src/store/standing.h"
#include "src/store/tokenizer_files.h"

// The two files that differ between the export of a model and that of an adapter.
struct ExportKind {
  const char *config, *weights;
};
constexpr ExportKind model_export{"config.json", "model.safetensors"};
constexpr ExportKind adapter_export{"train_gpt_export.json", "adapter_model.safetensors"};

// What an export's config.json says about it.
struct ExportRecord {
  Standing standing;
  std::map<std::string, std::string> checksums;  // By the file's name.
  std::string identity;                          // The checksum of the config itself, and so of all the rest.
};

// Returns nothing unless we wrote this config.json, just as it is.
std::optional<ExportRecord> read_export_record(const Json& config);

// Every file that an export of either kind may have.
std::vector<std::string> export_names();
// A command that removes those of them that the folder has, for the user to run.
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
  void adopt_old_export(const Standing& standing);

  // Returns the record of the export that is there, if any. Throws if writing an export with these files would destroy,
  // or be mixed with, a file that is not ours.
  std::optional<ExportRecord> inspect(const TokenizerFiles& files);

  // An export takes three calls. The first returns where to write the weights, and the second the export's identity.
  fs::path begin();
  std::string stage(Json config, const Standing& standing, const std::string& weights_checksum,
                    const TokenizerFiles& files);
  void publish();

 private:
  void lock();
  Json config() const;
  std::optional<ExportRecord> record() const;
  bool trade_places();
  void move_files(const fs::path& staged);

  ExportKind kind_;
  fs::path path_, hidden_, staged_;
  bool created_;
  std::optional<File> lock_;
  std::optional<ExportRecord> adopted_;
};
