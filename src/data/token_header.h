// The header of a token file, and of a file of conversations in rows. docs/data.md has the formats.
#pragma once

#include <optional>

#include "src/base/file.h"

// It is 256 int32 words. The first three are llm.c's, and the others are 0 in its files.
struct TokenHeader {
  std::int32_t magic, version;
  std::uint32_t count;
  std::int32_t row_length;
  u64 tokenizer;
  std::uint32_t row_count;  // Only packed rows store it.
  std::int32_t unused[249];

  int token_bytes() const;
  // After their tokens, packed rows have the offset at which each row begins, and then the count of tokens.
  bool is_packed() const;
};

// Checks the header against the file's length. Returns nothing if it is not a token file.
std::optional<TokenHeader> read_header(const File& file);
