#include "src/data/corpus.h"

#include <glob.h>
#include <sys/resource.h>

#include <algorithm>
#include <set>

#include "src/base/hash.h"
#include "src/data/text.h"
#include "src/data/token_header.h"

namespace {

// A corpus of up to this many tokens is checked and fingerprinted whole.
constexpr i64 small_corpus = 1 << 24;

std::vector<std::string> expand(const std::string& flag, const std::string& pattern) {
  std::error_code unknown;
  if (fs::is_directory(pattern, unknown)) {
    throw Error(flag, " ", pattern, " is a folder. Name a file, or a glob in quotes, such as ",
                shell_word(fs::path(pattern) / "*train*.bin"), ".");
  }
  std::vector<std::string> paths = files_matching(pattern);
  if (paths.empty()) throw Error(flag, " ", pattern, " matches no file.");
  std::set<fs::path> folders;
  for (const fs::path path : paths) folders.insert(path.has_parent_path() ? path.parent_path() : ".");
  for (const fs::path& folder : folders) {
    if (!is_there(folder / ".incomplete")) continue;
    throw Error(folder.string(), " is incomplete: data/prepare.py was stopped while it moved its files in. ",
                "Run it again.");
  }
  return paths;
}

// MPI and a GPU's driver need descriptors too, so a corpus takes only a small share of those that a process may have.
size_t most_open_files() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::clamp<rlim_t>(limit.rlim_cur / 8, 1, 300);
}

std::string checksum_of_start(const File& file) { return checksum(file.read_start(4096)); }

void check_token(const std::string& name, i64 position, i64 token, i64 vocab) {
  if (token < vocab) return;
  throw Error(name, " has token ", token, " at position ", position, ", but the model's vocabulary has only ", vocab,
              ". Check --vocab, or how the data was made.");
}

}  // namespace

std::vector<std::string> files_matching(const std::string& pattern) {
  if (is_there(pattern)) return {pattern};
  glob_t found{};
  glob(pattern.c_str(), GLOB_NOSORT, nullptr, &found);
  std::vector<std::string> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  std::sort(paths.begin(), paths.end());  // By bytes: glob's own order depends on the locale.
  return paths;
}

Corpus::Corpus(const std::string& flag, const std::string& pattern) : name_(pattern) {
  if (pattern.empty()) {
    *this = of_text("the built-in text", std::string(built_in_text()));
    return;
  }
  std::string a_text;
  paths_ = expand(flag, pattern);
  for (const std::string& path : paths_) {
    const File file(path, File::Mode::read);
    if (const std::optional<TokenHeader> header = read_header(file)) {
      if (!is_text() && (header->row_length != row_length_ || header->is_packed() != is_packed_)) {
        throw Error(flag, " ", pattern, " matches ", shards_[0].path.string(), " and ", path,
                    ", which are not both conversations of one length and form. Narrow the glob.");
      }
      row_length_ = header->row_length;
      is_packed_ = header->is_packed();
      if (header->tokenizer != 0) tokenizers_.emplace(header->tokenizer, path);
      const i64 begin = is_text() ? 0 : size();
      shards_.push_back({path, begin, begin + header->count, header->token_bytes(), rows(), rows() + header->row_count,
                         checksum_of_start(file)});
    } else if (std::ssize(text_) + file.size() > most_text_bytes) {
      clean_text(path, file.read_start(1 << 16));  // If it is not text at all, that is the better message.
      throw Error(flag, " ", pattern, " is more than ", most_text_bytes / 1'000'000,
                  " MB of text, which every rank would hold in memory. ", prepare_advice(pattern));
    } else {
      text_ += clean_text(path, file.read_start(most_text_bytes));
      a_text = path;
    }
    if (!a_text.empty() && !is_text()) {
      throw Error(flag, " ", pattern, " matches both token files, such as ", shards_[0].path.string(),
                  ", and text, such as ", a_text, ". Narrow the glob.");
    }
  }
}

Corpus Corpus::of_text(std::string name, std::string text) {
  Corpus corpus;
  corpus.name_ = std::move(name);
  corpus.text_ = std::move(text);
  return corpus;
}

Corpus Corpus::split_off(i64 count) {
  Corpus end = of_text("the last tenth of " + name_, text_.substr(size() - count));
  text_.resize(size() - count);
  return end;
}

void Corpus::append(const Corpus& other) {
  const i64 tokens = size(), earlier_rows = rows();
  for (const Shard& shard : other.shards_) {
    shards_.push_back({shard.path, tokens + shard.begin, tokens + shard.end, shard.token_bytes,
                       earlier_rows + shard.first_row, earlier_rows + shard.end_row, shard.start});
  }
  paths_.insert(paths_.end(), other.paths_.begin(), other.paths_.end());
  tokenizers_.insert(other.tokenizers_.begin(), other.tokenizers_.end());
  row_length_ = other.row_length_;
  is_packed_ = other.is_packed_;
}

