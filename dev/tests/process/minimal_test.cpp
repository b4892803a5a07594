// minimal.cpp is the same trainer as train_gpt. It is built beside BUILT_TRAIN_GPT.
#include "dev/tests/process/process.h"

namespace {

class Minimal : public ProcessTest {
 protected:
  Outcome minimal(int ranks, const std::string& words) {
    const fs::path program = fs::path(variable("BUILT_TRAIN_GPT")).replace_filename("minimal");
    return shell(cat(variable("LAUNCH"), " -np ", ranks, " ", shell_word(program), " ", words));
  }
  static std::string last_line(const std::string& said) { return said.substr(said.rfind("Weights hash")); }

  void expect_refusal(int ranks, const std::string& words, const std::string& cause) {
    const Outcome outcome = minimal(ranks, words);
    EXPECT_EQ(outcome.status, 2) << words;
    EXPECT_EQ(occurrences(outcome.err, "minimal: "), 1) << outcome.err;
    EXPECT_TRUE(has(outcome.err, cause)) << outcome.err;
  }
};

// The run has a warm-up, clips in some steps and not in others, and comes to the text's end several times.
TEST_F(Minimal, EndsOnTrainGptsHashAndGoesOnFromItsCheckpoint) {
  put(folder / "book.txt", get("data/sample.txt").substr(0, 9000) + "caf\xc3\xa9\n");
  const std::string said =
      succeed(1, "--device cpu -i book.txt --steps 23 --val-every 0 --no-shuffle -g 0 -n 0 -o run");
  const auto steps = events("run", "step");
  EXPECT_GT(steps.front()["grad_norm"], 1);
  EXPECT_TRUE(std::ranges::any_of(steps, [](const Json& step) { return step["grad_norm"] < 1; }));

  const Outcome first = minimal(3, "book.txt 23 saved");
  ASSERT_EQ(first.status, 0) << first.err;
  EXPECT_EQ(last_line(first.out), last_line(said));
  EXPECT_TRUE(has(first.out, "step 23/23  loss " + fixed(steps.back()["loss"], 4)));

  const Outcome resumed = minimal(3, "book.txt 23 saved");
  EXPECT_TRUE(resumed.out.starts_with("step 21/23")) << resumed.out;
  EXPECT_EQ(last_line(resumed.out), last_line(said));

  expect_refusal(2, "book.txt 23 saved", "another TEXT, STEPS or number of ranks");
  expect_refusal(3, "book.txt 24 saved", "another TEXT");
  expect_refusal(3, "text.txt 23 saved", "another TEXT");
  std::string state = get(folder / "saved/rank_0_0");
  state.back() ^= 1;  // This is in a variance.
  put(folder / "saved/rank_0_0", state);
  expect_refusal(3, "book.txt 23 saved", "damaged");
}

// Nine ranks are more than a step has micro-batches.
TEST_F(Minimal, HasThatHashOnAnyNumberOfRanks) {
  const std::string said = succeed(2, "--device cpu -i text.txt --steps 1 --val-every 0 --no-shuffle -g 0 -n 0");
  for (const int ranks : {1, 9}) EXPECT_EQ(last_line(minimal(ranks, "text.txt 1").out), last_line(said)) << ranks;
}

TEST_F(Minimal, RefusesBadInputInOneLine) {
  const std::string plain(200, 'a');
  for (const std::string& text :
       {plain + "\r\n", "\xef\xbb\xbf" + plain, "\xe9" + plain, plain + "\xc3", plain + '\0'}) {
    put(folder / "other.txt", text);
    expect_refusal(2, "other.txt 1", "plain UTF-8");
  }
  put(folder / "short.txt", plain.substr(0, 128));
  expect_refusal(2, "short.txt 1", "too short");
  for (const std::string name : {"missing.txt", "."}) expect_refusal(2, name + " 1", "no file");
  for (const std::string steps : {"0", "-1", "5x", "''", "99999999999"})
    expect_refusal(1, "text.txt " + steps, "STEPS must");
  expect_refusal(1, "text.txt", "run it as");
  expect_refusal(2, "text.txt 1 text.txt", "FOLDER cannot be made");
}

TEST_F(Minimal, IsShort) { EXPECT_LE(occurrences(get("minimal.cpp"), "\n"), 450); }

}  // namespace
