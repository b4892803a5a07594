// What a model's tokens mean, which is needed to show a sample and to tell whether the data was tokenised for it.
// Turning text into tokens is left to data/prepare.py, because training does not need that.
#pragma once

#include <map>
#include <vector>

#include "src/base/file.h"

// A tokenizer is named by the folder that holds its files. This stands for one whose tokens are the bytes of a text.
constexpr const char* byte_tokenizer = "bytes";

bool holds_vocabulary(const fs::path& folder);

// The files, by name, with which transformers opens the byte tokenizer.
std::map<std::string, std::string> byte_tokenizer_files();

class Vocabulary {
 public:
  // An empty tokenizer means that none is known. Tokens from `vocab` on are left out.
  Vocabulary(const std::string& tokenizer, i64 vocab, const std::string& prompt = "");

  // What a sample begins with: the prompt, a newline, or the token that stands between documents.
  const std::vector<int>& start() const { return start_; }
  // A token that cannot be decoded is shown as its number, as in "<300>".
  std::string decode(const std::vector<int>& tokens) const;

  // The token that is spelled so, or -1.
  int find(const std::string& piece) const;
  i64 size() const { return std::ssize(pieces_); }
  // Token files record the same number for the tokenizer that made them, as docs/data.md describes. It is 0 if unknown.
  u64 fingerprint() const { return fingerprint_; }

 private:
  void read(const fs::path& path, const std::string& text, i64 vocab);

  std::vector<std::string> pieces_;
  std::vector<int> start_;
  u64 fingerprint_ = 0;
};
