// How train_gpt recognises its own exports. An export's config.json has the status of its weights, the checksum of
// every file that we wrote, and its own. PEFT warns of keys that it does not know, so an adapter has these in another
// file.
#pragma once

#include "src/config/status.h"
#include "src/hf/peft.h"

// The two files that differ between the export of a model and that of an adapter.
struct ExportKind {
  const char *record, *weights;
};
constexpr ExportKind model_export{"config.json", "model.safetensors"};
constexpr ExportKind adapter_export{"train_gpt_export.json", adapter_weights_name};

// Every file that an export of either kind may have.
inline std::vector<std::string> export_names() {
  std::vector<std::string> names = {model_export.record, model_export.weights, adapter_export.record,
                                    adapter_export.weights, adapter_config_name};
  names.insert(names.end(), std::begin(tokenizer_file_names), std::end(tokenizer_file_names));
  return names;
}

struct ExportRecord {
  Status status;
  std::map<std::string, std::string> checksums;  // By the file's name.
  std::string identity;                          // The checksum of the record's file, and so of all the rest.
};
constexpr const char* export_record_key = "train_gpt_export";

inline std::string identity_of(Json config) {
  config[export_record_key].erase("checksum");
  return checksum(to_text(config));
}

// Returns nothing unless we wrote this JSON, just as it is.
inline std::optional<ExportRecord> read_export_record(const Json& config) {
  try {
    const Json& record = config.at(export_record_key);
    if (record.at("checksum") != identity_of(config)) return {};
    return ExportRecord{record.at("standing"), record.at("files"), record.at("checksum")};
  } catch (const Json::exception&) {
    return {};
  }
}
