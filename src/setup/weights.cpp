#include "src/setup/weights.h"

#include "src/checkpoint/inventory.h"
#include "src/comm/same_files.h"
#include "src/data/vocabulary.h"
#include "src/hf/export_record.h"
#include "src/model/lora.h"

namespace {

// A run may export into its own folder, and then train on.
void refuse_if_ambiguous(const fs::path& folder) {
  const std::vector<i64> steps = list_checkpoints(folder);
  if (steps.empty()) return;
  const std::optional<Checkpoint> newest = read_if_complete(folder, steps[0]);
  if (newest && is_export_of(folder, newest->source(State::master))) return;
  throw Error("--model ", folder.string(), " is ambiguous: it holds both an export and a run whose newest checkpoint ",
              "has other weights. For that checkpoint, use --model ", shell_word(checkpoint_folder(folder, steps[0])),
              ". For the export, copy its files to a folder of their own, and name that.");
}

[[noreturn]] void refuse_unknown(const std::string& name, const OpenOptions& how) {
  const std::string given = cat(how.flag, " ", name),
                    convert = cat("run: scripts/convert.py ", shell_word(name), " FOLDER");
  if (how.only_checkpoints) throw Error(given, " is no checkpoint. Name one such as RUN/checkpoints/step_00000100.");
  if (is_there(name + "/.")) throw Error(given, " has neither a config.json nor a checkpoint in it.");
  if (how.flag != "--model") throw Error(given, " is missing.");
  if (is_there(name)) {
    throw Error(given, " is a file. Name the folder of a Hugging Face model or a checkpoint, or a config.json. ",
                "For an llm.c model file, first ", convert);
  }
  throw Error(given, " is neither a folder nor a size (tiny, d6, d12, d24 ... d84, gpt3:c384 ... gpt3:c12288, ",
              "llama:tiny, llama:135m, llama:1b, llama:8b, llama:13b, llama:70b). To fetch a model of that name, ",
              convert);
}

// An adapter counts as a model here, so that Pretrained can say why it is not enough.
std::string kind_of(const fs::path& path, const OpenOptions& how) {
  if (how.flag == "--model" && path.extension() == ".json" && is_there(path) && !is_there(path / ".")) return "config";
  if (!how.only_checkpoints && (is_there(path / "config.json") || is_there(path / adapter_config_name))) return "model";
  if (is_there(path / "manifest.json") || is_there(path / "rank_00000.safetensors")) return "checkpoint";
  return is_there(checkpoints_of(path)) ? "run" : "";
}

// Takes the values and the files from a Pretrained or a PeftAdapter.
template <class Reader>
void read_from(const std::shared_ptr<Reader>& reader, Weights& weights) {
  weights.read = [reader](const Piece& piece, std::span<float> values) { reader->read(piece, values); };
  weights.files = {reader->files.rbegin(), reader->files.rend()};
}

Weights open_model_folder(const fs::path& folder, bool config_is_enough) {
  Weights weights;
  const fs::path config = folder / "config.json";
  if (!config_is_enough || !is_there(config)) read_from(std::make_shared<Pretrained>(folder), weights);
  use_json(config, read_file(config, most_json_bytes), [&](const Json& json) {
    weights.settings.model = read_config(config, json);
    if (holds_vocabulary(folder)) weights.found.tokenizer = fs::canonical(folder);
    if (json.value(byte_level_key, false)) weights.found.tokenizer = byte_tokenizer;
    const std::optional<ExportRecord> record = read_export_record(json);
    if (record) weights.status = record->status;
    weights.is_ours = record && !fs::is_symlink(config);  // The hub's cache links to its files.
  });
  return weights;
}

// A config without weights is like a named size, whose values the seed draws.
Weights open_config(const fs::path& file) {
  Weights weights;
  use_json(file, read_file(file, most_json_bytes), [&](const Json& json) {
    if (!json.contains("model_type"))
      throw Error("--model ", file.string(), " has no \"model_type\", so it is no model's config.");
    weights.settings.model = read_config(file, json);
  });
  weights.name = file.filename();
  weights.files = {file};
  return weights;
}

Weights open_adapter(const fs::path& folder, const ModelConfig& adapted) {
  const auto adapter = std::make_shared<PeftAdapter>(folder, adapted);
  Weights weights;
  read_from(adapter, weights);
  weights.settings.lora = adapter->config;
  const Json json = try_json_file(folder / adapter_export.record);
  if (const std::optional<ExportRecord> record = read_export_record(json)) {
    weights.status = record->status;
    weights.found.base.fingerprint = json.value("base_fingerprint", "");
  }
  return weights;
}

}  // namespace

