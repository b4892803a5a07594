// Reading text and token files, and the order in which the loader serves them.
#include <numeric>
#include <set>

#include "dev/tests/scratch.h"
#include "src/base/hash.h"
#include "src/data/loader.h"
#include "src/data/text.h"
#include "src/data/vocabulary.h"

using namespace std::string_literals;

namespace {

using DataFiles = ScratchTest;

std::vector<int> all_of(const Corpus& corpus) {
  std::vector<int> tokens(corpus.size());
  corpus.read(0, tokens, 1 << 16);
  return tokens;
}

std::vector<std::uint16_t> counting(int first, int count) {
  std::vector<std::uint16_t> tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

TEST_F(DataFiles, TheBuiltInTextNeverChanges) {
  EXPECT_EQ(built_in_text().size(), 50593U);
  EXPECT_EQ(checksum(built_in_text()), "653f1def08c17019");
}

TEST_F(DataFiles, TextAsPeopleSaveIt) {
  const std::string clean = "é\n\n😀\n";
  for (const std::string& saved :
       {clean, "\xef\xbb\xbf" + clean, "é\r\n\r\n😀\r\n"s, "é\r\r😀\r"s, clean + "\xf0\x9f",
        "\xff\xfe\xe9\0\r\0\n\0\n\0\x3d\xd8\0\xde\n\0"s, "\xfe\xff\0\xe9\0\n\0\n\xd8\x3d\xde\0\0\n"s,
        "\xff\xfe\0\0\xe9\0\0\0\n\0\0\0\n\0\0\0\0\xf6\x01\0\n\0\0\0"s}) {
    EXPECT_EQ(clean_text("a", saved), clean);
  }
  EXPECT_EQ(clean_text("a", std::string(200'000, 'x')).size(), 200'000U);
}

TEST_F(DataFiles, WhatIsNotTextIsNamed) {
  const auto refusal = [](const std::string& bytes) { return error_of([&] { clean_text("my file", bytes); }); };
  EXPECT_TRUE(has(refusal("\x1f\x8b\x08"), "gzip"));
  EXPECT_TRUE(has(refusal("\x1f\x8b\x08"), "data/prepare.py 'my file' --out"));
  EXPECT_TRUE(has(refusal("a\0b\0"s), "UTF-16 without a byte-order mark"));
  EXPECT_TRUE(has(refusal("one\r\ntwo\ncaf\xe9 au lait"), "from line 3"));
}

TEST_F(DataFiles, UnevenShardsAreOneStream) {
  put(folder / "b.bin", token_file(counting(5, 1)));
  put(folder / "a.bin", token_file(counting(0, 5)));
  put(folder / "c.bin", token_file({}));
  put(folder / "d.bin", token_file(counting(6, 94)));
  std::vector<int> expected(100);
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_EQ(all_of(Corpus("-i", folder / "*.bin")), expected);
}

TEST_F(DataFiles, ANameWithBracketsIsNoGlob) {
  put(folder / "a [1].bin", "text");
  put(folder / "a 1.bin", "other");
  EXPECT_EQ(Corpus("-i", folder / "a [1].bin").size(), 4);
}

TEST_F(DataFiles, BadTokenFilesAreNamed) {
  const std::string good = token_file(counting(0, 10));
  for (const auto& [bytes, cause] : {std::pair{good.substr(0, good.size() - 1), "cut short"},
                                     {good.substr(0, 100), "cut short"},
                                     {good + "x", "too long"},
                                     {token_file({1}, 20240520, 2), "version 2"},
                                     {token_file({1}, 20240801, 7), "cut short"},
                                     {token_file({1}, 20240801, 1), "only version 7"},
                                     {token_file({1}, 20240326, 3), "llm.c model"}}) {
    put(folder / "bad.bin", bytes);
    const std::string message = error_of([&] { Corpus("-i", folder / "bad.bin"); });
    EXPECT_TRUE(has(message, cause));
    EXPECT_TRUE(has(message, "bad.bin"));
  }
  put(folder / "bad.bin", good);
  const Corpus corpus("-i", folder / "bad.bin");
  EXPECT_TRUE(has(error_of([&] { corpus.check(9); }), "bad.bin has token 9 at position 9"));
  fs::resize_file(folder / "bad.bin", 1030);
  EXPECT_TRUE(has(error_of([&] { all_of(corpus); }), "cut short"));
  put(folder / "bad.bin", good);
  put(folder / "notes.bin", "text");
  EXPECT_TRUE(has(error_of([&] { Corpus("-i", folder / "*.bin"); }), "both token files"));
}

TEST_F(DataFiles, AFolderThatWasHalfPreparedIsRefused) {
  put(folder / "a.bin", token_file(counting(0, 10)));
  put(folder / ".incomplete", "");
  EXPECT_TRUE(has(error_of([&] { Corpus("-i", folder / "*.bin"); }), folder.string() + " is incomplete"));
}

TEST_F(DataFiles, AFileThatIsReplacedBeforeItsTurnIsRefused) {
  put(folder / "a.bin", token_file(counting(0, 10)));
  const Corpus corpus("-i", folder / "a.bin");
  put(folder / "a.bin", token_file(counting(1, 10)));
  EXPECT_TRUE(has(error_of([&] { all_of(corpus); }), "has changed since the run began"));
}

TEST_F(DataFiles, SparseFilesPastFourGibibytes) {
  constexpr int count = 2'000'000'000;
  for (const char* name : {"a.bin", "b.bin", "c.bin"}) {
    std::string header = token_file({});
    std::memcpy(&header[8], &count, 4);
    put(folder / name, header);
    fs::resize_file(folder / name, 1024 + 2 * (i64{count} - 1));
    std::ofstream(folder / name, std::ios::app) << name[0] << '\0';
  }
  const Corpus corpus("-i", folder / "*.bin");
  ASSERT_EQ(corpus.size(), 3 * i64{count});
  std::vector<int> tokens(2);
  corpus.read(2 * i64{count} - 1, tokens, 256);
  EXPECT_EQ(tokens, (std::vector<int>{'b', 0}));
  corpus.read(corpus.size() - 2, tokens, 256);
  EXPECT_EQ(tokens, (std::vector<int>{0, 'c'}));

  put(folder / "huge.txt", std::string(1 << 16, 'a'));
  fs::resize_file(folder / "huge.txt", most_text_bytes + 1);
  EXPECT_TRUE(has(error_of([&] { Corpus("-i", folder / "huge.txt"); }), "more than 500 MB"));
}

DataConfig batch_of(i64 B, i64 T) {
  DataConfig config;
  config.micro_batch = B;
  config.seq_len = T;
  return config;
}

TEST_F(DataFiles, EachEpochIsANewPermutation) {
  for (const i64 windows : {1, 2, 17, 256, 1000}) {
    const Corpus corpus = Corpus::of_text("", std::string(3 * windows + 3, 'a'));
    const Loader loader(corpus, batch_of(1, 3), 256, 42);
    ASSERT_EQ(loader.windows(), windows);
    std::set<std::vector<i64>> orders;
    std::vector<i64> sorted(windows);
    std::iota(sorted.begin(), sorted.end(), 0);
    for (i64 epoch = 0; epoch < 3; ++epoch) {
      std::vector<i64> order = sorted;
      for (i64& window : order) window = loader.window_of(epoch * windows + window);
      EXPECT_TRUE(std::is_permutation(order.begin(), order.end(), sorted.begin()));
      orders.insert(order);
    }
    orders.insert(sorted);
    EXPECT_TRUE(windows < 17 || orders.size() == 4);
  }
}

TEST_F(DataFiles, UnshuffledBatchesWrapAround) {
  const Corpus corpus = Corpus::of_text("", "cabbadefgh!");
  TrainingConfig config;
  config.data = batch_of(2, 3);
  std::vector<int> batch(18);
  lay_out_batch(batch.data(), Loader(corpus, config.data, 256).read(1), config);
  EXPECT_EQ(batch, (std::vector<int>{'e', 'f', 'g', 'c', 'a', 'b', 'f', 'g', 'h', 'a', 'b', 'b', 4, 5, 3, 0, 1, 2}));
}

TEST_F(DataFiles, RowsMarkTheTargetsThatCount) {
  put(folder / "rows.bin", wide_file({70000, 2, 3 | counts, 0, 5, 70001 | counts, 7 | counts, 8 | counts}, 3));
  const Corpus corpus("-i", folder / "rows.bin");
  const Loader loader(corpus, batch_of(3, 3), 70002);
  ASSERT_EQ(loader.windows(), 2);
  EXPECT_EQ(loader.read(0).tokens, (std::vector<int>{70000, 2, 3, 5, 70001, 7, 70000, 2, 3}));
  EXPECT_EQ(loader.read(0).targets, (std::vector<int>{-1, 3, -1, 70001, 7, 8, -1, 3, -1}));
  EXPECT_EQ(loader.read(0, true).targets, (std::vector<int>{-1, 3, -1, 70001, 7, 8, -1, -1, -1}));
  EXPECT_TRUE(has(error_of([&] { corpus.check(70001); }), "has token 70001 at position 5"));

  put(folder / "wide.bin", wide_file({1 | counts}));
  EXPECT_TRUE(has(error_of([&] { Corpus("-i", folder / "wide.bin").check(9); }), "has token 2147483649"));
  EXPECT_TRUE(has(error_of([&] { Corpus("-i", folder / "*.bin"); }), "not both conversations"));
  put(folder / "rows.bin", wide_file({1, 2, 3}, 3));
  EXPECT_TRUE(has(error_of([&] { Corpus("-i", folder / "rows.bin"); }), "no whole rows"));
}

TEST_F(DataFiles, PackedRowsKeepTheirConversationsApart) {
  // Even a first token that is marked as counting is no target.
  put(folder / "a.bin", packed_file({{1 | begins, 2, 3 | counts, 4 | begins | counts, 5 | counts}}, 6));
  put(folder / "b.bin", packed_file({{6 | begins, 7 | counts}}, 6));
  const Corpus corpus("-i", folder / "*.bin");
  corpus.check(8);
  TrainingConfig config;
  config.data = batch_of(2, 6);
  config.data.has_rows = config.data.packed = true;
  const Sequences read = Loader(corpus, config.data, 8).read(0);

  // The pass ends after the last target, and only three of its rows go through the head.
  std::vector<int> memory(Batch::most_integers(config));
  const BatchShape shape = lay_out_batch(memory.data(), read, config);
  const Batch batch({memory.data(), Type::int32}, shape);
  const auto values = [](const Tensor& array) { return std::vector(array.as<int>(), array.as<int>() + array.size()); };
  EXPECT_EQ(values(batch.tokens), (std::vector{1, 2, 3, 4, 6, 0, 0, 0}));
  EXPECT_EQ(values(batch.positions), (std::vector{0, 1, 2, 0, 0, 0, 0, 0}));
  EXPECT_EQ(values(batch.head_rows), (std::vector{1, 3, 4}));
  EXPECT_EQ(values(batch.targets), (std::vector{3, 5, 7}));
  EXPECT_EQ(values(batch.head_places), (std::vector{3, 0, 3, 1, 2, 3, 3, 3}));
}

TEST(Batches, AGpuRunHasTheKindsOfPassThatItsRowsCanMake) {
  using Kinds = std::set<PassKind>;
  TrainingConfig config;
  config.device.kind = DeviceKind::cuda;
  config.data = batch_of(1, 1100);
  config.data.has_rows = config.data.packed = true;
  Kinds all;
  for (const i64 T : {128, 256, 384, 512, 768, 1024, 1152}) all.insert({{T, false}, {T, true}});
  EXPECT_EQ(gpu_pass_kinds(config), all);

  config.data.row_kinds = Kinds{{128, false}, {256, true}, {768, false}};
  EXPECT_EQ(gpu_pass_kinds(config), config.data.row_kinds);
  config.data.micro_batch = 2;
  EXPECT_EQ(gpu_pass_kinds(config), (Kinds{{128, false}, {256, true}, {768, false}, {768, true}}));
  config.data.seq_len = 6;
  EXPECT_EQ(gpu_pass_kinds(config), (Kinds{{128, false}, {128, true}}));
}

TEST_F(DataFiles, DamagedPackedRowsAreRefused) {
  const auto refusal = [&](const std::string& bytes) {
    put(folder / "rows.bin", bytes);
    return error_of([&] { Corpus("-i", folder / "rows.bin").check(9); });
  };
  const std::string good = packed_file({{1 | begins, 2 | counts}, {3 | begins, 4, 5 | counts}}, 2);
  EXPECT_EQ(refusal(good), "(no error)");
  EXPECT_TRUE(has(refusal(good.substr(0, good.size() - 4)), "cut short"));
  EXPECT_TRUE(has(refusal(good.substr(0, good.size() - 4) + "\xff\xff\xff\xff"), "row 1 is not where"));
  EXPECT_TRUE(has(refusal(packed_file({{1 | begins, 2, 3, 4 | counts}}, 2)), "row 0 is not where"));
  EXPECT_TRUE(has(refusal(packed_file({{1, 2 | counts}}, 2)), "row 0 is not where"));
  EXPECT_TRUE(has(refusal(packed_file({{9 | begins, 2 | counts}}, 2)), "has token 9"));
}

TEST_F(DataFiles, MoreShardsThanCanStayOpen) {
  std::vector<int> expected;
  for (int i = 0; i < 1100; ++i) put(folder / cat(1000 + i, ".bin"), token_file(counting(expected.emplace_back(i), 1)));
  EXPECT_EQ(all_of(Corpus("-i", folder / "*.bin")), expected);
}

TEST_F(DataFiles, VocabularyDecodesSentencePiecesAndAddedTokens) {
  put(folder / "tokenizer.json", R"({"model": {"vocab": {"▁": 0, "<s>": 1, "<0x0A>": 2, "▁é": 3}},
                                     "added_tokens": [{"id": 4, "content": "<|user|>"}]})");
  const Vocabulary vocabulary(folder, 256);
  EXPECT_EQ(vocabulary.decode({4, 3, 2, 0}), "<|user|> é\n ");
  EXPECT_EQ(vocabulary.start(), std::vector<int>{1});
}

TEST_F(DataFiles, VocabularyDecodesBytesAndShowsUnknownTokens) {
  put(folder / "vocab.json", R"({"Ġthe": 0, "Ċ": 1, "Ã©": 2, "<|endoftext|>": 4, "ġłŃ": 5})");
  const Vocabulary vocabulary(folder, 256);
  EXPECT_EQ(vocabulary.decode({0, 1, 2, 3, 5, 200}), " the\né<3>\x7f\xa0\xad<200>");
  EXPECT_EQ(vocabulary.start(), std::vector<int>{4});
}

}  // namespace
