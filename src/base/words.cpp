#include "src/base/words.h"

#include <bit>

#include "src/base/json.h"

std::string printable(const std::string& bytes) {
  const std::string text = as_utf8(bytes);
  // The C0 controls other than tab and newline, the C1 controls, and those that change the direction of writing.
  // Comparing UTF-8 byte by byte orders it as its characters are ordered.
  // NOLINTBEGIN(misc-misleading-bidirectional)
  constexpr std::pair<std::string_view, std::string_view> controls[] = {{"", "\b"},
                                                                        {"\v", "\x1f"},
                                                                        {"\x7f", "\xc2\x9f"},
                                                                        {"\xd8\x9c", "\xd8\x9c"},
                                                                        {"\xe2\x80\x8e", "\xe2\x80\x8f"},
                                                                        {"\xe2\x80\xa8", "\xe2\x80\xae"},
                                                                        {"\xe2\x81\xa6", "\xe2\x81\xa9"}};
  // NOLINTEND(misc-misleading-bidirectional)
  std::string shown;
  for (size_t at = 0; at < text.size();) {
    // In UTF-8, the leading ones of a character's first byte count its bytes. An ASCII character has none.
    const std::string character = text.substr(at, std::max(1, std::countl_one(static_cast<unsigned char>(text[at]))));
    const auto holds_it = [&](const auto& range) { return range.first <= character && character <= range.second; };
    shown += std::ranges::any_of(controls, holds_it) ? "?" : character;
    at += character.size();
  }
  return shown;
}

std::string shell_word(const std::string& word) {
  const auto is_plain = [](unsigned char c) { return std::isalnum(c) || (c && std::strchr("_-./:=+,", c)); };
  if (!word.empty() && std::ranges::all_of(word, is_plain)) return word;

  // A word that a terminal cannot show is spelled with escapes, which bash and zsh read inside $'...'.
  if (printable(word) != word || word.find_first_of("\t\n") != std::string::npos) {
    std::string escaped = "$'";
    for (const unsigned char c : word)
      escaped += is_plain(c) ? cat(c) : cat('\\', std::oct, std::setw(3), std::setfill('0'), int{c});
    return escaped + "'";
  }
  std::string quoted = "'";
  for (const char c : word) quoted += c == '\'' ? "'\\''" : std::string(1, c);
  return quoted + "'";
}
