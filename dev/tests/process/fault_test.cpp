// What goes wrong during a run: signals, dead and frozen ranks, full disks, bad data, numbers that are not finite.
#include <gtest/gtest-spi.h>

#include <csignal>
#include <thread>

#include "dev/tests/process/process.h"

namespace {

using Fault = ProcessTest;
const std::string endless = small + "-x 1000000 -v 0 " + (saves_are_slowed() ? "-n 2 --keep 1 " : "-n 1000000 ");
// With slowed saves, one is in flight from this step on.
const i64 under_way = saves_are_slowed() ? 3 : 1;

// Signal 0 only asks whether a process is there, so this test harms nothing when it fails.
TEST_F(Fault, ATestSignalsNoProcessThatItDidNotStart) {
  for (const pid_t pid : {pid_of(0), launcher()}) {
    bool sent = true;
    EXPECT_NONFATAL_FAILURE(sent = send_signal(pid, 0), "no process to signal");
    EXPECT_FALSE(sent);
  }
}

TEST_F(Fault, ASignalAtOneRankSavesAndStopsAll) {
  i64 step = 0;
  for (const auto& [rank, number] : {std::pair{0, SIGINT}, {2, SIGTERM}, {1, SIGUSR1}, {0, SIGHUP}}) {
    start(3, endless + "-o run --resume -z 2");
    ASSERT_TRUE(wait_for_step("run", step + under_way));
    send_signal(pid_of(rank), number);
    const Outcome outcome = finish();
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_TRUE(has(outcome.out, "--out run --resume --stage 2"));
    step = events("run", "end").at(0)["step"];
    EXPECT_EQ(std::stoi(listing("run/checkpoints").back().substr(5)), step);
  }
  succeed(1, cat(endless, "-o straight --stop-after ", step));
  EXPECT_EQ(results("run"), results("straight"));
}

// At this width most of them arrive in the middle of a kernel.
TEST_F(Fault, SignalsDuringMatmulsChangeNoBit) {
  const std::string flags = "--layers 1 --width 256 -d 2048 -x 1000 -v 0 -g 0 -n 0 --threads 1 ";
  start(1, flags + "-o run");
  ASSERT_TRUE(wait_for_step("run", 1));
  for (int i = 0; i < 100; ++i) {
    send_signal(pid_of(0), SIGTERM);
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  ASSERT_EQ(finish().status, 0);
  succeed(1, cat(flags, "-o straight --stop-after ", events("run", "end").at(0)["step"]));
  EXPECT_EQ(results("run"), results("straight"));
}

TEST_F(Fault, SIGUSR1ThroughTheLauncher) {
  start(2, endless + "-o run");
  ASSERT_TRUE(wait_for_step("run", under_way));
  send_signal(launcher(), SIGUSR1);
  EXPECT_EQ(finish().status, 0);
  EXPECT_EQ(listing("run/checkpoints").size(), 1U);
}

TEST_F(Fault, UnderNohupAHangUpChangesNothing) {
  start(1, endless + "-o run", "trap '' HUP");
  ASSERT_TRUE(wait_for_step("run", 1));
  send_signal(pid_of(0), SIGHUP);
  EXPECT_TRUE(wait_for_step("run", occurrences(get(folder / "run/metrics.jsonl"), "\n") + 20));
}

TEST_F(Fault, ASignalWhileTheLibrariesLoadIsHeld) {
  EXPECT_TRUE(has(succeed(2, endless + "-o run", "export LD_PRELOAD=$FAULTS FAULT_EARLY=1"), "Stopped and saved"));
  EXPECT_EQ(listing("run/checkpoints"), std::vector<std::string>{"step_00000001"});
}

// The reader leaves after the first step's line, which is a second before the next line is due.
TEST_F(Fault, AClosedPipeLosesNoStep) {
  const std::string program = shell_word(variable("TRAIN_GPT")), reader = " | grep -m 1 -q '^step 1/'";
  shell(cat(variable("LAUNCH"), " -np 2 ", program, " ", endless, "-o launched", reader));
  ASSERT_EQ(events("launched", "end").size(), 1U);
  EXPECT_EQ(std::stoi(listing("launched/checkpoints").at(0).substr(5)), events("launched", "step").back()["step"]);

  shell(cat(program, " ", endless, "--stop-after 300 -o alone", reader));
  EXPECT_EQ(events("alone", "end").at(0)["step"], 300);
}

TEST_F(Fault, TheLastSaveComesBeforeALongSampleWhichASignalEnds) {
  start(2, small + "-x 2 -g 10000000 -o run");
  ASSERT_TRUE(eventually([&] { return fs::exists(folder / "run/checkpoints/step_00000002"); }));
  send_signal(pid_of(1), SIGTERM);
  EXPECT_EQ(finish().status, 0);
  EXPECT_EQ(events("run", "end").at(0)["step"], 2);
}

std::string hang_in(const char* call) { return cat("export LD_PRELOAD=$FAULTS FAULT_HANG=", call); }

TEST_F(Fault, ARankThatNeverJoinsEndsTheJob) {
  const Outcome outcome = run(2, small + "--timeout 1", "[ $RANK = 0 ] || exec sleep 100");
  EXPECT_NE(outcome.status, 0);
  EXPECT_TRUE(has(outcome.err, "(--timeout) for MPI to start"));
}

TEST_F(Fault, AHangInMpisShutdownIsNoFailure) {
  if (!has(shell(variable("LAUNCH") + " --version").out, "HYDRA")) GTEST_SKIP() << "Only MPICH can be told so.";
  succeed(2, small + "-x 1", "[ $RANK = 0 ] || " + hang_in("MPI_Finalize"));
}

TEST_F(Fault, AHangInMpisAbortStillEndsTheJob) {
  start(2, endless + "-o run --timeout 2", hang_in("MPI_Abort"));
  ASSERT_TRUE(wait_for_step("run", 1));
  send_signal(pid_of(1), SIGSTOP);
  EXPECT_TRUE(has(finish().err, "(--timeout) at step"));
}

TEST_F(Fault, ADeadRankEndsTheJob) {
  start(3, endless + "-o run");
  ASSERT_TRUE(wait_for_step("run", under_way));
  send_signal(pid_of(1), SIGKILL);
  EXPECT_NE(finish().status, 0);
}

TEST_F(Fault, AFrozenRankEndsTheJobAfterTheTimeout) {
  start(2, endless + "-o run --timeout 3");
  ASSERT_TRUE(wait_for_step("run", 1));
  send_signal(pid_of(1), SIGSTOP);
  const Outcome outcome = finish();
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(has(outcome.err, "waited more than 3 s (--timeout) at step "));
  EXPECT_TRUE(has(outcome.err, "all-"));
}

// A scheduler suspends a job's ranks one after another, so some are already waiting for the others.
TEST_F(Fault, TimeForWhichARankWasSuspendedIsNoTimeout) {
  start(2, endless + "-o run --timeout 3");
  ASSERT_TRUE(wait_for_step("run", 1));
  for (const int rank : {0, 1}) {
    send_signal(pid_of(rank), SIGSTOP);
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
  std::this_thread::sleep_for(std::chrono::seconds(3));
  for (const int rank : {1, 0}) {
    send_signal(pid_of(rank), SIGCONT);
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
  send_signal(pid_of(0), SIGTERM);
  const Outcome outcome = finish();
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(saved_steps("run").size(), 1U);
}

// The file is sparse, and a validation on all of it would take hours.
TEST_F(Fault, ASignalCutsAValidationShortAndTheResumeMakesUpForIt) {
  prepare("data", "word");
  constexpr int count = 2'000'000'000;
  std::string header = token_file({});
  std::memcpy(&header[8], &count, sizeof count);
  put(folder / "data/val.bin", header);
  fs::resize_file(folder / "data/val.bin", 1024 + 2 * i64{count});

  const std::string flags = small_on_tokens + "-x 6 -v 4 --val-batches 5 ";
  succeed(1, flags + "-o straight");
  succeed(1, flags + "-o run --stop-after 3");
  start(2, "-o run --resume --val-batches 100000000");
  ASSERT_TRUE(wait_for_step("run", 4));
  send_signal(pid_of(1), SIGTERM);
  EXPECT_EQ(finish().status, 0);
  EXPECT_EQ(saved_steps("run").back(), 4);
  succeed(1, "-o run --resume --val-batches 5");
  EXPECT_EQ(results("run"), results("straight"));
}

std::string full_disk(const std::string& path_part) {
  return "[ $RANK = 1 ] && export LD_PRELOAD=$FAULTS FAULT_FULL=" + path_part;
}

TEST_F(Fault, AFailedSaveIsReportedOnceAndTriedAgain) {
  const Outcome outcome = run(3, small + "-x 6 -n 2 --keep-every 4 -o run", full_disk("step_00000004"));
  EXPECT_EQ(outcome.status, 0);
  EXPECT_EQ(occurrences(outcome.err, "No space left"), 1) << outcome.err;
  EXPECT_EQ(listing("run/checkpoints"), (std::vector<std::string>{"step_00000002", "step_00000006"}));
  succeed(1, small + "-x 6 -n 0 -o straight");
  EXPECT_EQ(results("run"), results("straight"));
}

TEST_F(Fault, AFailedFinalSaveExitsWithOneButStillExports) {
  EXPECT_TRUE(has(refusal(2, small + "-x 4 -n 2 --keep 1 -o run --export model", 1, full_disk("step_00000004")),
                  "step 4 was not saved"));
  EXPECT_TRUE(has(get(folder / "stdout"), "Exported to model."));
  EXPECT_TRUE(fs::exists(folder / "model/model.safetensors"));
  EXPECT_TRUE(has(succeed(1, "-o run --resume"), "step_00000002"));
  succeed(1, small + "-x 4 -n 0 -o straight");
  EXPECT_EQ(results("run"), results("straight"));
}

TEST_F(Fault, ThreeFailedSavesInARowExitWithOneButStillExport) {
  const Outcome outcome = run(2, small + "-x 50 -n 2 -o run --export model", full_disk("rank_"));
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(has(outcome.err, "three failed saves in a row"));
  EXPECT_EQ(events("run", "step").size(), 6U);
  EXPECT_TRUE(has(outcome.out, "Exported to model."));
  succeed(1, small + "-x 50 -n 0 --stop-after 6 --export wanted");
  EXPECT_TRUE(get(folder / "model/model.safetensors") == get(folder / "wanted/model.safetensors"));
}

TEST_F(Fault, ACheckpointFolderThatVanishesIsMadeAgain) {
  start(2, endless + "-o run");
  ASSERT_TRUE(wait_for_step("run", 1));
  fs::remove_all(folder / "run");
  send_signal(pid_of(0), SIGTERM);
  EXPECT_EQ(finish().status, 0);
  EXPECT_EQ(listing("run/checkpoints").size(), 1U);
}

TEST_F(Fault, TheDiskMustHoldTheCheckpoints) {
  EXPECT_TRUE(has(refusal(2, "-x 2000000000 -n 1 --keep 0"), "too little for 2000000000 checkpoints"));
}

TEST_F(Fault, ATokenFileThatGoesBadLosesNoStep) {
  const std::string tokens = token_file(std::vector<std::uint16_t>(4000, 7));
  put(folder / "data.bin", tokens);
  start(3, endless + "-o run -i data.bin");
  ASSERT_TRUE(wait_for_step("run", under_way + 1));
  fs::resize_file(folder / "data.bin", 2000);
  const Outcome outcome = finish();
  EXPECT_EQ(outcome.status, 1);
  EXPECT_EQ(occurrences(outcome.err, "data.bin is cut short"), 1) << outcome.err;

  const i64 step = events("run", "step").back()["step"];
  put(folder / "data.bin", tokens);
  EXPECT_TRUE(has(succeed(2, cat("-o run --resume --stop-after ", step + 1)), cat(step, ".\n")));
  succeed(1, cat(endless, "-o straight -i data.bin --stop-after ", step + 1));
  EXPECT_EQ(results("run"), results("straight"));
}

TEST_F(Fault, StepsThatAreNotFiniteAreSkippedAndThenFatal) {
  const Outcome outcome = run(3, small + "-x 50 -k constant -l 1e30 -o run");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_EQ(occurrences(outcome.err, "update was skipped"), 3) << outcome.err;
  EXPECT_TRUE(has(outcome.err, "three steps in a row"));
  EXPECT_TRUE(events("run", "step").back()["grad_norm"].is_null());
}

TEST_F(Fault, StateThatIsNotFiniteIsNeverSaved) {
  EXPECT_TRUE(has(refusal(2, small + "-x 1 -k constant -l 3e38 -c 3e38 -o run", 1), "not finite"));
  EXPECT_TRUE(listing("run/checkpoints").empty());
}

}  // namespace
