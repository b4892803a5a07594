// The interleaving of a mixture's sources, and the sequences that the loader takes from each.
#include "src/data/mixture.h"

#include <numeric>
#include <set>

#include "dev/tests/scratch.h"
#include "src/data/loader.h"
#include "src/setup/mixture_file.h"

namespace {

DataSources weighted(const std::vector<double>& weights) {
  DataSources sources;
  for (const double weight : weights)
    sources.push_back({std::string(1, static_cast<char>('a' + sources.size())), weight, "", ""});
  return sources;
}

std::string first_turns(const Mixture& mixture, i64 count) {
  std::string names;
  for (i64 sequence = 0; sequence < count; ++sequence) names += mixture.draw(sequence).first.name;
  return names;
}

// Saved runs depend on this order.
TEST(Interleaving, ItIsFixedAndFollowsFromTheSharesAlone) {
  for (const std::vector<double>& weights : {std::vector{70.0, 30.0}, {0.7, 0.3}, {7e15, 3e15}})
    EXPECT_EQ(first_turns(Mixture(weighted(weights), 0), 20), "abaaabaabaabaaabaaba");
  EXPECT_EQ(first_turns(Mixture(weighted({1, 1, 2}), 0), 8), "cabccabc");
}

TEST(Interleaving, EverySourceStaysNearItsShareAndSkipsNoSequence) {
  const std::vector<double> weights{61.3, 0.2, 25, 13.5};
  const Mixture mixture(weighted(weights), 0);
  std::vector<i64> given(weights.size());
  for (i64 sequence = 0; sequence < 250'000; ++sequence) {
    const auto [source, place] = mixture.draw(sequence);
    const size_t i = source.name[0] - 'a';
    ASSERT_EQ(place, given[i]++);
    ASSERT_NEAR(given[i], (sequence + 1) * weights[i] / 100, 2);
  }
}

TEST(Interleaving, TheSmallestWeightStillHasATurn) {
  EXPECT_EQ(parts_of_period(weighted({1e18, 1e-9})), (std::vector<i64>{100'000, 1}));
}

TEST(Interleaving, ItGoesOnFromSavedPlaces) {
  const Mixture whole(weighted({5, 3, 1}), 0), resumed(whole.sources_before(123'457), 123'457);
  for (i64 sequence = 123'400; sequence < 123'600; ++sequence) {
    EXPECT_EQ(resumed.draw(sequence).first.name, whole.draw(sequence).first.name);
    EXPECT_EQ(resumed.draw(sequence).second, whole.draw(sequence).second);
  }
}

using MixedFiles = ScratchTest;

TEST_F(MixedFiles, EachSourceHasItsOwnEpochsAndOrderAndNoWindowSpansTwo) {
  for (const auto& [name, first] : {std::pair{"a", 1000}, {"b", 2000}}) {
    std::vector<std::uint16_t> tokens(20 * 3 + 2);  // 20 windows, and one token that is left over.
    std::iota(tokens.begin(), tokens.end(), first);
    put(folder / cat(name, "1.bin"), token_file({tokens.begin(), tokens.begin() + 7}));
    put(folder / cat(name, "2.bin"), token_file({tokens.begin() + 7, tokens.end()}));
  }
  DataSources sources{{"a", 2, "a*.bin", ""}, {"b", 1, "b*.bin", ""}};
  const Corpus corpus = join_sources(folder / "mixture.json", sources);
  const Mixture mixture(sources, 0);
  DataConfig config;
  config.micro_batch = 1;
  config.seq_len = 3;
  Loader loader(corpus, config, 3000, 42);
  loader.mix(mixture);

  std::map<int, std::vector<int>> windows;  // By the thousands of their tokens.
  for (i64 sequence = 0; sequence < 60; ++sequence) {
    const Sequences read = loader.read(sequence);
    const int first = read.tokens[0];
    ASSERT_EQ(read.targets, (std::vector<int>{first + 1, first + 2, first + 3}));
    ASSERT_EQ(first % 1000 % 3, 0);
    windows[first / 1000].push_back(first % 1000 / 3);
  }
  ASSERT_EQ(windows[1].size(), 40U);
  const std::vector<std::vector<int>> epochs{
      {windows[1].begin(), windows[1].begin() + 20}, {windows[1].begin() + 20, windows[1].end()}, windows[2]};
  std::vector<int> all(20);
  std::iota(all.begin(), all.end(), 0);
  for (const std::vector<int>& epoch : epochs) EXPECT_TRUE(std::ranges::is_permutation(epoch, all));
  EXPECT_EQ(std::set(epochs.begin(), epochs.end()).size(), 3U);
}

TEST_F(MixedFiles, TheFileAsPeopleSaveIt) {
  const std::string clean = R"({"sources": [{"name": "a", "weight": 2, "train": "a.bin"}]})";
  std::string utf16 = "\xff\xfe";
  for (const char c : clean) utf16 += std::string{c, '\0'};
  const std::string by_hand =
      "{\"Sources\": [\r\n{\"Name\": \"a\", \"WEIGHT\": 2.0, \"train\": \"a.bin\", \"val\": null}]}";
  for (const std::string& saved : {clean, "\xef\xbb\xbf" + clean, utf16, by_hand}) {
    put(folder / "Mix.JSON", saved);
    const DataSources sources = read_mixture(folder / "Mix.JSON");
    ASSERT_EQ(sources.size(), 1U);
    EXPECT_EQ(cat(sources[0].name, sources[0].weight, sources[0].train, sources[0].val), "a2a.bin");
  }
}

TEST_F(MixedFiles, AMistakeInTheFileIsNamed) {
  const std::string good = R"({"name": "a", "weight": 1, "train": "a.bin"})";
  const std::pair<std::string, std::string> cases[] = {
      {R"({"name": "b", "weight": 0, "train": "b"})", "source 2, \"b\", has the weight 0. It must be a number above 0"},
      {R"({"name": "b", "weight": -3, "train": "b"})", "has the weight -3"},
      {R"({"name": "b", "weight": "30%", "train": "b"})", "has the weight \"30%\""},
      {R"({"name": "b", "train": "b"})", "has no weight"},
      {R"({"name": "b", "weight": 1})", "source 2 needs a \"train\""},
      {R"({"name": "b", "weight": 1, "train": "b", "valid": "v"})", "has the key \"valid\""},
      {R"("b.bin")", "source 2 is not an object"},
      {good, "two sources with the name \"a\""},
      {"", "does not hold the JSON that it should"},
  };
  for (const auto& [second, message] : cases) {
    put(folder / "m.json", cat("{\"sources\": [", good, ", ", second, "]}"));
    EXPECT_TRUE(has(error_of([&] { read_mixture(folder / "m.json"); }), message));
  }
  put(folder / "m.json", cat("{\"source\": [", good, "]}"));
  EXPECT_TRUE(has(error_of([&] { read_mixture(folder / "m.json"); }), "has the key \"source\""));
  put(folder / "m.json", R"([{"text": "Records are no mixture.", "sources": []}])");
  EXPECT_TRUE(read_mixture(folder / "m.json").empty());
  put(folder / "m.json", R"({"sources": []})");
  EXPECT_TRUE(has(error_of([&] { read_mixture(folder / "m.json"); }), "a list of 1 to 256"));
}

TEST_F(MixedFiles, SourcesThatDoNotGoTogetherAreNamed) {
  const std::vector<std::uint32_t> tokens(24, 1);
  put(folder / "wide.bin", wide_file(tokens, 0, 5));
  put(folder / "other.bin", wide_file(tokens, 0, 6));
  put(folder / "narrow.bin", token_file({1, 2, 3}));
  put(folder / "rows.bin", wide_file(tokens, 3));
  put(folder / "longer.bin", wide_file(tokens, 5));
  put(folder / "chat/rows.bin", wide_file(tokens, 3));
  put(folder / "chat/chat_template.jinja", "Another.");
  put(folder / "book.txt", "Some text.");
  const std::array<const char*, 3> cases[] = {
      {"wide.bin", "other.bin", "\"b\" and those before it were made with different tokenizers"},
      {"wide.bin", "narrow.bin", "different tokenizers"},
      {"wide.bin", "rows.bin", "not both conversations"},
      {"rows.bin", "longer.bin", "rows of different lengths"},
      {"rows.bin", "chat/rows.bin", "different chat templates"},
      {"wide.bin", "book.txt", "is text, and a source must be token files"},
      {"wide.bin", "gone*.bin", "gone*.bin matches no file"},
  };
  for (const auto& [first, second, message] : cases) {
    DataSources sources{{"a", 1, first, ""}, {"b", 1, second, ""}};
    EXPECT_TRUE(has(error_of([&] { join_sources(folder / "m.json", sources); }), message));
  }
}

}  // namespace
