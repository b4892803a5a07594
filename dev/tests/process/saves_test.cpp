// Saves in the background. The writer is held at a gate for as long as a test needs, so no test depends on a race.
#include <csignal>

#include "dev/tests/process/process.h"
#include "src/checkpoint/checkpoint.h"

namespace {

using Steps = std::vector<i64>;
const std::string quiet = small + "-v 0 -g 0 ";

class Saves : public ProcessTest {
 protected:
  // Starts a job in the folder `run`, and returns once a writer stands before a write to a path with `part` in it.
  bool start_and_hold(int ranks, const std::string& flags, const std::string& part, const std::string& faults = "") {
    fs::remove(folder / "held");
    put(folder / "hold", "");
    start(ranks, flags + " -o run", fault(cat("FAULT_HOLD=", part, " ", faults)));
    return eventually([&] { return fs::exists(folder / "held"); });
  }
  Outcome release_and_finish() {
    fs::remove(folder / "hold");
    return finish();
  }
  bool wait_until_said(const std::string& text) {
    return eventually([&] { return occurrences(get(folder / "stdout"), text) > 0; });
  }

  // Makes `run` and `paused` two copies of one run, since a manifest has the name that its run drew.
  void begin_twice(const std::string& flags) {
    for (const char* out : {"run", "paused"}) fs::remove_all(folder / out);
    succeed(1, flags + " --stop-after 1 -o run");
    fs::copy(folder / "run", folder / "paused", fs::copy_options::recursive);
  }
  void expect_the_files_of_pausing_saves() {
    EXPECT_EQ(results("run"), results("paused"));
    ASSERT_EQ(listing("run/checkpoints"), listing("paused/checkpoints"));
    for (const std::string& name : listing("run/checkpoints"))
      EXPECT_TRUE(contents("run/checkpoints/" + name) == contents("paused/checkpoints/" + name)) << name;
  }
  Steps logged_steps() const {
    Steps steps;
    for (const Json& event : events("run", "checkpoint")) steps.push_back(event["step"]);
    return steps;
  }
};

TEST_F(Saves, AWriterThatIsManyStepsBehindWritesTheFilesOfAPausingSave) {
  for (const auto& [precision, stage] : {std::pair{"fp32", 0}, {"bf16", 3}, {"bf16-lean", 2}}) {
    begin_twice(cat(quiet, "-x 35 -n 10 --keep-every 10 --precision ", precision));
    const std::string resume = cat("--resume -z ", stage);
    EXPECT_FALSE(has(succeed(2, resume + " --pause-to-save -o paused"), "in the background"));

    ASSERT_TRUE(start_and_hold(2, resume, "step_00000010/rank_"));
    ASSERT_TRUE(wait_until_said("The disk is the limit"));
    EXPECT_EQ(events("run", "step").back()["step"], 20);
    EXPECT_EQ(listing("run/checkpoints"), (std::vector<std::string>{"step_00000001", "tmp_step_00000010"}));
    EXPECT_EQ(release_and_finish().status, 0);
    expect_the_files_of_pausing_saves();
    EXPECT_EQ(logged_steps(), (Steps{1, 10, 20, 30, 35}));
    const Json held = events("run", "checkpoint").at(1);
    EXPECT_LT(held["paused_seconds"], held["seconds"]);
  }
}

// At this rate the loss leaps about, so a good step does not always leave sound weights.
TEST_F(Saves, TheWeightsOfATroubledRunAreJudgedAsAPausingSaveJudgesThem) {
  begin_twice(quiet + "-x 60 --warmup 60 -l 3 -n 1 --keep-every 1");
  const Outcome paused = run(2, "--resume --stop-after 20 --pause-to-save -o paused");
  EXPECT_EQ(run(2, "--resume --stop-after 20 -o run").status, paused.status);
  expect_the_files_of_pausing_saves();
  const auto failed_the_test_after_a_good_step = [&](i64 step) {
    const Json manifest = Json::parse(get(checkpoint_folder(folder / "run", step) / "manifest.json"));
    return manifest["losses"]["bad_steps"] == 0 && manifest["standing"]["health"] != "sound";
  };
  EXPECT_TRUE(std::ranges::any_of(saved_steps("run"), failed_the_test_after_a_good_step));
}

// The sample at step 5 is endless, so nothing but the sample's own passes can move the save of step 4 along.
TEST_F(Saves, ACheckpointCountsOnceEveryShardIsWrittenAndOnlyThenReplacesTheLast) {
  ASSERT_TRUE(start_and_hold(2, quiet + "-x 9 -n 2 --keep 1 -s 5 -g 10000000", "step_00000004/rank_00001"));
  ASSERT_TRUE(wait_for_step("run", 5));
  EXPECT_EQ(saved_steps("run"), Steps{2});
  fs::remove(folder / "hold");
  EXPECT_TRUE(eventually([&] { return saved_steps("run") == Steps{4}; }));
  send_signal(pid_of(0), SIGTERM);
  EXPECT_EQ(finish().status, 0);
}

TEST_F(Saves, TheMainThreadLeavesTheDiskToTheWriterWhichSyncsTheMetricsFirst) {
  succeed(1, quiet + "-x 9 -n 2 --keep 1 -o run", fault("FAULT_LOG=calls"));
  const std::string all = get(folder / "calls");
  std::istringstream calls(all.substr(all.find("other ")));
  bool metrics_are_synced = false;
  int commits = 0;
  for (std::string line; std::getline(calls, line);) {
    EXPECT_FALSE(line.starts_with("main ") && occurrences(line, "run/") > 0) << line;
    if (line.starts_with("other sync") && line.ends_with("metrics.jsonl")) metrics_are_synced = true;
    if (!line.starts_with("other rename run/checkpoints/tmp_") || line.ends_with(".tmp")) continue;
    EXPECT_TRUE(std::exchange(metrics_are_synced, false)) << line;
    ++commits;
  }
  EXPECT_GE(commits, 4);
  EXPECT_TRUE(has(all, "other remove"));
}

TEST_F(Saves, ThatTheDiskIsTheLimitIsSaidOnce) {
  EXPECT_EQ(occurrences(succeed(2, quiet + "-x 5 -n 1", fault("FAULT_SLOW=60")), "The disk is the limit"), 1);
}

TEST_F(Saves, TheLastSaveWaitsForOneInFlight) {
  const std::string flags = quiet + "-x 7 -n 4 --keep 0";
  ASSERT_TRUE(start_and_hold(2, flags, "step_00000004/rank_00001"));
  ASSERT_TRUE(wait_for_step("run", 7));
  EXPECT_EQ(release_and_finish().status, 0);
  EXPECT_EQ(saved_steps("run"), (Steps{4, 7}));
  EXPECT_EQ(logged_steps(), (Steps{4, 7}));
  succeed(1, flags + " -o straight");
  EXPECT_EQ(results("run"), results("straight"));
}

// The signal finds the run waiting for the disk, with the save of step 8 due.
TEST_F(Saves, SoDoesTheSaveAfterASignal) {
  ASSERT_TRUE(start_and_hold(2, quiet + "-x 20 -n 4", "step_00000004/rank_00000"));
  ASSERT_TRUE(wait_until_said("The disk is the limit"));
  send_signal(pid_of(1), SIGTERM);
  EXPECT_TRUE(has(release_and_finish().out, "Stopped and saved"));
  EXPECT_EQ(logged_steps(), (Steps{4, 8, 9}));
  succeed(1, "-o run --resume");
  succeed(1, quiet + "-x 20 -o straight");
  EXPECT_EQ(results("run"), results("straight"));
}

TEST_F(Saves, IfTheLastSaveFailsTheOneBeforeIsWhole) {
  ASSERT_TRUE(start_and_hold(2, quiet + "-x 7 -n 4", "step_00000004/rank_00001", "FAULT_FULL=step_00000007"));
  ASSERT_TRUE(wait_for_step("run", 7));
  const Outcome outcome = release_and_finish();
  EXPECT_EQ(outcome.status, 1);
  EXPECT_EQ(occurrences(outcome.err, "step 7 was not saved"), 1) << outcome.err;
  EXPECT_TRUE(has(succeed(1, "-o run --resume"), "step_00000004"));
  succeed(1, quiet + "-x 7 -o straight");
  EXPECT_EQ(results("run"), results("straight"));
}

// Step 9 has been read when the file is cut, so step 10 fails, while the slow save of step 8 is in flight.
TEST_F(Saves, AnErrorWaitsForTheWriter) {
  put(folder / "data.bin", token_file(std::vector<std::uint16_t>(4000, 7)));
  ASSERT_TRUE(
      start_and_hold(2, quiet + "-i data.bin -x 50 -n 4", "step_00000004/rank_", "FAULT_SLOW=600 FAULT_PATH=8/rank_"));
  ASSERT_TRUE(wait_for_step("run", 8));
  fs::resize_file(folder / "data.bin", 1024);
  const Outcome outcome = release_and_finish();
  EXPECT_EQ(outcome.status, 1) << outcome.err;
  EXPECT_EQ(saved_steps("run"), (Steps{8, 9}));
}

TEST_F(Saves, AWriterThatHangsEndsTheJobAfterTheTimeout) {
  for (const auto& [ranks, part] : {std::pair{1, "step_00000004/manifest"}, {2, "step_00000004/rank_00001"}}) {
    fs::remove_all(folder / "run");
    ASSERT_TRUE(start_and_hold(ranks, quiet + "-x 1000000 -n 2 --timeout 2", part));
    const Outcome outcome = finish();
    EXPECT_EQ(outcome.status, 1);
    EXPECT_TRUE(has(outcome.err, cat("rank ", ranks - 1, " waited more than 2 s (--timeout) for the disk of run")));
    EXPECT_EQ(saved_steps("run"), Steps{2});
  }
}

// The commit has many slow syncs, for the manifest and the tokenizer's files. Rank 1 waits through all of them.
TEST_F(Saves, ASlowWriterThatMakesProgressDoesNot) {
  prepare("data", "word");
  for (const char* name : {"merges.txt", "tokenizer_config.json", "generation_config.json"})
    put(folder / "data" / name, "{}");
  succeed(2, small_on_tokens + "-x 1 -g 0 --timeout 2 -o run", fault("FAULT_SLOW=250"));
  EXPECT_GT(events("run", "checkpoint").at(0)["seconds"], 2);
}

TEST_F(Saves, WithoutRoomForTheCopySavesPauseAndTheRunSaysSo) {
  const std::string flags = quiet + "-x 5 -n 2 ";
  const Json plan = Json::parse(succeed(1, flags + "--plan --json --ranks 2"));
  const i64 total = plan["bytes_per_rank"]["total"], copy = plan["save_copy_bytes"];
  const std::string roomy = succeed(2, cat(flags, "-o roomy --memory-limit ", total + copy));
  EXPECT_TRUE(has(roomy, cat("in the background, from a copy of ", in_bytes(copy), " a rank")));
  EXPECT_FALSE(has(roomy, "will pause"));

  // Rank 1 has less to save than rank 0, and so has room. All ranks must still do alike.
  EXPECT_EQ(occurrences(succeed(2, cat(flags, "-o run --memory-limit ", total + copy - 1)), "Saves will pause"), 1);
  EXPECT_EQ(results("run"), results("roomy"));
  EXPECT_EQ(logged_steps(), (Steps{2, 4, 5}));
  for (const Json& event : events("run", "checkpoint")) EXPECT_GE(event["paused_seconds"], event["seconds"]);
}

TEST_F(Saves, AJobWhoseOnlySaveIsItsLastKeepsNoCopy) {
  const auto copy_bytes = [&](const std::string& flags) {
    return Json::parse(succeed(1, cat(quiet, "--plan --json ", flags)))["save_copy_bytes"];
  };
  EXPECT_EQ(copy_bytes("-x 100"), 0);
  EXPECT_GT(copy_bytes("-x 101"), 0);
  EXPECT_GT(copy_bytes("-x 9 -n 0 --keep-every 8"), 0);
  EXPECT_FALSE(has(succeed(1, quiet + "-x 9 -n 4 --stop-after 4 -o run"), "in the background"));
  EXPECT_FALSE(has(succeed(1, "-o run --resume --stop-after 8"), "in the background"));
}

TEST_F(Saves, AResumeKeepsTheEventOfItsCheckpoint) {
  succeed(1, quiet + "-x 9 -n 0 --keep-every 4 --stop-after 7 -o run");
  succeed(1, "-o run --resume");
  EXPECT_EQ(logged_steps(), (Steps{4, 8}));
  EXPECT_EQ(events("run", "step").size(), 9U);
}

}  // namespace
