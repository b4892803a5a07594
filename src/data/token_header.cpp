#include "src/data/token_header.h"

#include <algorithm>

constexpr std::int32_t narrow_tokens = 20240520, wide_tokens = 20240801, rows_magic = 20261226, llmc_model = 20240326;
constexpr std::int32_t packed_version = 2;

int TokenHeader::token_bytes() const { return magic == narrow_tokens ? 2 : 4; }

bool TokenHeader::is_packed() const { return magic == rows_magic && version == packed_version; }

std::optional<TokenHeader> read_header(const File& file) {
  TokenHeader header{};
  const std::string name = file.path();
  file.read(&header, 0, std::min<i64>(file.size(), sizeof header));
  if (header.magic == llmc_model)
    throw Error(name, " is an llm.c model, not data. For --model, convert it with scripts/convert.py.");
  if (header.magic != narrow_tokens && header.magic != wide_tokens && header.magic != rows_magic) return {};
  if (file.size() < static_cast<i64>(sizeof header))
    throw Error(name, " is cut short, inside its header. Make or fetch it again.");
  const bool is_packed = header.is_packed();
  if (const int known = header.magic == wide_tokens ? 7 : 1; header.version != known && !is_packed) {
    throw Error(name, " is a token file of version ", header.version, ", and only version ", known,
                header.magic == rows_magic ? " or 2" : "", " can be read.");
  }
  const i64 count = header.count, offsets = is_packed ? header.row_count + i64{1} : 0;
  const i64 expected = sizeof header + header.token_bytes() * count + 4 * offsets;
  if (file.size() != expected) {
    throw Error(name, file.size() < expected ? " is cut short" : " is too long", ": its ", count, " tokens take ",
                expected, " bytes, and it has ", file.size(), ". Make or fetch it again.");
  }
  if (header.magic != rows_magic) {
    header.row_length = 0;
    header.row_count = 0;
  } else if (header.row_length < 1 || (!is_packed && count % (header.row_length + i64{1}) != 0)) {
    throw Error(name, " is damaged: its ", count, " tokens are no whole rows of ", header.row_length,
                " + 1. Make it again.");
  } else if (!is_packed) {
    header.row_count = count / (header.row_length + i64{1});
  }
  return header;
}
