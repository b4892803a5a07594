// What an export may replace, and what it may not.
#include <csignal>

#include "dev/tests/process/process.h"

namespace {

using Exports = ProcessTest;

TEST_F(Exports, AnUnfinishedRunLeavesAnotherRunsAlone) {
  const std::string flags = small + "-x 6 --export model ";
  succeed(1, flags + "-o first");
  const auto finished = contents("model");
  // It even has the same flags.
  EXPECT_TRUE(has(succeed(2, flags + "-o second --stop-after 2"), "The export was withheld"));
  EXPECT_TRUE(has(succeed(1, "-o second --resume --stop-after 3 --export model"), "The export was withheld"));
  EXPECT_TRUE(has(succeed(1, "--resume-from first -x 9 --stop-after 7 --export model"), "The export was withheld"));
  for (const char* source : {"-e second -n 0", "-o second --resume"})
    EXPECT_TRUE(has(refusal(2, cat(source, " -x 0 --export model")), "this run is unfinished"));
  EXPECT_TRUE(contents("model") == finished);
  EXPECT_EQ(listing("model").size(), finished.size());

  // Nor does it get there by way of another export.
  succeed(1, "-e second -x 0 -n 0 --export halfway");
  refusal(1, "-e halfway -x 0 -n 0 --export model");

  succeed(1, "-o second --resume -l 0.01 --export model");
  EXPECT_FALSE(contents("model") == finished);
}

TEST_F(Exports, ARunReplacesItsOwnWithALaterOne) {
  std::string last;
  for (const std::string& flags :
       {small + "-x 6 --keep 0 -o run --stop-after 2", std::string("-o run --resume --stop-after 4"),
        std::string("-o run --resume"), std::string("-o run --resume -x 12 --stop-after 8")}) {
    EXPECT_TRUE(has(succeed(1, flags + " --export model"), "Exported to model."));
    EXPECT_NE(std::exchange(last, get(folder / "model/model.safetensors")), get(folder / "model/model.safetensors"));
  }
  succeed(1, "-o run --resume --stop-after 9");
  succeed(1, "-e run -x 0 -n 0 --export model");
  EXPECT_NE(get(folder / "model/model.safetensors"), last);
  EXPECT_TRUE(has(refusal(1, "-e run/checkpoints/step_00000002 -x 0 -n 0 --export model"), "later than step 2"));
}

TEST_F(Exports, TwoRunsCannotShareOne) {
  start(1, small + "-x 99999999 -n 0 -v 0 -o run --export model");
  ASSERT_TRUE(wait_for_step("run", 1));
  const std::string second = cat("cd ", folder, " && ", variable("LAUNCH"), " -np 2 \"$TRAIN_GPT\" ", small,
                                 "-x 1 -o other --export ./model/ > /dev/null 2> second < /dev/null");
  // NOLINTNEXTLINE(bugprone-command-processor): the harness runs one job at a time.
  EXPECT_EQ(WEXITSTATUS(std::system(second.c_str())), 2);
  EXPECT_TRUE(has(get(folder / "second"), "the --export of another train_gpt"));
  EXPECT_FALSE(fs::exists(folder / "other"));

  send_signal(pid_of(0), SIGKILL);
  finish();
  succeed(1, small + "-x 1 --export model");
}

TEST_F(Exports, FilesThatSomeoneHasChangedAreTheirs) {
  const std::string flags = small + "-x 1 -n 0 --export model";
  succeed(1, flags);
  const auto ours = contents("model");
  for (const auto& [name, bytes] : ours) {
    std::string changed = bytes;
    if (name == "config.json") {
      changed.insert(1, R"("transformers_version": "5.0.0",)");  // transformers passes on all of our keys.
    } else {
      changed.back() ^= 1;
    }
    put(folder / "model" / name, changed);
    EXPECT_TRUE(has(refusal(2, flags + " --seed 1"), name));
    EXPECT_EQ(get(folder / "model" / name), changed);
    put(folder / "model" / name, bytes);
  }
  fs::rename(folder / "model", folder / "old");
  fs::copy(folder / "old", folder / "model");
  succeed(1, flags + " --seed 1");
  EXPECT_FALSE(contents("model") == ours);
}

TEST_F(Exports, AChangeDuringTheRunCostsNeitherModel) {
  for (const bool saves : {true, false}) {
    const std::string out = saves ? "saving" : "unsaved";
    start(1, cat(small, "-x 99999999 -v 0 -n ", saves ? 1000 : 0, " -o ", out, " --export model"));
    ASSERT_TRUE(wait_for_step(out, 1));
    put(folder / "model/model.safetensors", "Mine.");
    send_signal(pid_of(0), SIGTERM);
    const Outcome outcome = finish();
    EXPECT_EQ(outcome.status, 1);
    EXPECT_EQ(listing("model"), std::vector<std::string>{"model.safetensors"});
    EXPECT_EQ(get(folder / "model/model.safetensors"), "Mine.");
    EXPECT_TRUE(std::isfinite(loss_of(saves ? out : out + "/" + listing(out).at(1))));
    fs::remove_all(folder / "model");
  }
}

TEST_F(Exports, ARunsFolderThatIsAlsoAnOlderExportIsAmbiguous) {
  succeed(1, small + "-x 2 -o run --export run --export-type bf16");
  succeed(1, "-e run -x 0 -n 0");
  succeed(1, "-o run --resume -x 4");
  EXPECT_TRUE(has(refusal(2, "-e run -x 0 -n 0"), "ambiguous"));
  succeed(1, "-e run/checkpoints/step_00000004 -x 0 -n 0");
}

TEST_F(Exports, ASizeIsNoPath) {
  const std::string flags = small + "-e tiny -x 2 -o run --export tiny ";
  succeed(1, flags + "--stop-after 1");
  EXPECT_TRUE(has(succeed(1, flags + "--resume"), "Exported to tiny."));
}

// Learning the text makes this other one less likely at every step.
TEST_F(Exports, TheBestStepMayTakeThePlaceOfTheLast) {
  std::string other;
  while (other.size() < 200) other += "0123456789";
  put(folder / "other.txt", other);
  const std::string flags = small + "-x 12 -v 4 -l 0.02 --keep 1 -j other.txt --export-best ";
  EXPECT_TRUE(has(succeed(2, flags + "-o run --export model"), "step_00000004 has the lowest validation loss"));
  EXPECT_EQ(saved_steps("run"), (std::vector<i64>{4, 12}));
  succeed(1, "-e run/checkpoints/step_00000004 -x 0 -n 0 --export wanted");
  EXPECT_TRUE(get(folder / "model/model.safetensors") == get(folder / "wanted/model.safetensors"));

  const auto best = contents("model");
  succeed(1, "-o run --resume -x 20 --stop-after 13 --export-best --export model");
  EXPECT_TRUE(has(refusal(1, flags + "--seed 1 -o worse --export model", 1), "better than its start"));
  refusal(1, "-o worse --resume -x 16 -l 0.001 --val-batches 2 --export-best --export model", 1);
  EXPECT_TRUE(contents("model") == best);

  std::fstream(folder / "run/checkpoints/step_00000004/rank_00000.safetensors").seekp(-4, std::ios::end) << "lost";
  const Outcome outcome = run(2, "-o run --resume -x 13 --export-best --export model");
  EXPECT_EQ(outcome.status, 0);
  EXPECT_TRUE(has(outcome.err, "the best checkpoint is damaged"));
  EXPECT_FALSE(contents("model") == best);
}

// dev/tests/data has what each release wrote: a run of 6 steps that was stopped after 3, and its export.
class OlderReleases : public ProcessTest, public testing::WithParamInterface<const char*> {
 protected:
  void SetUp() override { fs::copy(fs::path("dev/tests/data") / GetParam(), folder, fs::copy_options::recursive); }
};
INSTANTIATE_TEST_SUITE_P(Exports, OlderReleases, testing::Values("first_release", "second_release"));
// Those two recorded no checksums in their exports. These tests hold for every release.
class Releases : public OlderReleases {};
INSTANTIATE_TEST_SUITE_P(Exports, Releases, testing::Values("first_release", "second_release", "third_release"));

TEST_P(Releases, CheckpointsAndExportsOpenWhole) {
  const Json hash = events("run", "end").at(0)["weights_hash"];
  for (const char* model : {"run", "model"}) {
    succeed(3, cat("-e ", model, " -x 0 -n 0 -o opened"));
    EXPECT_EQ(events("opened", "end").at(0)["weights_hash"], hash);
  }
}

TEST_P(Releases, ARunKeepsTheWindowsThatItScored) {
  EXPECT_TRUE(has(succeed(2, "-o run --resume -v 1 --val-batches 1"), "tokens, from the start"));
}

TEST_P(Releases, ARunResumesWithItsTenthAndReplacesItsOwnExport) {
  const auto old = contents("model");
  EXPECT_TRUE(has(succeed(3, "-o run --resume -v 0 --stop-after 4 --export model"), "Exported to model."));
  EXPECT_FALSE(contents("model") == old);
  succeed(1, "-o run --resume --export model");
  EXPECT_NEAR(events("run", "step").back()["loss"], 4.269129, 1e-5);  // The release itself went on to this.
}

TEST_P(OlderReleases, AnyOtherRunIsToldWhatToDo) {
  const auto old = contents("model");
  succeed(1, small + "-x 2 --stop-after 1 -o other");
  refusal(1, "-o other --resume --export model");
  refusal(1, "--resume-from run --export model");
  const std::string error = refusal(2, small + "-x 1 --export model");
  EXPECT_TRUE(contents("model") == old);
  EXPECT_EQ(shell(error.substr(error.find("rm -- "))).status, 0);
  succeed(1, small + "-x 1 --export model");
}

TEST_P(Releases, AnExportThatWasChangedIsNoLongerTheRunsOwn) {
  std::string weights = get(folder / "model/model.safetensors");
  weights[weights.size() - 2] ^= 64;
  put(folder / "model/model.safetensors", weights);
  refusal(1, "-o run --resume --export model");
  EXPECT_EQ(get(folder / "model/model.safetensors"), weights);
}

TEST_P(Releases, ARunThatNeverSavedStartsAgainWithItsOwnSettings) {
  fs::remove_all(folder / "run/checkpoints");
  succeed(1, "-o run --resume -v 0");
  EXPECT_NEAR(events("run", "step").back()["loss"], 4.269129, 1e-5);
}

TEST_P(Releases, TheBestCheckpointIsKnownFromTheMetrics) {
  std::ofstream(folder / "run/metrics.jsonl", std::ios::app) << R"({"event":"val","step":3,"loss":1.0})"
                                                             << "\n";
  EXPECT_TRUE(has(succeed(1, "-o run --resume --keep 1"), "step_00000003 has the lowest validation loss"));
  EXPECT_EQ(saved_steps("run"), (std::vector<i64>{3, 6}));
}

TEST_P(Releases, ACheckpointOutlivesADivergenceAfterIt) {
  EXPECT_TRUE(has(refusal(1, "-o run --resume -l 30 -n 1 --keep 1", 1), "step_00000003"));
  EXPECT_EQ(saved_steps("run"), (std::vector<i64>{3, 6}));
}

}  // namespace
