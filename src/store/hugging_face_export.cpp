// Writing a Hugging Face folder. It is written in a folder of its own first, and put in place only when it is whole.
#include <fcntl.h>

#include <set>

#include "src/data/vocabulary.h"
#include "src/store/hugging_face.h"

namespace {

constexpr const char* staging_name = ".export_in_progress";
constexpr const char* files_key = "train_gpt_files";  // In config.json, this lists what the export wrote.

// The files in a folder that an earlier export wrote. The first release kept no list, and wrote any of eight names.
std::set<std::string> earlier_export(const fs::path& folder) {
  std::set<std::string> names;
  for (const fs::path& path :
       {folder / "config.json", folder / staging_name / "config.json", folder / staging_name / "replaced"}) {
    const Json config = try_json(is_there(path) ? read_file(path, most_json_bytes) : "");
    if (!config.is_object() || !config.contains(byte_level_key)) continue;
    names.merge(config.value(files_key, std::set<std::string>(export_names, export_names + 8)));
  }
  return names;
}

// Puts the export that is in the staging folder in place. Wherever this is killed, the folder is never a mixture of two
// models that would open.
void publish(const fs::path& folder) {
  const fs::path staged = folder / staging_name;
  const std::set<std::string> ours = earlier_export(folder);
  std::error_code failed;
#ifdef RENAME_EXCHANGE
  // If the folder holds nothing else, the two folders trade places, which is one step.
  const fs::path beside = cat(fs::canonical(folder).string(), staging_name);
  const auto is_ours = [&](const fs::path& path) { return path == staged || ours.contains(path.filename()); };
  if (std::all_of(fs::directory_iterator(folder), {}, is_ours) && !is_same_place(folder, ".")) {
    for (const fs::path& left_by_a_kill : {beside, staged / "replaced"}) fs::remove_all(left_by_a_kill, failed);
    fs::permissions(staged, fs::status(folder).permissions(), failed);
    fs::rename(staged, beside, failed);
    if (!failed && renameat2(AT_FDCWD, beside.c_str(), AT_FDCWD, fs::canonical(folder).c_str(), RENAME_EXCHANGE) == 0) {
      sync_folder(beside.parent_path());
      fs::remove_all(beside, failed);
      return;
    }
    if (!failed) fs::rename(beside, staged);
  }
#endif
  // Otherwise the files move one by one. Without its config.json the folder is no model, so that goes first and
  // comes back last.
  if (is_there(folder / "config.json")) rename_durably(folder / "config.json", staged / "replaced");
  for (const char* name : export_names) {
    if (name == std::string("config.json")) continue;
    if (is_there(staged / name)) {
      rename_durably(staged / name, folder / name);
    } else if (ours.contains(name)) {
      fs::remove(folder / name);  // That model's tokenizer is not this one's.
    }
  }
  rename_durably(staged / "config.json", folder / "config.json");
  fs::remove_all(staged, failed);
}

// Some programs look for the token that ends an answer in config.json, and others in generation_config.json, so the two
// must agree. The second may list several. Unless the config has a list too, it gets the first of them.
void take_stop_token(Json& config, const std::map<std::string, std::string>& files) {
  const auto file = files.find("generation_config.json");
  const Json generation = file == files.end() ? Json() : try_json(file->second);
  const Json stops = generation.is_object() ? generation.value("eos_token_id", Json()) : Json();
  if (stops.empty()) return;
  config["eos_token_id"] = stops.is_array() && !config["eos_token_id"].is_array() ? stops[0] : stops;
}

}  // namespace

// The files other than the weights and the config, by name.
std::map<std::string, std::string> Export::side_files() const {
  std::map<std::string, std::string> files;
  if (tokenizer == byte_tokenizer) files = byte_tokenizer_files();
  const auto copy = [&](const fs::path& source, const char* name) {
    if (source.is_absolute() && is_there(source / name)) files.emplace(name, read_file(source / name, most_json_bytes));
  };
  for (const char* name : {"tokenizer_config.json", "special_tokens_map.json"}) copy(chat_sources[0], name);
  for (const fs::path& source : chat_sources) {
    for (const char* name : {"chat_template.jinja", "generation_config.json"}) copy(source, name);
  }
  for (const char* name : std::span(export_names).subspan(2)) copy(tokenizer, name);
  return files;
}

void Export::require_replaceable() const {
  const std::set<std::string> ours = earlier_export(folder);
  const std::map<std::string, std::string> files = side_files();
  for (const std::string name : export_names) {
    if (!is_there(folder / name) || ours.contains(name)) continue;
    if (files.contains(name) && files.at(name) == read_file(folder / name, most_json_bytes)) continue;
    throw Error(folder.string(), " holds a ", name, " that train_gpt did not export. Move it, or name another folder.");
  }
}

void Export::write_beside_weights(const fs::path& staged) const {
  Json json = write_config(config);
  const bool byte_level = tokenizer == byte_tokenizer;
  const Json separator = byte_level ? Json() : Json(Vocabulary(tokenizer, config.vocab).start().front());
  for (const char* key : {"bos_token_id", "eos_token_id"}) json.emplace(key, separator);  // The source's own stay.
  take_stop_token(json, side_files());
  json.update({{"torch_dtype", type == Type::bf16 ? "bfloat16" : "float32"},
               {byte_level_key, byte_level},
               {files_key, {"config.json", "model.safetensors"}}});

  for (const char* name : std::span(export_names).subspan(2)) fs::remove(staged / name);  // A kill may have left it.
  for (const auto& [name, contents] : side_files()) {
    write_file(staged / name, contents);
    // A file that was in the folder already, as the tokenizer's own, stays its owner's.
    if (!is_there(folder / name) || earlier_export(folder).contains(name)) json[files_key].push_back(name);
  }
  require_replaceable();  // This was checked before training, but that may be days ago.
  write_file(staged / "config.json", to_text(json, 2) + "\n");
}

void Export::write(const Fsdp& fsdp) const {
  Group& group = fsdp.comm.host();
  std::optional<SafetensorsWriter> writer;
  group.on_leader([&] {
    std::vector<std::pair<std::string, Shape>> tensors;
    for (const Piece& whole : fsdp.layout.pieces()) {
      for (const Stored& stored : stored_as(config, *whole.parameter)) tensors.emplace_back(stored.name, stored.shape);
    }
    make_folder(folder / staging_name);
    writer.emplace(folder / staging_name / "model.safetensors", tensors, type);
  });

  for (i64 unit = 0; unit < fsdp.layout.unit_count(); ++unit) {
    const std::vector<float> whole = group.join_on_leader(read_state(fsdp, State::master, unit, fsdp.owned(unit)));
    group.on_leader([&] {
      // The parts of a fused parameter follow each other in the file as they do in memory.
      for (const Parameter& parameter : fsdp.layout.units[unit].parameters) {
        const std::span<const float> values(&whole[parameter.offset], parameter.size());
        require_finite(values, parameter.name);
        std::vector<float> turned(stored_as(config, parameter)[0].transposed ? parameter.size() : 0);
        transpose(turned.data(), values.data(), parameter.rows, parameter.cols, {0, std::ssize(turned)});
        writer->append(turned.empty() ? values : turned);
      }
    });
  }

  group.on_leader([&] {
    writer->sync();
    write_beside_weights(folder / staging_name);
    publish(folder);
  });
}
