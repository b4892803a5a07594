// libFuzzer's entry to every reader of users' files. An input's first byte picks the file that the rest replaces,
// in a folder that is otherwise sound. A reader may succeed or throw an Error; anything else is a finding, and
// becomes a case in dev/tests/unit. The first run fills the corpus with the sound files.
#include <unistd.h>

#include <fstream>

#include "src/checkpoint/manifest.h"
#include "src/data/corpus.h"
#include "src/data/vocabulary.h"
#include "src/hf/hugging_face.h"
#include "src/model/family.h"
#include "src/setup/saved_settings.h"

namespace {

struct Target {
  const char* file;
  void (*read)(const fs::path& folder);
  std::string sound = {};
};

void read_all(const ModelConfig& shape, const Source& source) {
  const Layout layout = make_layout(shape, 1);
  for (Piece piece : layout.pieces()) {
    std::vector<float> values(piece.count = std::min<i64>(piece.count, 1 << 16));
    source(piece, values);
  }
}

// The checksums are left out or made right: they would stop every mutation at the door.
void read_checkpoint(const fs::path& folder) {
  std::string text = read_file(folder / "manifest.json", most_json_bytes);
  use_json("manifest.json", text, [&](Json json) {
    json.erase("checksum");
    json["checksum"] = checksum(to_text(json));
    text = to_text(json);
  });
  const Checkpoint checkpoint{folder, parse_manifest("manifest.json", text)};
  const ModelConfig model = restore_settings("manifest.json", ".", checkpoint.manifest.settings).settings.model;
  checkpoint.require_cover(make_layout(model, 1));
  for (const auto& saved : saved_states) read_all(model, checkpoint.source(saved.first));
}

void read_pretrained(const fs::path& folder) {
  const Pretrained model(folder);
  read_all(model.config, [&](const Piece& piece, std::span<float> values) { model.read(piece, values); });
  read_config("written", write_config(model.config));
}

// A Llama's config, which is read without its weights.
void read_llama_config(const fs::path& folder) {
  use_json("llama.json", read_file(folder / "llama.json", most_json_bytes),
           [](const Json& json) { write_config(read_config("llama.json", json)); });
}

void read_data(const fs::path& folder) {
  const Corpus corpus("--train-data", folder / "data");
  corpus.fingerprint();
  corpus.fingerprint_of_samples();
  corpus.check(200);
}

void read_vocabulary(const fs::path& folder) { Vocabulary(folder, 300).decode({0, 1, 2, 299}); }

struct Bench {
  const fs::path folder = fs::temp_directory_path() / cat("train_gpt_fuzz_", getpid());
  std::vector<Target> targets = {{"manifest.json", read_checkpoint}, {"rank_00001.safetensors", read_checkpoint},
                                 {"config.json", read_pretrained},   {"model.safetensors", read_pretrained},
                                 {"llama.json", read_llama_config},  {"data", read_data},
                                 {"vocab.json", read_vocabulary}};

  void put(const char* name, std::string_view bytes) const { File(folder / name, File::Mode::replace).write(bytes); }

  Bench() {
    fs::copy("dev/tests/data/format_1/checkpoints/step_00000003", folder);
    put("config.json", R"({"model_type":"gpt2","n_layer":1,"n_head":1,"n_embd":2,"n_positions":3,"vocab_size":5})");
    put("llama.json", R"({"model_type":"qwen3","use_sliding_window":true,"layer_types":["sliding_attention"],)"
                      R"("rope_scaling":{"rope_type":"llama3","factor":8},"attention_bias":true})");
    put("vocab.json", R"({"Ġa":0,"<|endoftext|>":2})");
    const int header[257] = {20240520, 1, 2};
    put("data", {reinterpret_cast<const char*>(header), sizeof header});
    std::vector<std::pair<std::string, Shape>> tensors;
    const Layout layout = make_layout({1, 1, 2, 3, 5}, 1);
    for (const Piece& whole : layout.pieces())
      tensors.emplace_back(whole.parameter->name, stored_tensors(*whole.parameter)[0].shape);
    SafetensorsWriter(folder / "model.safetensors", tensors).append(std::vector<float>(layout.parameter_count));

    for (Target& target : targets) {
      target.sound = read_file(folder / target.file, most_json_bytes);
      target.read(folder);
    }
  }
  ~Bench() { fs::remove_all(folder); }
};

const Bench& bench() {
  static const Bench the_bench;
  return the_bench;
}

}  // namespace

// The corpus folder is the last argument.
extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  const fs::path corpus = (*argv)[*argc - 1];
  for (size_t i = 0; fs::is_directory(corpus) && i < bench().targets.size(); ++i) {
    std::ofstream(corpus / bench().targets[i].file) << static_cast<char>(i) << bench().targets[i].sound;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* bytes, size_t size) {
  if (size == 0) return 0;
  const Target& target = bench().targets[static_cast<unsigned char>(bytes[0]) % bench().targets.size()];
  bench().put(target.file, {bytes + 1, size - 1});
  try {
    target.read(bench().folder);
  } catch (const Error& error) {
    if (!*error.what()) std::abort();  // An empty message would pass for success between ranks.
  }
  bench().put(target.file, target.sound);
  return 0;
}
