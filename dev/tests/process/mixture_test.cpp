// Runs on a mixture of sources, and runs that watch further data.
#include "dev/tests/process/process.h"
#include "src/data/text.h"

namespace {

// A step has 10 sequences of 7 tokens.
const std::string sized = "--layers 2 --heads 3 --width 9 --context 7 --vocab 131 -b 2 -d 70 -g 0 --val-batches 3 ";
const std::string mixed = sized + "-i data/mixture.json ";

class Mixtures : public ProcessTest {
 protected:
  // The sources have 100, 20 and 50 windows.
  Mixtures() {
    std::string_view text = built_in_text();
    for (const auto& [name, windows] : {std::pair{"a", 100}, {"b", 20}, {"c", 50}}) {
      for (const auto& [part, length] : {std::pair{"train", 7 * windows + 1}, {"val", 150}}) {
        put(folder / "data" / name / cat(part, ".bin"), token_file({text.begin(), text.begin() + length}));
        text.remove_prefix(length);
      }
    }
    write_mixture("mixture.json", {{"a", 70}, {"b", 30}});
  }

  void write_mixture(const std::string& file, const std::vector<std::pair<std::string, double>>& weights) const {
    Json sources;
    for (const auto& [name, weight] : weights)
      sources.push_back({{"name", name}, {"weight", weight}, {"train", name + "/t*.bin"}, {"val", name + "/val.bin"}});
    put(folder / "data" / file, Json{{"sources", sources}}.dump());
  }

