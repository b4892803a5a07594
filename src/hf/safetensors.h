// The safetensors format: 8 bytes of length, that much JSON which names each tensor's type, shape and
// place, then the tensors' bytes. Both directions stream, so neither holds a file in memory.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "src/base/file.h"
#include "src/base/hash.h"

using Shape = std::vector<i64>;

class SafetensorsReader {
 public:
  struct Entry {
    std::string type;
    Shape shape;
    i64 size;    // In elements.
    i64 offset;  // In the file.
  };

  // Checks every size and offset in the header against the file's length.
  explicit SafetensorsReader(const fs::path& path);

  const fs::path& path() const { return path_; }
  const std::map<std::string, Entry>& entries() const { return entries_; }
  const Entry& entry(const std::string& name) const;
  // Elements from `first` on, widened from F32, F16 or BF16.
  void read(const std::string& name, i64 first, std::span<float> values) const;

 private:
  fs::path path_;  // The file is open only during a call, so there can be any number of readers.
  std::map<std::string, Entry> entries_;
};

class SafetensorsWriter {
 public:
  // The values of these tensors must follow, in this order. They are stored as fp32, or rounded to bf16.
  SafetensorsWriter(const fs::path& path, const std::vector<std::pair<std::string, Shape>>& tensors,
                    Type type = Type::f32);

  void append(std::span<const float> values);
  void sync() { file_.sync(); }
  i64 bytes() const { return file_.size(); }
  std::string checksum() const { return checksum_.value(); }

 private:
  void write(const void* bytes, i64 count);

  RunningChecksum checksum_;
  Type type_;
  File file_;
};
