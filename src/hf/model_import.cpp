// Reading a Hugging Face folder's weights, which are in one file or in several that an index lists.
#include <set>

#include "src/base/words.h"
#include "src/hf/hugging_face.h"
#include "src/model/family.h"

std::string bare_name(const std::string& name) {
  static const std::set<std::string> wrappers = {
      "_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "transformer", "model"};
  std::string kept;
  std::istringstream parts(name);
  for (std::string part; std::getline(parts, part, '.');) kept += wrappers.contains(part) ? "" : part + ".";
  return kept;
}

std::vector<Stored> stored_tensors(const Parameter& parameter) {
  const StoredForm& form = parameter.stored;
  const std::string name = form.prefix + parameter.name;
  const auto shape_of = [&](i64 elements) {
    if (!parameter.is_matrix) return Shape{elements};
    const i64 rows = elements / parameter.cols;
    return form.transposed ? Shape{parameter.cols, rows} : Shape{rows, parameter.cols};
  };
  if (form.parts.empty()) return {{name, shape_of(parameter.size()), {0, parameter.size()}, form.transposed}};

  std::vector<Stored> stored;
  i64 begin = 0;
  for (const auto& [word, count] : form.parts) {
    const i64 elements = parameter.is_matrix ? count * parameter.cols : count;
    stored.push_back({form.name_of_part(name, word), shape_of(elements), {begin, begin + elements}});
    begin += elements;
  }
  return stored;
}

void read_stored(const Piece& piece, std::span<float> values, const ReadTensor& read) {
  const Parameter& parameter = *piece.parameter;
  for (const Stored& stored : stored_tensors(parameter)) {
    const Range wanted{std::max(stored.range.begin, piece.first),
                       std::min(stored.range.end, piece.first + piece.count)};
    if (stored.transposed) {
      std::vector<float> whole(parameter.size());  // Our rows are its columns, so they are spread all through it.
      read(stored.name, 0, whole);
      transpose(values.data(), whole.data(), parameter.cols, parameter.rows, wanted);
    } else if (wanted.size() > 0) {
      read(stored.name, wanted.begin - stored.range.begin, values.subspan(wanted.begin - piece.first, wanted.size()));
    }
  }
}

void refuse_lfs_pointer(const fs::path& path) {
  if (File(path, File::Mode::read).read_start(64).starts_with("version https://git-lfs")) {
    throw Error(path.string(),
                " is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder, or fetch the ",
                "model with scripts/convert.py.");
  }
}

void Pretrained::open_weights(const fs::path& path) {
  refuse_lfs_pointer(path);
  files.push_back(path);
  for (const auto& [name, entry] : readers_.emplace_back(path).entries())
    tensors_[bare_name(name)] = {readers_.size() - 1, name};
}

Pretrained::Pretrained(const fs::path& folder) : files{folder / "config.json"} {
  // Any full weights beside an adapter are those of its base, so reading them would ignore the adapter.
  if (is_there(folder / "adapter_config.json")) {
    throw Error(folder.string(), " holds a PEFT adapter. Name it with --adapter, and with --model a folder that ",
                "holds only the model that it adapts.");
  }
  std::string named;  // The config may name the file of weights, or their index. transformers then reads no other.
  use_json(files[0], read_file(files[0], most_json_bytes), [&](const Json& json) {
    config = read_config(files[0], json);
    if (json.contains("transformers_weights") && !json["transformers_weights"].is_null())
      named = json["transformers_weights"].get<std::string>();
  });

  // Only the files that the index names are read. A folder may hold another copy of the weights beside them.
  const char* usual = is_there(folder / "model.safetensors") ? "model.safetensors" : "model.safetensors.index.json";
  const fs::path path = folder / (named.empty() ? usual : named);
  if (!is_there(path) && !named.empty()) {
    throw Error(files[0].string(), " has \"transformers_weights\": ", to_text(Json(named)),
                ", but there is no such file. Fetch it, or take the key out.");
  }
  if (!is_there(path)) {
    throw Error(folder.string(), " has no model.safetensors. If its weights are in a pickle, run: scripts/convert.py ",
                shell_word(folder), " NEW_FOLDER. To train its architecture from random weights, use --model ",
                shell_word(files[0]));
  }
  if (path.extension() == ".json") {
    use_json(path, read_file(path, most_json_bytes), [&](const Json& json) {
      const Json& map = json.at("weight_map");
      for (const Json& name : std::set(map.begin(), map.end())) open_weights(folder / name.get<std::string>());
    });
  } else {
    open_weights(path);
  }

  const Layout layout = make_layout(config, 1);
  // Of two tensors that are tied, either may be the one that was saved.
  const auto head = tensors_.find(bare_name("lm_head.weight"));
  if (config.tied && head != tensors_.end())
    tensors_.emplace(bare_name(layout.pieces()[0].parameter->name), head->second);
  for (const Piece& whole : layout.pieces()) {
    for (const Stored& stored : stored_tensors(*whole.parameter)) {
      if (!tensors_.contains(bare_name(stored.name)))
        throw Error(folder.string(), " has no tensor named ", stored.name, ".");
      const auto& [reader, name] = tensors_.at(bare_name(stored.name));
      if (readers_[reader].entry(name).shape == stored.shape) continue;
      throw Error(readers_[reader].path().string(), " has ", name, " of shape ",
                  to_text(Json(readers_[reader].entry(name).shape)), ", but config.json implies ",
                  to_text(Json(stored.shape)), ".");
    }
  }
  const std::string next_block = bare_name(cat(make_family(config)->block_prefix(), config.layers));
  if (const auto more = tensors_.lower_bound(next_block); more != tensors_.end() && more->first.starts_with(next_block))
    throw Error(folder.string(), " has more layers than the ", config.layers, " in config.json.");
}

void Pretrained::read(const std::string& name, i64 first, std::span<float> values) const {
  const auto& [reader, its_name] = tensors_.at(bare_name(name));
  readers_[reader].read(its_name, first, values);
  require_finite(values, cat(its_name, " in ", readers_[reader].path().string()));
}

void Pretrained::read(const Piece& piece, std::span<float> values) const {
  const Parameter& parameter = *piece.parameter;
  read_stored(piece, values, [&](const std::string& name, i64 first, auto part) { read(name, first, part); });

  // Parameter 0 is the token table. A tied model may store a copy of it as the head.
  if (parameter.id != 0 || !config.tied || !tensors_.contains(bare_name("lm_head.weight"))) return;
  std::vector<float> head(piece.count);
  read("lm_head.weight", piece.first, head);
  if (std::ranges::equal(head, values)) return;
  throw Error(files[1].string(), " has an untied head: lm_head.weight differs from ", parameter.name,
              config.facts().may_be_untied ? ". Set \"tie_word_embeddings\" to false in config.json."
                                           : ", and train_gpt ties the two.");
}
