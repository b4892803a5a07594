#include "src/data/vocabulary.h"

#include <algorithm>

#include "src/base/hash.h"
#include "src/base/json.h"

namespace {

constexpr int gpt2_end_of_text = 50256;

// A byte-level vocabulary, such as GPT-2's, spells a byte as itself if that is a visible Latin-1 character. The other
// 68 bytes are spelled, in order, as U+0100 and up. This maps each spelling, in UTF-8, to its byte.
std::map<std::string, int> byte_spellings() {
  std::map<std::string, int> spellings;
  for (int byte = 0, hidden = 0x100; byte < 256; ++byte) {
    const int code = byte <= 32 || (byte >= 127 && byte <= 160) || byte == 173 ? hidden++ : byte;
    const char lead = static_cast<char>(0xc0 | code >> 6), rest = static_cast<char>(0x80 | (code & 0x3f));
    spellings[code < 0x80 ? std::string(1, static_cast<char>(code)) : std::string{lead, rest}] = byte;
  }
  return spellings;
}

// Returns nothing if the spelling is not of that kind.
std::string from_byte_level(const std::string& spelling) {
  static const std::map<std::string, int> bytes = byte_spellings();
  std::string text;
  for (size_t i = 0, length = 0; i < spelling.size(); i += length) {
    length = static_cast<unsigned char>(spelling[i]) < 0x80 ? 1 : 2;
    const auto found = bytes.find(spelling.substr(i, length));
    if (found == bytes.end()) return "";
    text += static_cast<char>(found->second);
  }
  return text;
}

// Llama 2's and Mistral's vocabularies spell text as itself, but a space as U+2581 and a lone byte as in "<0x0A>".
std::string from_sentence_piece(std::string spelling) {
  if (spelling.size() == 6 && spelling.starts_with("<0x"))
    return {static_cast<char>(std::strtol(&spelling[3], nullptr, 16))};
  for (size_t at = 0; (at = spelling.find("▁", at)) != std::string::npos;) spelling.replace(at, 3, " ");
  return spelling;
}

}  // namespace

// We cannot read SentencePiece's tokenizer.model, so its samples are numbers, but an export must still carry it.
bool holds_vocabulary(const fs::path& folder) {
  return is_there(folder / "vocab.json") || is_there(folder / "tokenizer.json") || is_there(folder / "tokenizer.model");
}

std::map<std::string, std::string> byte_tokenizer_files() {
  const Json bytes = {
      {"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", false}, {"use_regex", false}};
  const Json model = {{"type", "BPE"}, {"vocab", byte_spellings()}, {"merges", Json::array()}};
  const Json tokenizer = {{"version", "1.0"},
                          {"added_tokens", Json::array()},
                          {"pre_tokenizer", bytes},
                          {"decoder", bytes},
                          {"model", model}};
  const Json config = {{"tokenizer_class", "PreTrainedTokenizerFast"},
                       {"model_input_names", {"input_ids", "attention_mask"}}};
  return {{"tokenizer.json", to_text(tokenizer, 1) + "\n"}, {"tokenizer_config.json", to_text(config, 1) + "\n"}};
}

Vocabulary::Vocabulary(const std::string& tokenizer, i64 vocab, const std::string& prompt) {
  if (tokenizer != byte_tokenizer) {
    if (!prompt.empty()) {
      throw Error(
          "--prompt needs a byte-level model: train_gpt has no BPE encoder. Use --export, and prompt the model ",
          "with scripts/generate.py.");
    }
    start_ = {vocab > gpt2_end_of_text ? gpt2_end_of_text : 0};
    const fs::path folder = tokenizer;
    const fs::path path = folder / (is_there(folder / "tokenizer.json") ? "tokenizer.json" : "vocab.json");
    if (!tokenizer.empty() && is_there(path)) read(path, read_file(path, most_json_bytes), vocab);
    return;
  }
  read("tokenizer.json", byte_tokenizer_files().at("tokenizer.json"), 256);
  for (const unsigned char byte : prompt) {
    if (byte >= vocab)
      throw Error("--prompt has the byte ", int{byte}, ", but the model's vocabulary has only ", vocab, ".");
    start_.push_back(byte);
  }
  if (start_.empty()) start_ = {vocab > '\n' ? '\n' : 0};
}

void Vocabulary::read(const fs::path& path, const std::string& text, i64 vocab) {
  const auto add = [&](const std::string& spelling, const Json& number, const std::string& piece) {
    const i64 token = whole_number(path, number, 0, INT32_MAX);
    if (token >= vocab) return;
    if (token >= size()) pieces_.resize(token + 1);
    pieces_[token] = piece;
    if (spelling == "<|endoftext|>" || spelling == "<|begin_of_text|>" || spelling == "<s>")
      start_ = {static_cast<int>(token)};
  };
  use_json(path, text, [&](const Json& json) {
    const bool is_whole = path.filename() == "tokenizer.json";
    const Json& base = is_whole ? json.at("model").at("vocab") : json;
    if (!base.is_object()) return;  // It is a kind of tokenizer that none of our families has.
    const bool is_sentence_piece = base.contains("▁");
    for (const auto& [spelling, number] : base.items()) {
      add(spelling, number, is_sentence_piece ? from_sentence_piece(spelling) : from_byte_level(spelling));
      fingerprint_ += XXH3_64bits_withSeed(spelling.data(), spelling.size(), number.get<u64>());
    }
    if (!is_whole) return;
    for (const Json& added : json.value("added_tokens", Json()))
      add(added.at("content"), added.at("id"), added.at("content"));
  });
}

int Vocabulary::find(const std::string& piece) const {
  const auto found = std::ranges::find(pieces_, piece);
  return found == pieces_.end() ? -1 : static_cast<int>(found - pieces_.begin());
}

std::string Vocabulary::decode(const std::vector<int>& tokens) const {
  std::string text;
  for (const int token : tokens)
    text += token < size() && !pieces_[token].empty() ? pieces_[token] : cat("<", token, ">");
  return text;
}
