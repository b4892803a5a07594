// A checkpoint's manifest.json: its step and settings, and which elements of which parameter each file holds.
// Ranges are of parameters, not of a rank's slices, so any number of ranks can read what any other wrote.
#pragma once

#include <map>
#include <vector>

#include "src/layout.h"
#include "src/settings.h"
#include "src/store/file.h"

constexpr i64 checkpoint_format_version = 1;

struct ShardFile {
  std::string name;
  i64 bytes = 0;
  std::string checksum;
  std::map<std::string, Range> ranges;  // By parameter name.
};

struct Manifest {
  i64 step = 0;
  Settings settings;
  std::string data_fingerprint;
  std::vector<ShardFile> files;
};

std::string to_text(const Manifest& manifest);

// Throws unless the checksum matches, the settings are sound, and the ranges cover each parameter exactly once.
Manifest parse_manifest(const fs::path& path, const std::string& text);

// 0 if the text does not say.
i64 format_version_of(const std::string& text);
