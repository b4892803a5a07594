// One long run of tokens: the bytes of some text files, or token files laid end to end. docs/data.md has the formats.
//
// Token files are read where they lie, a sequence at a time, so memory does not grow with the corpus. They
// are not mapped: a mapped file that is cut short, or whose server goes away, kills its reader with a signal.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "src/base/file.h"

// The files that a name or a glob stands for, in order. A name that exists is taken as it is, whatever stars it has.
std::vector<std::string> files_matching(const std::string& pattern);

// In a row, a token's upper bits say whether it counts as a target, and in a packed row whether it begins a
// conversation.
constexpr int counted_bit = INT32_MIN, first_token_bit = 1 << 30, token_bits = first_token_bit - 1;

class Corpus {
 public:
  Corpus() = default;
  // A file or a glob, named by `flag`. An empty pattern is the built-in text.
  Corpus(const std::string& flag, const std::string& pattern);
  static Corpus of_text(std::string name, std::string text);

  const std::string& name() const { return name_; }
  bool is_text() const { return shards_.empty(); }
  i64 size() const { return is_text() ? std::ssize(text_) : shards_.back().end; }
  bool is_wide() const { return !is_text() && shards_[0].token_bytes == 4; }
  // Conversations come as rows of T + 1 tokens, and this is their T. For running text it is 0.
  i64 row_length() const { return row_length_; }
  // A packed row holds whole conversations with their boundaries, and no padding, so it may be shorter than that.
  bool is_packed() const { return is_packed_; }
  i64 rows() const { return is_text() ? 0 : shards_.back().end_row; }
  i64 extent() const { return row_length_ > 0 ? rows() : size(); }
  // The fingerprint of each tokenizer that the files record, with the first file that does.
  const std::map<u64, std::string>& tokenizers() const { return tokenizers_; }
  const std::vector<std::string>& paths() const { return paths_; }
  fs::path folder() const { return is_text() ? "" : shards_.front().path.parent_path(); }

  // Takes the end off a text.
  Corpus split_off(i64 count);
  // Lays token files after those that it has, which must be of the same kind.
  void append(const Corpus& other);

  // Throws, naming the file, if a token is not below `vocab`.
  void read(i64 first, std::span<int> tokens, i64 vocab) const;
  std::vector<int> read_row(i64 row, i64 vocab) const;
  // Finds the same fault before training: in all of a text or a small corpus, and in the start of each large file.
  void check(i64 vocab) const;

  // Changes with the contents, but not with the names. Of large token files it sees the lengths and the starts.
  std::string fingerprint() const;
  // What that leaves out is sampled here, at 1,024 places that are evenly spread. It is empty if nothing is left out.
  std::string fingerprint_of_samples() const;

 private:
  struct Shard {
    fs::path path;
    i64 begin, end, token_bytes;
    i64 first_row, end_row;
    std::string start;  // A checksum of its first bytes.
  };
  const File& file_of(const Shard& shard) const;
  i64 sampled_tokens(const Shard& shard) const;

  std::string name_;
  std::vector<std::string> paths_;
  std::map<u64, std::string> tokenizers_;
  i64 row_length_ = 0;
  bool is_packed_ = false;
  std::string text_;
  std::vector<Shard> shards_;
  mutable std::map<i64, File> open_files_;  // By the shard's number.
};