Weights open_weights(Group& world, const std::string& name, const OpenOptions& how, Messages& messages) {
  Weights weights;
  if (const std::optional<ModelConfig> size = named_model(name); size && how.flag == "--model") {
    weights.name = name;
    weights.settings.model = *size;
    return weights;
  }

  const std::string kind = how.adapted ? "adapter" : world.ask_leader([&] { return kind_of(name, how); });
  if (kind == "checkpoint") return weights_of(world, open_checkpoint(world, name));
  if (kind == "config") {
    world.agree([&] { weights = open_config(name); });
    require_same_files(world, name, weights.files);
    messages.push_back(
        cat("The weights are random: ", name, " gives only the architecture. For a model's own, name its folder."));
    return weights;
  }
  if (kind != "model" && kind != "adapter") {
    std::vector<fs::path> damaged;
    if (const auto newest = kind == "run" ? find_checkpoint(world, name, damaged, messages) : std::nullopt)
      return weights_of(world, *newest);
    world.on_leader([&] { refuse_unknown(name, how); });
  }

  if (how.flag == "--model" && !how.config_is_enough) world.on_leader([&] { refuse_if_ambiguous(name); });
  world.agree([&] {
    weights = how.adapted ? open_adapter(name, *how.adapted) : open_model_folder(name, how.config_is_enough);
    weights.name = fs::canonical(name);
  });
  require_same_files(world, name, weights.files);
  return weights;
}

Weights weights_of(Group& world, const Checkpoint& checkpoint) {
  const Manifest& manifest = checkpoint.manifest;
  const fs::path &folder = checkpoint.folder, tokenizer = checkpoint.tokenizer_folder();
  Weights weights;
  world.agree([&] {
    weights.Description::operator=(
        restore_settings(folder / "manifest.json", checkpoint.run_folder(), manifest.settings));
    checkpoint.require_cover(make_layout(weights.settings, 1));
    // The checkpoint's own copy takes the place of the folder that the tokenizer first came from.
    if (manifest.status && weights.found.tokenizer != byte_tokenizer)
      weights.found.tokenizer = holds_vocabulary(tokenizer) ? fs::canonical(tokenizer) : "";
    weights.name = fs::canonical(folder);
  });
  const bool is_finished = manifest.step >= weights.settings.optimizer.steps;
  weights.status = manifest.status.value_or(Status{.run = "", .step = manifest.step, .finished = is_finished});
  weights.checkpoint = std::make_shared<Checkpoint>(checkpoint);
  weights.read = checkpoint.source(State::master);
  weights.is_ours = true;
  for (const ShardFile& file : manifest.files) weights.files.push_back(folder / file.name);
  weights.files.push_back(folder / "manifest.json");
  return weights;
}

std::string fingerprint_of(Group& world, const Weights& weights) {
  const Layout layout = make_layout(weights.settings.model, world.size());
  u64 mine = 0;
  world.agree([&] {
    for (const Piece& piece : layout.pieces(world.rank())) {
      for (const Piece& part : piece.in_parts()) {
        std::vector<float> values(part.count);
        weights.read(part, values);
        mine += hash_piece(part, State::master, values);
      }
    }
  });
  return hex(world.sum(mine));
}
