// The docs name only flags, files and functions that exist, and the reference names every flag.
#include <regex>
#include <set>

#include "dev/tests/scratch.h"
#include "src/setup/flags.h"

namespace {

std::string all_text(std::initializer_list<fs::path> places) {
  std::string text;
  for (const fs::path& place : places) {
    if (!fs::is_directory(place)) {
      text += get(place);
      continue;
    }
    for (const auto& entry : fs::recursive_directory_iterator(place)) {
      if (entry.is_regular_file() && entry.path().extension() != ".png" && entry.path().extension() != ".pyc")
        text += get(entry.path());
    }
  }
  return text;
}

// The first group of each match, in the README, CONTRIBUTING.md and docs/.
std::vector<std::string> in_docs(const char* pattern) {
  const std::regex expression(pattern), others("lm[_-]eval|pip download|_to_gguf|llama-cli|scancel --");
  std::istringstream docs(all_text({"README.md", "CONTRIBUTING.md", "docs"}));
  std::vector<std::string> found;
  for (std::string line; std::getline(docs, line);) {
    // Lines that run other programs have their flags.
    if (std::regex_search(line, others)) continue;
    for (std::sregex_iterator match(line.begin(), line.end(), expression), end; match != end; ++match)
      found.push_back((*match)[1]);
  }
  EXPECT_FALSE(found.empty()) << pattern;
  return found;
}

// Whole words only, so that --keep-every does not stand for --keep.
std::set<std::string> flags_in(const std::string& text) {
  std::set<std::string> flags;
  for (size_t at = text.find("--"); at != std::string::npos; at = text.find("--", at + 2))
    flags.insert(text.substr(at, text.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-", at) - at));
  return flags;
}

TEST(Docs, APartOfAFlagIsNoFlag) {
  EXPECT_EQ(flags_in("`--keep-every N`, or --resume."), (std::set<std::string>{"--keep-every", "--resume"}));
}

TEST(Docs, NameEveryFlagAndNoOther) {
  // Each flag must have an entry of its own, in the first column of one of the reference's tables.
  std::string first_column;
  std::istringstream reference(get("docs/flags.md"));
  for (std::string line; std::getline(reference, line);) {
    if (line.starts_with("| ")) first_column += line.substr(0, line.find(" |"));
  }
  const std::set<std::string> described = flags_in(first_column);

  Settings settings;
  std::set<std::string> known = flags_in("--help --version --flag " + all_text({"python", "scripts", "data", "dev/twin",
                                                                                "dev/bench", "dev/gpu_check.sh"}));
  for (const Flag& flag : flags_of(settings)) {
    EXPECT_TRUE(described.contains("--" + flag.name)) << flag.name;
    known.insert("--" + flag.name);
  }
  for (const std::string& flag : in_docs("[ `](--[a-z][a-z0-9-]+)")) EXPECT_TRUE(known.contains(flag)) << flag;
}

TEST(Docs, NameOnlyFilesThatExist) {
  for (const std::string& path : in_docs(R"((?:^|[^\w/])((?:src|kernels|dev|scripts|docs)/[\w/.-]*\w))"))
    EXPECT_TRUE(fs::exists(path)) << path;
  for (const std::string& path : in_docs(R"(\]\(([\w/.-]+)[#)])"))
    EXPECT_TRUE(fs::exists(path) || fs::exists("docs/" + path)) << path;
}

// The anchor that GitHub gives a heading.
std::string anchor_of(const std::string& heading) {
  std::string anchor;
  for (const unsigned char c : heading.substr(heading.find(' ') + 1)) {
    if (std::isalnum(c) || c == '-' || c == '_' || c == ' ')
      anchor += static_cast<char>(c == ' ' ? '-' : std::tolower(c));
  }
  return anchor;
}

TEST(Docs, LinkOnlyToHeadingsThatExist) {
  std::vector<fs::path> pages = {"README.md", "CONTRIBUTING.md", "CHANGELOG.md"};
  for (const auto& entry : fs::directory_iterator("docs")) {
    if (entry.path().extension() == ".md") pages.push_back(entry.path());
  }
  const std::regex link(R"(\]\(([\w/.-]*)#([\w-]+)\))");
  for (const fs::path& page : pages) {
    const std::string text = get(page);
    for (std::sregex_iterator match(text.begin(), text.end(), link), end; match != end; ++match) {
      std::istringstream target((*match)[1].length() == 0 ? text : get(page.parent_path() / (*match)[1].str()));
      bool is_found = false;
      for (std::string line; std::getline(target, line);)
        is_found |= line.starts_with('#') && anchor_of(line) == (*match)[2];
      EXPECT_TRUE(is_found) << page << " links to " << match->str();
    }
  }
}

TEST(Docs, TheReadmesLoopIsRealSource) {
  const std::string readme = get("README.md"), source = get("minimal.cpp");
  const size_t begin = readme.find("```cpp\n") + 7;
  std::istringstream shown(readme.substr(begin, readme.find("```", begin) - begin));
  for (std::string line; std::getline(shown, line);) EXPECT_TRUE(line == "..." || has(source, line)) << line;
}

TEST(Docs, NameOnlyFunctionsThatExist) {
  const std::string source = all_text({"src", "kernels", "minimal.cpp"}),
                    guides = all_text({"docs/how-it-works.md", "CONTRIBUTING.md"});
  for (const std::string& name : in_docs(R"(`([A-Z]\w+::\w+|[a-z]+_[a-z_]+)`)")) {
    if (!has(guides, "`" + name + "`") || name == "fully_shard") continue;
    const size_t colons = name.find("::");
    EXPECT_GT(occurrences(source, name.substr(colons == std::string::npos ? 0 : colons + 2) + "("), 0) << name;
    if (colons == std::string::npos) continue;
    const std::string type = name.substr(0, colons) + " {";
    EXPECT_GT(occurrences(source, "class " + type) + occurrences(source, "struct " + type), 0) << name;
  }
}

}  // namespace
