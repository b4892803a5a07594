// The contents of a Hugging Face folder. src/export says how they get there.
#include "kernels/floats.h"
#include "src/hf/hugging_face.h"
#include "src/model/family.h"

Json exported_config(const ModelConfig& model, Type type, std::optional<int> separator, const TokenizerFiles& files) {
  Json json = write_config(model);
  json.update({{"torch_dtype", type == Type::bf16 ? "bfloat16" : "float32"}, {byte_level_key, !separator}});
  for (const char* key : {"bos_token_id", "eos_token_id"})
    json.emplace(key, separator ? Json(*separator) : Json());  // The source's own stay.

  // Some programs look for the token that ends an answer in config.json, and others in generation_config.json, so the
  // two must agree. The second may list several. Unless the config has a list too, it gets the first of them.
  const Json stops = settings_in(files, "generation_config.json").value("eos_token_id", Json());
  if (!stops.empty()) json["eos_token_id"] = stops.is_array() && !json["eos_token_id"].is_array() ? stops[0] : stops;
  return json;
}

static std::vector<std::pair<std::string, Shape>> tensors_of(const std::vector<Piece>& parameters) {
  std::vector<std::pair<std::string, Shape>> tensors;
  for (const Piece& whole : parameters) {
    for (const Stored& stored : stored_tensors(*whole.parameter)) tensors.emplace_back(stored.name, stored.shape);
  }
  return tensors;
}

WeightsWriter::WeightsWriter(const fs::path& file, const std::vector<Piece>& parameters, Type type)
    : writer_(file, tensors_of(parameters), type) {}

// The parts of a fused parameter follow each other in the file as they do in memory.
void WeightsWriter::append(const Parameter& parameter, std::span<const float> values) {
  require_finite(values, parameter.name);
  std::vector<float> turned(parameter.stored.transposed ? parameter.size() : 0);
  transpose(turned.data(), values.data(), parameter.rows, parameter.cols, {0, std::ssize(turned)});
  writer_.append(turned.empty() ? values : turned);
}

std::string WeightsWriter::finish() {
  writer_.sync();
  return writer_.checksum();
}

std::string export_weights(const Fsdp& fsdp, Type type, const fs::path& file) {
  Group& group = fsdp.comm.host();
  std::optional<WeightsWriter> writer;
  group.on_leader([&] { writer.emplace(file, fsdp.layout.pieces(), type); });
  for (const i64 unit : fsdp.layout.trained) {
    // A run in bf16 has validated its own bf16 weights. Rounding the master copy anew would lose its small updates.
    const UnitState mine = fsdp.state(unit, fsdp.owned(unit));
    const Tensor values = type == Type::bf16 ? mine.weights : pick(mine, State::master);
    const std::vector<float> whole = group.join_on_leader(download_floats(fsdp.device, values));
    group.on_leader([&] {
      for (const Parameter& parameter : fsdp.layout.units[unit].parameters)
        writer->append(parameter, std::span(whole).subspan(parameter.offset, parameter.size()));
    });
  }
  return group.ask_leader([&] { return writer->finish(); });
}

// Is it the value itself, or the bf16 on either side of that?
static bool is_rounding_of(float exported, float value) {
  const std::uint32_t below = same_bits<std::uint32_t>(value) & 0xffff0000;
  const bool is_exact = same_bits<float>(below) == value;
  return exported == value ||
         (!is_exact && (exported == same_bits<float>(below) || exported == same_bits<float>(below + 0x10000)));
}

bool is_export_of(const fs::path& folder, const Source& weights) {
  try {
    const Pretrained exported(folder);
    const Layout layout = make_layout(exported.config, 1);
    return std::ranges::all_of(layout.pieces(), [&](const Piece& whole) {
      std::vector<float> theirs(whole.count), ours(whole.count, NAN);
      exported.read(whole, theirs);
      weights(whole, ours);
      return std::ranges::equal(theirs, ours, is_rounding_of);
    });
  } catch (const Error&) {
    return false;
  }
}
