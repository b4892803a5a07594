#include "src/hf/safetensors.h"

#include <algorithm>
#include <bit>

#include "kernels/numerics.h"
#include "src/base/json.h"

static_assert(std::endian::native == std::endian::little, "every file format here is little-endian");

// 0 for a type that we never read, such as that of an attention mask.
static i64 float_bytes(const std::string& type) { return type == "F32" ? 4 : type == "F16" || type == "BF16" ? 2 : 0; }

static float widen_half(std::uint16_t bits) {
  const int exponent = (bits >> 10) & 31, fraction = bits & 1023;
  const float magnitude = exponent == 31 ? (fraction ? NAN : INFINITY)
                                         : std::ldexp(static_cast<float>(exponent ? fraction + 1024 : fraction),
                                                      std::max(exponent, 1) - 25);
  return bits >> 15 ? -magnitude : magnitude;
}

SafetensorsReader::SafetensorsReader(const fs::path& path) : path_(path) {
  const File file(path, File::Mode::read);
  const i64 file_bytes = file.size();
  i64 length = 0;
  if (file_bytes >= 8) file.read(&length, 0, 8);
  if (length < 2 || length > std::min(file_bytes - 8, most_json_bytes)) {
    throw Error(path.string(), " is not a safetensors file, or is cut short: it has no whole header.");
  }
  const i64 start = 8 + length;
  use_json(path, file.read_start(start).substr(8), [&](const Json& header) {
    for (const auto& [name, fields] : header.items()) {
      if (name == "__metadata__") continue;
      const i64 begin = whole_number(path, fields.at("data_offsets").at(0), 0, INT64_MAX);
      const i64 end = whole_number(path, fields.at("data_offsets").at(1), begin, INT64_MAX);
      if (end > file_bytes - start) throw Error(path.string(), " is cut short: it ends inside the tensor ", name, ".");

      Entry entry{fields.at("dtype").get<std::string>(), {}, 1, start + begin};
      for (const Json& extent : fields.at("shape")) {
        entry.shape.push_back(whole_number(path, extent, 0, 8 * file_bytes / std::max<i64>(entry.size, 1)));
        entry.size *= entry.shape.back();
      }
      if (float_bytes(entry.type) > 0 && entry.size * float_bytes(entry.type) != end - begin) {
        throw Error(path.string(), " is damaged: the shape of ", name, " does not match its ", end - begin, " bytes.");
      }
      entries_[name] = entry;
    }
  });
}

const SafetensorsReader::Entry& SafetensorsReader::entry(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) throw Error(path().string(), " has no tensor named ", name, ".");
  return found->second;
}

void SafetensorsReader::read(const std::string& name, i64 first, std::span<float> values) const {
  const Entry& tensor = entry(name);
  const i64 each = float_bytes(tensor.type), count = std::ssize(values);
  if (each == 0)
    throw Error(path().string(), " stores ", name, " as ", tensor.type, ". Only F32, F16 and BF16 can be read.");
  if (first + count > tensor.size) throw Error(path().string(), " has too few elements in ", name, ".");
  const File file(path_, File::Mode::read);
  if (each == 4) return file.read(values.data(), tensor.offset + first * each, count * each);

  std::vector<std::uint16_t> stored(count);
  file.read(stored.data(), tensor.offset + first * each, count * each);
  const bool half = tensor.type == "F16";
  for (i64 i = 0; i < count; ++i) values[i] = half ? widen_half(stored[i]) : widen(bf16{stored[i]});
}

SafetensorsWriter::SafetensorsWriter(const fs::path& path, const std::vector<std::pair<std::string, Shape>>& tensors,
                                     Type type)
    : type_(type), file_(path, File::Mode::replace) {
  Json header = {{"__metadata__", {{"format", "pt"}}}};  // transformers asks for this.
  i64 offset = 0;
  for (const auto& [name, shape] : tensors) {
    i64 bytes = size_of(type);
    for (const i64 extent : shape) bytes *= extent;
    header[name] = {
        {"dtype", type == Type::bf16 ? "BF16" : "F32"}, {"shape", shape}, {"data_offsets", {offset, offset + bytes}}};
    offset += bytes;
  }
  std::string text = to_text(header);
  const i64 length = round_up(std::ssize(text), 8);  // So that the tensors are aligned.
  text.resize(length, ' ');
  write(&length, sizeof length);
  write(text.data(), length);
}

void SafetensorsWriter::append(std::span<const float> values) {
  if (type_ == Type::f32) return write(values.data(), std::ssize(values) * size_of(type_));
  std::vector<bf16> rounded(values.size());
  std::ranges::transform(values, rounded.begin(), narrow<bf16>);
  write(rounded.data(), std::ssize(rounded) * size_of(type_));
}

void SafetensorsWriter::write(const void* bytes, i64 count) {
  file_.write(bytes, count);
  checksum_.add(bytes, count);
}
