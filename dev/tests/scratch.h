// A test with a folder of its own, and the file helpers that tests share.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <fstream>

#include "src/base/file.h"

inline void put(const fs::path& path, const std::string& bytes) {
  fs::create_directories(path.parent_path());
  std::ofstream(path, std::ios::binary) << bytes;
}

inline std::string get(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

// An llm.c token file.
inline std::string token_file(const std::vector<std::uint16_t>& tokens, int magic = 20240520, int version = 1) {
  const int header[256] = {magic, version, static_cast<int>(tokens.size())};
  return std::string(reinterpret_cast<const char*>(header), sizeof header) +
         std::string(reinterpret_cast<const char*>(tokens.data()), 2 * tokens.size());
}

// A file of 32-bit tokens or, with a row length, of conversations.
inline std::string wide_file(const std::vector<std::uint32_t>& tokens, int row_length = 0, int tokenizer = 0) {
  const int header[256] = {row_length ? 20261226 : 20240801, row_length ? 1 : 7, static_cast<int>(tokens.size()),
                           row_length, tokenizer};
  return std::string(reinterpret_cast<const char*>(header), sizeof header) +
         std::string(reinterpret_cast<const char*>(tokens.data()), 4 * tokens.size());
}
constexpr std::uint32_t counts = 1U << 31;  // Marks a token of a conversation as a target.
constexpr std::uint32_t begins = 1U << 30;  // Marks a conversation's first token, in a packed row.

// A file of packed rows, of up to row_length + 1 tokens each.
inline std::string packed_file(const std::vector<std::vector<std::uint32_t>>& rows, int row_length) {
  std::vector<std::uint32_t> words, offsets{0};
  for (const auto& row : rows) {
    words.insert(words.end(), row.begin(), row.end());
    offsets.push_back(words.size());
  }
  const int header[256] = {20261226, 2, static_cast<int>(words.size()), row_length,
                           0,        0, static_cast<int>(rows.size())};
  words.insert(words.end(), offsets.begin(), offsets.end());
  return std::string(reinterpret_cast<const char*>(header), sizeof header) +
         std::string(reinterpret_cast<const char*>(words.data()), 4 * words.size());
}

inline int occurrences(const std::string& text, const std::string& part) {
  int count = 0;
  for (size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

inline testing::AssertionResult has(const std::string& text, const std::string& part) {
  if (occurrences(text, part) > 0) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "\"" << part << "\" is not in:\n" << text;
}

// The message of the Error that `work` throws.
template <class Work>
std::string error_of(const Work& work) {
  try {
    work();
  } catch (const Error& error) {
    return error.what();
  }
  return "(no error)";
}

class ScratchTest : public testing::Test {
 protected:
  ~ScratchTest() override { fs::remove_all(folder); }

  const fs::path folder = [] {
    std::string name = fs::temp_directory_path() / "train_gpt_test_XXXXXX";
    return fs::canonical(mkdtemp(name.data()));
  }();
};
