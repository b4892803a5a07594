// Resuming: on other ranks, after damage, and after kills.
#include <csignal>
#include <thread>

#include "dev/tests/process/process.h"
#include "kernels/numerics.h"

namespace {

using Resume = ProcessTest;
using Names = std::vector<std::string>;

TEST_F(Resume, OnAnyRanksAndStageWithTheSameBits) {
  for (const std::string precision : {"fp32", "bf16", "bf16-lean"}) {
    const std::string flags = small + "-x 60 -u 10 -v 7 -s 20 --precision " + precision, out = " -o " + precision;
    succeed(1, flags + " -z 0" + out + "-straight");
    // In the warm-up, then on each side of the end of an epoch.
    EXPECT_TRUE(has(succeed(4, flags + out + " --stop-after 5"), "--resume"));
    succeed(2, out + " --resume -z 0 --stop-after 42");
    succeed(7, flags + out + " --resume -z 1 --stop-after 47");
    EXPECT_FALSE(has(succeed(3, out + " --resume -z 2"), "changed"));
    EXPECT_EQ(results(precision), results(precision + "-straight"));
    succeed(2, out + " --resume");  // A finished run.
    EXPECT_EQ(results(precision), results(precision + "-straight"));
  }
}

TEST_F(Resume, FromAnotherFolderOrFromNothing) {
  succeed(1, small + "-x 6 -o straight");
  put(folder / "run/checkpoints/tmp_step_00000002/rank_00000.safetensors", "left by a crash");
  EXPECT_TRUE(has(succeed(2, small + "-x 6 -n 2 --stop-after 2 -o run --resume -i 'te*.txt'"), "starts afresh"));
  succeed(2, "-o . --resume", "cd run");
  EXPECT_EQ(results("run"), results("straight"));
  EXPECT_EQ(listing("run/checkpoints"), (Names{"step_00000004", "step_00000006"}));
}

TEST_F(Resume, InAFolderThatHasMovedWithItsData) {
  prepare("run [1]/data", "word");
  const std::string flags = small_on_tokens + R"(-x 6 -i 'run \[1]/data/t*.bin' -j 'run [1]/data/val.bin' )";
  succeed(1, flags + "-o straight");
  succeed(1, flags + "-o 'run [1]' --stop-after 1 -n 0");
  fs::rename(folder / "run [1]", folder / "run [2]");
  succeed(2, "-o 'run [2]' --resume -n 9 --stop-after 3");

  // A checkpoint that is copied out by itself still finds the data.
  fs::copy(folder / "run [2]/checkpoints/step_00000003", folder / "alone", fs::copy_options::recursive);
  succeed(1, "--resume-from alone -o branch");
  fs::rename(folder / "run [2]", folder / "moved");
  EXPECT_FALSE(has(succeed(2, "-o moved --resume"), "changed"));
  EXPECT_EQ(results("moved"), results("straight"));
}

TEST_F(Resume, AConstantScheduleWarmsUpOnlyIfAsked) {
  const auto rates = [&](const std::string& out) {
    std::vector<double> all;
    for (const Json& step : events(out, "step")) all.push_back(step["lr"]);
    return all;
  };
  const std::string flags = small + "-x 40 -l 0.5 -v 0 --stop-after 1 ";
  succeed(1, flags + "-k constant -u 4 -o asked");
  succeed(1, "-o asked --resume --stop-after 2");
  EXPECT_EQ(rates("asked"), (std::vector{0.125, 0.25}));

  succeed(1, flags + "-k constant -o plain");
  EXPECT_EQ(events("plain", "start").at(0)["settings"]["warmup"], 0);
  succeed(1, "-o plain --resume -k cosine --stop-after 2");
  succeed(1, "-o plain --resume -k constant --stop-after 3");
  succeed(1, "-o plain --resume -u 8 --stop-after 4");
  EXPECT_EQ(rates("plain"), (std::vector{0.5, 0.25, 0.5, 0.25}));
  succeed(1, "-o plain --resume -k cosine --stop-after 5");
  succeed(1, "-o plain --resume -k constant --stop-after 6");
  succeed(1, "-o plain --resume -u 8 --stop-after 7");
  EXPECT_EQ(rates("plain").back(), 0.4375);
}

TEST_F(Resume, ChangesAreAnnouncedOrRefused) {
  succeed(2, small + "-x 4 -n 1 --keep 0 --pause-to-save -o run");
  EXPECT_EQ(listing("run/checkpoints").size(), 4U);
  const std::string before = get(folder / "run/metrics.jsonl");
  EXPECT_TRUE(has(refusal(2, small + "-o run"), "already holds checkpoints"));
  EXPECT_TRUE(has(refusal(2, "-o run --resume --width 12"), "have --width 9, and this run would have --width 12"));
  EXPECT_TRUE(has(refusal(2, "-o run --resume -e d6"), "shape cannot change"));
  EXPECT_EQ(get(folder / "run/metrics.jsonl"), before);

  put(folder / "text.txt", "New" + get(folder / "text.txt"));
  const std::string out = succeed(2, "-o run --resume -x 6 --lr 0.5 --trust-data");
  for (const char* notice : {"--steps changed", "--lr changed from \"0.003\" to \"0.5\"", "training data has changed"})
    EXPECT_TRUE(has(out, notice));
  EXPECT_EQ(events("run", "step").size(), 6U);
}

TEST_F(Resume, ANewLengthIsExplained) {
  succeed(1, small + "-x 40 -o run");
  EXPECT_TRUE(has(succeed(1, "-o run --resume -x 10"), "already at step 40, past its end at step 10"));
  const Outcome longer = run(1, "-o run --resume -x 120 --stop-after 41");
  EXPECT_TRUE(has(longer.err, "jumps from 3.05e-04 to 2.41e-03"));
  EXPECT_TRUE(has(longer.err, "--schedule constant --lr 3.05e-04"));
  EXPECT_EQ(run(1, "-o run --resume -x 130 --stop-after 42 --schedule constant --lr 3.05e-04").err, "");
}

TEST_F(Resume, MilestonesAreKeptAndBranchesEndOnTheSourcesBits) {
  succeed(2, small + "-x 40 -n 5 --keep 2 --keep-every 15 --pause-to-save -o source");
  const Names kept{"step_00000015", "step_00000030", "step_00000035", "step_00000040"};
  ASSERT_EQ(listing("source/checkpoints"), kept);
  const std::string log = get(folder / "source/metrics.jsonl"),
                    from = "--resume-from source/checkpoints/step_00000015 ";

  succeed(3, from + "-o branch --stop-after 20");
  succeed(1, from + "-o branch --resume -z 0");  // Its own checkpoint now comes first.
  EXPECT_EQ(events("branch", "step").size(), 25U);
  EXPECT_EQ(results("branch").back(), results("source").back());
  EXPECT_TRUE(has(succeed(1, from + "-o changed --lr 0.001"), "--lr changed"));
  EXPECT_EQ(events("changed", "step")[0]["loss"], events("source", "step")[15]["loss"]);
  EXPECT_NE(results("changed").back(), results("source").back());

  EXPECT_TRUE(has(refusal(1, from + "-o source"), "already holds checkpoints"));
  EXPECT_EQ(listing("source/checkpoints"), kept);
  EXPECT_EQ(get(folder / "source/metrics.jsonl"), log);
}

TEST_F(Resume, TwoJobsCannotShareAFolder) {
  start(1, small + "-x 99999999 -n 0 -o run");
  ASSERT_TRUE(wait_for_step("run", 1));
  const std::string second =
      cat("cd ", folder, " && ", variable("LAUNCH"), " -np 2 \"$TRAIN_GPT\" -o run --resume 2> second < /dev/null");
  // NOLINTNEXTLINE(bugprone-command-processor): the harness runs one job at a time.
  EXPECT_EQ(WEXITSTATUS(std::system(second.c_str())), 2);
  EXPECT_TRUE(has(get(folder / "second"), "in use by another train_gpt"));
  EXPECT_TRUE(has(get(folder / "second"), cat("process ", pid_of(0), " on host ")));
}

TEST_F(Resume, ACheckpointAsTheModelConsolidatesTheShards) {
  succeed(3, small + "-x 3 -o run --export direct");
  for (const char* model : {"run/checkpoints/step_00000003", "run"}) {
    succeed(2, cat("-e ", model, " -x 0 -n 0 --export consolidated"));
    EXPECT_TRUE(get(folder / "consolidated/model.safetensors") == get(folder / "direct/model.safetensors"));
  }
}

TEST_F(Resume, FormatVersionOneStillOpens) {
  fs::copy("dev/tests/data/format_1", folder / "run", fs::copy_options::recursive);
  succeed(3, "-o run --resume --stop-after 3");
  EXPECT_EQ(events("run", "end").at(0)["weights_hash"], "9fc09620c3a95bac");
  // The moments and the settings too: this is the loss that the run itself went on to.
  succeed(2, "-o run --resume");
  EXPECT_NEAR(events("run", "step").back()["loss"], 4.2691289, 1e-5);
}

class Damage : public ProcessTest {
 protected:
  void SetUp() override { succeed(3, small + "-x 6 -n 3 --pause-to-save -o good"); }
  fs::path fresh_copy() {
    fs::remove_all(folder / "run");
    fs::copy(folder / "good", folder / "run", fs::copy_options::recursive);
    return folder / "run/checkpoints/step_00000006";
  }
  static void flip(const fs::path& path, double where) {
    std::string bytes = get(path);
    bytes[static_cast<size_t>(where * (std::ssize(bytes) - 1))] ^= 1;
    put(path, bytes);
  }
};

TEST_F(Damage, FallsBackToTheOneBefore) {
  const std::function<void(const fs::path&)> harms[] = {
      [](const fs::path& path) { fs::remove(path); },
      [](const fs::path& path) { fs::resize_file(path, fs::file_size(path) / 2); },
      [](const fs::path& path) { flip(path, 0.97); }};
  for (const char* name : {"rank_00001.safetensors", "manifest.json"}) {
    for (const auto& harm : harms) {
      harm(fresh_copy() / name);
      const std::string out = succeed(2, "-o run --resume");
      EXPECT_TRUE(has(out, cat("step_00000006/", name)));
      EXPECT_TRUE(has(out, "Resuming from run/checkpoints/step_00000003"));
      EXPECT_EQ(results("run"), results("good"));
      EXPECT_EQ(listing("run/checkpoints"), (Names{"damaged_step_00000006", "step_00000003", "step_00000006"}));
    }
  }
}

TEST_F(Damage, AFileThatOneRankCannotSee) {
  fs::create_directories(folder / "elsewhere");
  fs::remove(fresh_copy() / "rank_00001.safetensors");
  fs::rename(folder / "run", folder / "elsewhere/run");
  fresh_copy();
  const std::string error = refusal(2, "-o run --resume -n 0", 2, "[ $RANK = 0 ] || cd elsewhere");
  EXPECT_TRUE(has(error, "cannot see run/checkpoints/step_00000006/rank_00001.safetensors"));
  EXPECT_FALSE(has(error, "damaged"));
  EXPECT_EQ(listing("run/checkpoints"), listing("good/checkpoints"));
}

TEST_F(Damage, NoneWholeDeletesNothing) {
  flip(fresh_copy() / "rank_00002.safetensors", 0);
  flip(folder / "run/checkpoints/step_00000003/rank_00000.safetensors", 1);
  const std::string error = refusal(2, "-o run --resume");
  EXPECT_TRUE(has(error, "step_00000006/rank_00002.safetensors"));
  EXPECT_TRUE(has(error, "step_00000003/rank_00000.safetensors"));
  EXPECT_EQ(listing("run/checkpoints"), listing("good/checkpoints"));
  EXPECT_EQ(results("run"), results("good"));
}

TEST_F(Damage, ANewerFormatIsRefused) {
  put(fresh_copy() / "manifest.json", R"({"format_version": 4})");
  EXPECT_TRUE(has(refusal(2, "-o run --resume"), "format version 4"));
}

// The job is killed before the first, then the second, ... of the calls that make up its second save and
// the removal of its first. When saves are slowed, the job trains on meanwhile.
TEST_F(Resume, AfterAKillInEveryPhaseOfASave) {
  const std::string flags = small + "-x 4 -n 1 --keep 1 -v 0 -g 0 ";
  succeed(1, flags + "-o straight");
  succeed(2, flags + "--stop-after 1 -o first");
  const std::string resume = saves_are_slowed() ? "-o run --resume" : "-o run --resume --stop-after 2";
  int kills = 0;
  for (;; ++kills) {
    fs::remove_all(folder / "run");
    fs::copy(folder / "first", folder / "run", fs::copy_options::recursive);
    const Outcome outcome = run(2, resume, cat("export LD_PRELOAD=$FAULTS FAULT_KILL=", kills + 1));
    if (outcome.status == 0 || fs::exists(folder / "run/checkpoints/tmp_step_00000003")) break;
    const std::string out = succeed(1, "-o run --resume");
    EXPECT_TRUE(has(out, "Resuming from"));
    EXPECT_FALSE(has(out, "damaged"));
    EXPECT_EQ(results("run"), results("straight"));
    EXPECT_EQ(listing("run/checkpoints"), Names{"step_00000004"});
    ASSERT_LT(kills, 50);
  }
  EXPECT_GE(kills, 8);
}

// KILLS sets how many.
TEST_F(Resume, AfterKillsAtRandomMoments) {
  const int wanted = std::getenv("KILLS") ? std::stoi(variable("KILLS")) : 6;
  const std::string flags = cat(small, "-x 1000000 -v 5 ");
  const auto last_step = [&] { return occurrences(get(folder / "run/metrics.jsonl"), "\"event\":\"step\""); };
  for (int kills = 0; kills < wanted; ++kills) {
    const Random random = Random{11}.at(kills);
    const int ranks = 1 + static_cast<int>(random.at(0).bits % 4);
    const i64 next = last_step() + 1;
    start(ranks, cat(flags, "-n 1 --keep 1 -o run --resume -z ", random.at(1).bits % 4));
    ASSERT_TRUE(wait_for_step("run", next)) << finish().err;
    std::this_thread::sleep_for(std::chrono::microseconds(random.at(2).bits % 30'000));
    ASSERT_TRUE(send_signal(pid_of(static_cast<int>(random.at(3).bits % ranks)), SIGKILL));
    const Outcome outcome = finish();
    ASSERT_NE(outcome.status, 0);
    ASSERT_FALSE(has(outcome.out, "damaged"));
  }
  const std::string stop = cat("--stop-after ", last_step() + 3);
  succeed(2, flags + "-o run --resume " + stop);
  succeed(1, flags + "-o straight -z 0 " + stop);
  EXPECT_EQ(results("run"), results("straight"));
}

}  // namespace