  Json manifest_of(const std::string& out) const {
    return Json::parse(get(folder / out / "checkpoints" / listing(out + "/checkpoints").back() / "manifest.json"));
  }
  std::string places_of(const std::string& out) const {
    const Json manifest = manifest_of(out);
    std::string places;
    for (const Json& source : manifest["sources"])
      places += cat(source["name"].get<std::string>(), source["place"], " ");
    return places;
  }
};

TEST_F(Mixtures, TheBitsAreTheSameOnAnyRanksAndAcrossAResume) {
  const std::string header = succeed(1, mixed + "-x 12 -v 4 -z 0 -o whole");
  EXPECT_TRUE(has(header, "a: 70% of the sequences, from 701 tokens, for 0.84 epochs"));
  EXPECT_TRUE(has(header, "b: 30% of the sequences, from 141 tokens, for 1.80 epochs"));
  EXPECT_EQ(places_of("whole"), "a84 b36 ");
  EXPECT_EQ(manifest_of("whole")["format_version"], 3);

  succeed(3, mixed + "-x 12 -v 4 -o parts --stop-after 3");
  succeed(2, mixed + "-o parts --resume --stop-after 7 -z 2");
  // From here on the checkpoint's own mixture counts, whatever the file says.
  write_mixture("mixture.json", {{"c", 1}});
  EXPECT_TRUE(has(refusal(2, mixed + "-o parts --resume"), "mixture.json has been edited"));
  succeed(1, "-o parts --resume --stop-after 9");
  fs::remove(folder / "data/mixture.json");
  succeed(4, "-o parts --resume");
  EXPECT_EQ(results("parts"), results("whole"));
}

TEST_F(Mixtures, EachSourceHasItsOwnValidationLoss) {
  const std::string output = succeed(2, mixed + "-x 3 -o run");
  const Json last = events("run", "val").back();
  const double a = last["sources"]["a"], b = last["sources"]["b"];
  EXPECT_DOUBLE_EQ(last["loss"], 0.7 * a + 0.3 * b);
  EXPECT_TRUE(has(output, cat("validation loss ", fixed(last["loss"], 4), "  a ", fixed(a, 4), "  b ", fixed(b, 4))));

  const std::string scoring = "-e run -x 0 -n 0 -g 0 -b 2 --val-batches 3 ";
  succeed(1, scoring + "-j data/b/val.bin -o alone");
  EXPECT_EQ(events("alone", "val")[0], (Json{{"event", "val"}, {"step", 0}, {"loss", b}}));

  // Runs on other mixtures can be compared, if they validate on one.
  write_mixture("other.json", {{"c", 1}, {"a", 1}});
  write_mixture("reordered.json", {{"b", 3}, {"a", 7}});
  succeed(1, sized + "-i data/other.json -x 1 -o other");
  succeed(1, sized + "-i data/other.json -j data/reordered.json -x 1 -o alike");
  const auto scored_on = [&](const char* out) { return events(out, "start")[0]["scored_on"]; };
  EXPECT_NE(scored_on("other"), scored_on("run"));
  EXPECT_EQ(scored_on("alike"), scored_on("run"));
}

TEST_F(Mixtures, ASmallSourceIsScoredAndOneThatCannotBeIsNamed) {
  put(folder / "data/a/val.bin", token_file({1, 2, 3, 4, 5, 6, 7, 8}));  // Half of a micro-batch.
  put(folder / "data/b/val.bin", token_file({1, 2, 3}));
  EXPECT_TRUE(has(succeed(2, mixed + "-x 2 -o run --stop-after 1"), "\"b\" has no part in the validation loss"));
  const Json first = events("run", "val").at(0);
  EXPECT_EQ(first["sources"], (Json{{"a", first["loss"]}}));
  fs::copy_file(folder / "data/c/val.bin", folder / "data/b/val.bin", fs::copy_options::overwrite_existing);
  EXPECT_TRUE(has(succeed(1, "-o run --resume"), "cannot be compared with the earlier ones"));
}

TEST_F(Mixtures, InABranchEachSourceGoesOnByItsName) {
  succeed(1, mixed + "-x 20 -o run --stop-after 4");
  ASSERT_EQ(places_of("run"), "a28 b12 ");
  write_mixture("mixture.json", {{"c", 1}, {"b", 4}});
  const std::string branch = "--resume-from run -i data/mixture.json ";
  EXPECT_TRUE(has(succeed(2, branch + "-o whole --stop-after 7"), "no source named \"c\""));
  EXPECT_EQ(places_of("whole"), "c6 b36 ");
  succeed(1, branch + "-o parts --stop-after 5");
  succeed(3, "-o parts --resume --stop-after 7");
  EXPECT_EQ(results("parts"), results("whole"));

  // With shorter sequences, a source has read as many tokens as before.
  succeed(1, "--resume-from run -t 2 -d 20 -o shorter --stop-after 5");
  EXPECT_EQ(places_of("shorter"), "a105 b45 ");
}

TEST_F(Mixtures, ARunsFolderCanMoveWithItsSourcesAndExportWithoutThem) {
  succeed(1, mixed + "-x 4 -o whole");
  fs::create_directory(folder / "run");
  fs::rename(folder / "data", folder / "run/data");
  succeed(1, sized + "-i run/data/mixture.json -x 4 -o run --stop-after 2");
  fs::rename(folder / "run", folder / "moved [1]");
  succeed(2, "-o 'moved [1]' --resume");
  EXPECT_EQ(results("moved [1]"), results("whole"));
  EXPECT_TRUE(has(succeed(1, "-o whole --resume --export model"), "Exported to model"));
  EXPECT_TRUE(has(refusal(2, "-o whole --resume -x 5"), "its folder is gone"));
}

TEST_F(Mixtures, BadSourcesAreRefusedOnEveryRank) {
  succeed(1, mixed + "-x 4 -o run --stop-after 1");
  fs::copy_file(folder / "data/b/val.bin", folder / "data/b/twin.bin");
  EXPECT_TRUE(has(refusal(2, "-o run --resume"), "changed since the checkpoint was saved: the source \"b\""));
  EXPECT_TRUE(has(refusal(2, mixed + "--resume-from run -o branch"), "the source \"b\""));
  EXPECT_TRUE(has(refusal(2, mixed), "is a copy of"));

  put(folder / "data/b/twin.bin", token_file({1, 2}));
  fs::remove(folder / "data/b/train.bin");
  EXPECT_TRUE(has(refusal(2, mixed), "the source \"b\" has 2 tokens to train on"));
  write_mixture("mixture.json", {{"a", 1}, {"gone", 1}});
  EXPECT_TRUE(has(refusal(3, mixed), "source \"gone\": "));
  put(folder / "data/mixture.json", R"({"sources": [{"name": "a", "weight": 1, "train": "a/*", "val": "a/v*"}]})");
  EXPECT_TRUE(has(refusal(2, mixed), "is under both \"train\" and \"val\""));
}

TEST_F(Mixtures, WatchedDataIsScoredAndChangesNothingElse) {
  // These rows are longer than the run's sequences. Their last target is cut off.
  std::vector<std::uint32_t> longer, cut;
  for (std::uint32_t i = 0; i < 27; ++i) {
    longer.push_back(i % 9 < 5 ? i : i | counts);
    if (i % 9 < 8) cut.push_back(longer.back());
  }
  put(folder / "longer.bin", wide_file(longer, 8));
  put(folder / "cut.bin", wide_file(cut, 7));
  succeed(1, mixed + "-x 4 -v 2 -o plain");
  succeed(2, mixed + "-x 4 -v 2 -o run --watch-data longer.bin --stop-after 2");
  succeed(3, "-o run --resume");
  std::vector<Json> others = results("run");
  EXPECT_EQ(std::erase_if(others, [](const Json& event) { return event["event"] == "watch"; }), 3U);
  EXPECT_EQ(others, results("plain"));

  succeed(1, "-e run -x 0 -n 0 -g 0 -j cut.bin -o scored");
  EXPECT_NEAR(events("run", "watch").back()["loss"], events("scored", "val")[0]["loss"], 1e-6);

  succeed(1, sized + "-i data/a/train.bin --watch-data longer.bin -x 2 -o only --export-best --export model");
  EXPECT_EQ(events("only", "watch").size(), 2U);
  EXPECT_TRUE(events("only", "val").empty());
  EXPECT_EQ(Json::parse(get(folder / "model/config.json"))["train_gpt_export"]["standing"]["finished"], true);
  fs::remove(folder / "longer.bin");
  EXPECT_TRUE(has(succeed(2, "-o only --resume -x 3"), "is no longer scored"));
}

}  // namespace
