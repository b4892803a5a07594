#include "src/checkpoint/manifest.h"

#include "src/hf/safetensors.h"

// Of the manifest without its checksum, written with sorted keys and no spaces.
static std::string checksum_of(Json manifest) {
  manifest.erase("checksum");
  return checksum(to_text(manifest));
}

static i64 version_for(const Manifest& manifest) {
  const Json& settings = manifest.settings;
  if (!manifest.sources.empty() || settings.value("replicas", 1) > 1 || settings.value("quantize", "") == "nf4")
    return 3;
  return settings.value("lora_rank", 0) > 0 ? 2 : 1;
}

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DataSource, name, weight, train, val, fingerprint, place)

std::string to_text(const Manifest& manifest) {
  Json json = {{"format_version", version_for(manifest)},
               {"step", manifest.step},
               {"settings", manifest.settings},
               {"data_fingerprint", manifest.data.main},
               {"data_samples", manifest.data.samples},
               {"standing", manifest.status.value()},
               {"calm", manifest.is_stable},
               {"losses", manifest.losses},
               {"tokenizer_files", manifest.tokenizer_checksums},
               {"computed_on", manifest.computed_on},
               {"files", Json::array()}};
  if (manifest.validation) json["validation"] = *manifest.validation;
  if (!manifest.sources.empty()) json["sources"] = manifest.sources;
  for (const ShardFile& file : manifest.files) {
    Json ranges;
    for (const auto& [name, range] : file.ranges) ranges[name] = {range.begin, range.end};
    json["files"].push_back(
        {{"name", file.name}, {"bytes", file.bytes}, {"checksum", file.checksum}, {"ranges", ranges}});
  }
  json["checksum"] = checksum_of(json);
  return to_text(json, 1) + "\n";
}

static void require_inside(const fs::path& manifest, const std::string& name) {
  if (name.find('/') != std::string::npos) throw Error(manifest.string(), " names a file outside its folder.");
}

Manifest parse_manifest(const fs::path& path, const std::string& text) {
  Manifest manifest;
  use_json(path, text, [&](const Json& json) {
    if (json.at("checksum") != checksum_of(json)) throw Error(path.string(), " does not match its own checksum.");
    whole_number(path, json.at("format_version"), 1, checkpoint_format_version);
    manifest.step = whole_number(path, json.at("step"), 0, INT32_MAX);
    manifest.settings = json.at("settings").get<Json::object_t>();
    manifest.data = {json.at("data_fingerprint").get<std::string>(), json.value("data_samples", "")};
    manifest.sources = json.value("sources", DataSources{});
    for (const DataSource& source : manifest.sources) {
      whole_number(path, source.place, 0, INT64_MAX / largest_model.context);
      if (!is_weight(source.weight)) throw Error(path.string(), " has a source without a positive weight.");
    }
    if (json.contains("validation")) manifest.validation = json["validation"].get<Validation>();
    if (json.contains("standing")) {
      manifest.status = json["standing"].get<Status>();
      json.at("calm").get_to(manifest.is_stable);
      json.at("losses").get_to(manifest.losses);
      json.at("tokenizer_files").get_to(manifest.tokenizer_checksums);
    }
    for (const auto& [name, sum] : manifest.tokenizer_checksums) require_inside(path, name);
    for (const Json& entry : json.at("files")) {
      ShardFile file{entry.at("name").get<std::string>(),
                     whole_number(path, entry.at("bytes"), 0, INT64_MAX),
                     entry.at("checksum").get<std::string>(),
                     {}};
      require_inside(path, file.name);
      // A value and its two moments take 12 bytes, so the files' lengths bound what will be allocated.
      i64 room = file.bytes / 12;
      for (const auto& [name, range] : entry.at("ranges").items()) {
        const i64 begin = whole_number(path, range.at(0), 0, INT64_MAX / 2);
        file.ranges[name] = {begin, whole_number(path, range.at(1), begin + 1, begin + room)};
        room -= file.ranges[name].size();
      }
      manifest.files.push_back(std::move(file));
    }
  });
  return manifest;
}

void Checkpoint::require_cover(const Layout& layout) const {
  const std::string path = folder / "manifest.json";
  std::map<std::string, i64> covered;  // The files are listed in the order of their ranges.
  for (const ShardFile& file : manifest.files) {
    for (const auto& [name, range] : file.ranges) {
      if (range.begin != covered[name]) throw Error(path, " has a gap or an overlap in ", name, ".");
      covered[name] = range.end;
    }
  }
  for (const Piece& whole : layout.pieces()) {
    if (covered[whole.parameter->name] != whole.count)
      throw Error(path, " does not cover ", whole.parameter->name, ".");
  }
}

Source Checkpoint::source(State state) const {
  const char* suffix = saved_states[static_cast<int>(state)].second;
  // Each file's header is parsed once, when a piece first needs it.
  return [folder = folder, files = manifest.files, suffix, readers = std::map<std::string, SafetensorsReader>()](
             const Piece& piece, std::span<float> values) mutable {
    for (const ShardFile& file : files) {
      const auto stored = file.ranges.find(piece.parameter->name);
      if (stored == file.ranges.end()) continue;
      const Range wanted{std::max(stored->second.begin, piece.first),
                         std::min(stored->second.end, piece.first + piece.count)};
      if (wanted.size() <= 0) continue;
      const SafetensorsReader& reader = readers.try_emplace(file.name, folder / file.name).first->second;
      reader.read(piece.parameter->name + suffix, wanted.begin - stored->second.begin,
                  values.subspan(wanted.begin - piece.first, wanted.size()));
    }
  };
}