// On a network disk, opening a file takes longer than reading a sequence, so files stay open. A corpus may have more of
// them than a process can have open, and those past the limit take turns in one place.
const File& Corpus::file_of(const Shard& shard) const {
  const i64 number = &shard - shards_.data();
  if (const auto open = open_files_.find(number); open != open_files_.end()) return open->second;
  if (open_files_.size() >= most_open_files()) open_files_.erase(std::prev(open_files_.end()));
  const File& file = open_files_.try_emplace(number, shard.path, File::Mode::read).first->second;
  // Other data may have been prepared into the same folder since the run began.
  if (checksum_of_start(file) == shard.start) return file;
  open_files_.erase(number);
  throw Error(shard.path.string(), " has changed since the run began. Put it back, and resume.");
}

void Corpus::read(i64 first, std::span<int> tokens, i64 vocab) const {
  const i64 end = first + std::ssize(tokens);
  if (is_text()) {
    for (i64 at = first; at < end; ++at)
      check_token(name_, at, tokens[at - first] = static_cast<unsigned char>(text_[at]), vocab);
    return;
  }
  std::uint32_t marks = 0;
  if (row_length_ > 0) marks |= counted_bit;
  if (is_packed_) marks |= first_token_bit;
  auto shard = std::partition_point(shards_.begin(), shards_.end(), [&](const Shard& s) { return s.end <= first; });
  for (i64 at = first; at < end; ++shard) {
    const i64 each = shard->token_bytes;
    std::vector<char> stored((std::min(end, shard->end) - at) * each);
    file_of(*shard).read(stored.data(), sizeof(TokenHeader) + each * (at - shard->begin), std::ssize(stored));
    for (size_t i = 0; i < stored.size(); i += each, ++at) {
      std::uint32_t value = 0;
      if (each == 2) {
        std::memcpy(&value, &stored[i], 2);
      } else {
        std::memcpy(&value, &stored[i], 4);
      }
      check_token(shard->path.native(), at - shard->begin, value & ~marks, vocab);
      tokens[at - first] = static_cast<int>(value);
    }
  }
}

std::vector<int> Corpus::read_row(i64 row, i64 vocab) const {
  const Shard& shard = *std::ranges::partition_point(shards_, [&](const Shard& s) { return s.end_row <= row; });
  const i64 index = row - shard.first_row, count = shard.end - shard.begin;
  i64 first = index * (row_length_ + 1), length = row_length_ + 1;
  if (is_packed_) {
    std::uint32_t offsets[2];
    file_of(shard).read(offsets, sizeof(TokenHeader) + 4 * (count + index), sizeof offsets);
    first = offsets[0];
    length = offsets[1] - first;
  }
  const auto damaged = [&] {
    return Error(shard.path.string(), " is damaged: row ", index, " is not where its table says. Make it again.");
  };
  if (length < 2 || length > row_length_ + 1 || first + length > count) throw damaged();
  std::vector<int> tokens(length);
  read(shard.begin + first, tokens, vocab);
  if (is_packed_ && (tokens[0] & first_token_bit) == 0) throw damaged();
  return tokens;
}

i64 Corpus::sampled_tokens(const Shard& shard) const {
  return std::min(shard.end - shard.begin, size() <= small_corpus ? small_corpus : 1 << 14);
}

void Corpus::check(i64 vocab) const {
  std::vector<int> tokens(1 << 16);
  const auto scan = [&](i64 first, i64 count) {
    for (i64 done = 0; done < count; done += std::ssize(tokens)) {
      read(first + done, std::span(tokens).first(std::min<i64>(std::ssize(tokens), count - done)), vocab);
    }
  };
  if (is_text() && vocab < 256) scan(0, size());
  for (const Shard& shard : shards_) scan(shard.begin, sampled_tokens(shard));
  if (!is_packed_) return;
  for (i64 row = 0; row < std::min<i64>(rows(), 4096); ++row) read_row(row, vocab);
}

std::string Corpus::fingerprint() const {
  RunningChecksum sum;
  sum.add(text_.data(), std::ssize(text_));
  for (const Shard& shard : shards_) {
    i64 bytes = sizeof(TokenHeader) + shard.token_bytes * sampled_tokens(shard);
    if (is_packed_ && size() <= small_corpus) bytes += 4 * (shard.end_row - shard.first_row + 1);
    const std::string start = File(shard.path, File::Mode::read).read_start(bytes);
    sum.add(start.data(), std::ssize(start));
  }
  return sum.value();
}

std::string Corpus::fingerprint_of_samples() const {
  if (is_text() || size() <= small_corpus) return "";
  constexpr i64 samples = 1024;
  std::vector<int> tokens(1024);
  RunningChecksum sum;
  for (i64 i = 0; i < samples; ++i) {
    read((size() - std::ssize(tokens)) * i / (samples - 1), tokens, INT64_MAX);
    sum.add(tokens.data(), std::ssize(std::as_bytes(std::span(tokens))));
  }
  return sum.value();
}
