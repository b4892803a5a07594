// A run that diverges loses no good model, and a run that is only having a hard time is left alone.
#include "dev/tests/process/process.h"

namespace {

using Steps = std::vector<i64>;
const double guessing = std::log(131);

class Divergence : public ProcessTest {
 protected:
  // The rate climbs all the way. The model learns for some twenty steps, and is then ruined.
  const std::string doomed = small + "-x 100 -u 100 -l 10 -v 0 ";

  double highest_loss(const std::string& out) const {
    double highest = 0;
    for (const Json& step : events(out, "step")) highest = std::max<double>(highest, step["loss"]);
    return highest;
  }
  // The run must end well, say nothing, replace an export and keep no more than it was told to.
  void expect_healthy(const std::string& flags, size_t best_on_other_data = 0) {
    succeed(1, small + "-x 0 -n 0 --export model");
    const auto before = contents("model");
    const Outcome outcome = run(1, flags + " --keep 1 -o run --export model");
    EXPECT_EQ(outcome.status, 0) << flags;
    EXPECT_EQ(outcome.err, "") << flags;
    EXPECT_FALSE(contents("model") == before) << flags;
    const size_t best = occurrences(outcome.out, "has the lowest validation loss");
    EXPECT_EQ(saved_steps("run").size(), 1 + best + best_on_other_data) << flags;
  }
  void put_easy_text(const std::string& name, size_t length) const {
    std::string text;
    while (text.size() < length) text += "01234";
    put(folder / name, text);
  }
};

TEST_F(Divergence, KeepsTheLastGoodCheckpointAndTheExportAndNamesTheWayBack) {
  succeed(1, small + "-x 20 -n 0 --export model");
  const auto good = contents("model");
  const std::string error = refusal(2, doomed + "-n 1 --keep 1 -o run --export model", 1);
  EXPECT_TRUE(has(error, "the run has diverged"));
  EXPECT_TRUE(contents("model") == good);
  const Steps kept = saved_steps("run");
  ASSERT_EQ(kept.size(), 2U);
  EXPECT_LT(loss_of(cat("run/checkpoints/", listing("run/checkpoints")[0])), guessing);
  EXPECT_GT(loss_of("run"), guessing + 1);

  // As a job script would, and as a person would.
  for (const std::string& flags : {doomed + "-n 1 --keep 1 ", std::string()}) {
    EXPECT_TRUE(has(refusal(1, flags + "-o run --resume --export model", 1), listing("run/checkpoints")[0]));
    EXPECT_EQ(saved_steps("run"), kept);
    EXPECT_TRUE(contents("model") == good);
  }
  EXPECT_TRUE(has(refusal(1, "-e run -x 0 -n 0 --export model"), "have diverged"));
  EXPECT_TRUE(contents("model") == good);

  EXPECT_EQ(follow(error).status, 0);
  EXPECT_EQ(events("run-again", "step").at(0)["step"], kept[0] + 1);
  EXPECT_LT(loss_of("model"), guessing - 1);
}

TEST_F(Divergence, ARunPastHopeEndsAtOneStepWhateverItsRanksAndStops) {
  succeed(1, small + "-x 400 --stop-after 60 -n 0 -v 0 -o good --keep-every 60");
  const std::string flags = "--resume-from good -k constant -l 10 --keep-every 0 --keep 1 ";
  refusal(1, flags + "-n 0 -z 0 -o straight --export model", 1);
  EXPECT_FALSE(fs::exists(folder / "model"));
  EXPECT_EQ(events("straight", "end").at(0)["step"], 161);

  succeed(3, flags + "-n 7 -o run --stop-after 65");  // So far it could be a spike.
  refusal(2, "-o run --resume --stop-after 100", 1);
  EXPECT_TRUE(has(refusal(1, "-o run --resume", 1), "good/checkpoints/step_00000060"));
  EXPECT_EQ(results("run"), results("straight"));
  refusal(1, "-o run --resume", 1);
  EXPECT_EQ(results("run"), results("straight"));
}

// No step's loss shows this, since a loss is from before its update.
TEST_F(Divergence, TheLastUpdateAloneCanRuinAModel) {
  succeed(1, small + "-x 20 --keep 1 -o run --export model");
  const auto good = contents("model");
  for (const char* rate : {"10", "1e30"}) {
    fs::remove_all(folder / "run/checkpoints/step_00000021");
    const Outcome outcome = run(2, cat("-o run --resume -x 21 -k constant --export model -l ", rate));
    EXPECT_EQ(outcome.status, 1);
    EXPECT_TRUE(has(outcome.err, "--resume-from run/checkpoints/step_00000020"));
    EXPECT_EQ(saved_steps("run").at(0), 20);
    EXPECT_TRUE(contents("model") == good);
  }
}

// As the rate decays, the ruined model gets back to knowing which letters are common, and no further.
TEST_F(Divergence, ARunThatComesOnlyPartOfTheWayBackHasNotRecovered) {
  std::string text;
  while (text.size() < 3000) text += "abcd";
  put(folder / "text.txt", text);
  succeed(1, small + "-x 100 -l 0.03 -v 0 --keep 1 -o run --export model");
  const auto good = contents("model");
  EXPECT_EQ(run(1, "-o run --resume -x 200 -l 10 -q 0 -n 10 --export model").status, 1);
  EXPECT_LT(events("run", "step").back()["loss"], 2);
  EXPECT_EQ(saved_steps("run").at(0), 100);
  EXPECT_TRUE(contents("model") == good);
}

TEST_F(Divergence, NotASpikeThatRecovers) {
  succeed(1, small + "-x 400 -k constant -n 1 --keep 1 -v 0 -o run --stop-after 40 --export model");
  const auto before = contents("model");
  EXPECT_TRUE(has(succeed(1, "-o run --resume -l 3 --stop-after 41 --export model"), "withheld"));
  EXPECT_GT(loss_of("run"), guessing + 1);
  EXPECT_TRUE(contents("model") == before);
  EXPECT_EQ(saved_steps("run"), (Steps{40, 41}));
  expect_healthy("--resume -l 0.1 -n 10 -x 140");
}

TEST_F(Divergence, NotALongSpikeAtTheStart) {
  expect_healthy(small + "-x 200 -l 3 -n 10");
  EXPECT_GT(highest_loss("run"), 2 * guessing);
}

TEST_F(Divergence, NotANoisySmallBatch) {
  for (const int steps : {1, 7, 33, 120, 300}) {
    fs::remove_all(folder / "run");
    expect_healthy(cat(small, "-b 1 -t 2 -d 2 -l 0.02 -n 3 -x ", steps, " --seed ", steps));
  }
  EXPECT_GT(highest_loss("run"), guessing + 1);
}

TEST_F(Divergence, NotOverfittingNorWhatFollowsIt) {
  expect_healthy(small + "--width 24 -x 200 -l 0.02 --overfit");
  EXPECT_GT(events("run", "val").back()["loss"], guessing + 1);
  expect_healthy("--resume --overfit=false -x 203 -k constant -l 1e-4");
  EXPECT_GT(events("run", "step").back()["loss"], guessing + 1);
}

TEST_F(Divergence, NotARateOfZeroEvenWhereTheModelIsWorseThanGuessing) {
  put_easy_text("easy.txt", 2000);
  succeed(1, small + "-i easy.txt -x 150 -l 0.05 -n 0 --export narrow");
  expect_healthy("-e narrow -i text.txt -b 1 -d 7 -x 150 -l 0 -n 10");
  EXPECT_GT(events("run", "val").back()["loss"], guessing + 2);
}

TEST_F(Divergence, NotHarderDataOnAResume) {
  put_easy_text("easy.txt", 2000);
  succeed(1, small + "-i easy.txt -x 150 -l 0.05 -o run");
  expect_healthy("--resume -i text.txt -x 280 -k constant -l 1e-5 -n 10", 1);
  EXPECT_GT(events("run", "step").back()["loss"], guessing + 2);
}

// The harder part begins after step 150. The runs end just inside it, or well inside it, with a high or a low rate.
TEST_F(Divergence, NotHarderDataWithinARun) {
  put_easy_text("easy.txt", 150 * 70);
  put(folder / "text.txt", get(folder / "easy.txt") + get(folder / "text.txt") + get(folder / "text.txt"));
  for (const char* flags :
       {"-x 151", "-x 155", "-x 151 -k constant", "-x 154 -k constant", "-x 240 -k constant", "-x 180 -q 0"}) {
    fs::remove_all(folder / "run");
    expect_healthy(cat(small, "--no-shuffle -v 0 -l 0.05 -n 5 ", flags));
    EXPECT_GT(highest_loss("run"), guessing + 2) << flags;
  }
}

}  // namespace
