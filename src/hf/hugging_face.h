// Hugging Face's model folders: a config.json, the weights in safetensors files, and a tokenizer.
#pragma once

#include "src/base/json.h"
#include "src/fsdp/state.h"
#include "src/hf/safetensors.h"
#include "src/hf/tokenizer_files.h"

// ---- config.json ----

// Refuses a model that we would compute differently, naming the key. `path` is for messages.
ModelConfig read_config(const fs::path& path, const Json& json);
Json write_config(const ModelConfig& model);

// In config.json, this says whether we trained the model on the bytes of a text.
constexpr const char* byte_level_key = "train_gpt_byte_level";

// ---- Weights ----

// One of the tensors in which a parameter is stored. It holds that range of the parameter's elements.
struct Stored {
  std::string name;
  Shape shape;
  Range range;
  bool transposed = false;
};

std::vector<Stored> stored_tensors(const Parameter& parameter);

// Reads a piece from the tensors in which its parameter is stored. `read` gives a named one's elements from `first` on.
using ReadTensor = std::function<void(const std::string& name, i64 first, std::span<float> values)>;
void read_stored(const Piece& piece, std::span<float> values, const ReadTensor& read);

// Wrappers such as torch.compile, DDP and FSDP put their own attribute into the names of the tensors that they save,
// and a model that was saved without its head lacks the first part of each name. This leaves all of those out.
std::string bare_name(const std::string& name);

void refuse_lfs_pointer(const fs::path& path);

// Writes the wanted elements of the transpose of `from`.
inline void transpose(float* to, const float* from, i64 from_rows, i64 from_cols, Range wanted) {
  for (i64 i = wanted.begin; i < wanted.end; ++i)
    to[i - wanted.begin] = from[i % from_rows * from_cols + i / from_rows];
}

// ---- Reading a folder ----

class Pretrained {
 public:
  // Reads the config, and checks every tensor's name and shape.
  explicit Pretrained(const fs::path& folder);

  // This is a Source. It reads no more of the files than the piece needs.
  void read(const Piece& piece, std::span<float> values) const;

  ModelConfig config;
  std::vector<fs::path> files;  // Those that are read: the config, and then the weights.

 private:
  void open_weights(const fs::path& path);
  void read(const std::string& name, i64 first, std::span<float> values) const;

  std::vector<SafetensorsReader> readers_;
  std::map<std::string, std::pair<size_t, std::string>> tensors_;  // From a bare name to a reader and the name there.
};

// ---- Writing a folder ----

// An export's config.json. `separator` is the token between documents, which a model that reads bytes does not have.
Json exported_config(const ModelConfig& model, Type type, std::optional<int> separator, const TokenizerFiles& files);

// A file of weights. The values of these whole parameters must follow, in this order.
class WeightsWriter {
 public:
  WeightsWriter(const fs::path& file, const std::vector<Piece>& parameters, Type type);

  void append(const Parameter& parameter, std::span<const float> values);
  std::string finish();  // Returns the file's checksum.

 private:
  SafetensorsWriter writer_;
};

// This is collective. The leader receives one trained unit at a time, and writes it to `file`. Returns its checksum.
std::string export_weights(const Fsdp& fsdp, Type type, const fs::path& file);

// Does the folder hold just these weights, exactly or rounded to bf16?
bool is_export_of(const fs::path& folder, const Source& weights);
