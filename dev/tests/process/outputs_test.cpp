// A run destroys nothing that it did not write, and an export is whole or absent.
#include <csignal>

#include "dev/tests/process/process.h"

namespace {

class Outputs : public ProcessTest {
 protected:
  const std::string brief = small + "-x 1 -n 0 -v 0 -g 0 ";
};

TEST_F(Outputs, AnExportSparesOtherPeoplesFiles) {
  for (const std::string name : {"config.json", "merges.txt", "model.safetensors"}) {
    put(folder / "mine" / name, "{}");
    EXPECT_TRUE(has(refusal(2, brief + "--export mine"), name));
    EXPECT_EQ(contents("mine"), (std::map<std::string, std::string>{{name, "{}"}}));
    fs::remove(folder / "mine" / name);
  }
  put(folder / "mine/README.md", "Mine.");
  succeed(1, brief + "--export mine");
  const std::string first = get(folder / "mine/model.safetensors");
  succeed(1, brief + "--export mine --seed 1");
  EXPECT_NE(get(folder / "mine/model.safetensors"), first);
  EXPECT_EQ(get(folder / "mine/README.md"), "Mine.");

  put(folder / "mine/merges.txt", "Added later.");
  EXPECT_TRUE(has(refusal(1, brief + "--export mine"), "merges.txt"));
}

TEST_F(Outputs, NoOutputMayBeAnInputOrAnotherOutput) {
  const std::string text = get(folder / "text.txt");
  succeed(1, brief + "-n 1 -o first --export model --trace old.json");
  fs::create_symlink("text.txt", folder / "link");
  fs::create_hard_link(folder / "text.txt", folder / "hard");
  put(folder / "notes.txt", "Mine.");
  for (const char* flags :
       {"--trace text.txt", "--trace link", "--trace hard", "--trace notes.txt", "-o run --trace run/metrics.jsonl",
        "-e model --trace model/config.json", "--export new --trace new/config.json",
        "--export first/checkpoints/step_00000001", "-i first/metrics.jsonl -o first --resume",
        "--resume -o first/checkpoints/step_00000001", "--resume -o first/checkpoints"}) {
    const std::string error = refusal(2, brief + flags);
    EXPECT_TRUE(!has(flags, "--resume -o") || has(error, folder / "first")) << error;
  }
  EXPECT_EQ(get(folder / "text.txt"), text);
  EXPECT_EQ(get(folder / "notes.txt"), "Mine.");
  EXPECT_EQ(listing("first/checkpoints/step_00000001").size(), 2U);
  succeed(1, brief + "--trace old.json");
  succeed(1, brief + "--export new --trace new/trace.json");
}

TEST_F(Outputs, AReusedFolderKeepsTheEarlierLogs) {
  succeed(1, brief + "-o run");
  const std::string first = get(folder / "run/metrics.jsonl");
  succeed(1, brief + "-o run -x 2");
  succeed(1, brief + "-o run -x 3 --resume");
  EXPECT_EQ(get(folder / "run/metrics.1.jsonl"), first);
  EXPECT_EQ(occurrences(get(folder / "run/metrics.2.jsonl"), "\"event\":\"step\""), 2);
  EXPECT_EQ(events("run", "step").size(), 3U);
}

TEST_F(Outputs, PruningCountsAndRemovesOnlyWholeCheckpoints) {
  start(1, small + "-x 1000000 -n 1 --keep 1 -v 0 -o run");
  ASSERT_TRUE(wait_for_step("run", 2));
  for (const char* stray : {"step_00000000", "step_09000000"})
    put(folder / "run/checkpoints" / stray / "notes", "Mine.");
  send_signal(pid_of(0), SIGTERM);
  ASSERT_EQ(finish().status, 0);
  const std::vector<std::string> left = listing("run/checkpoints");
  ASSERT_EQ(left.size(), 3U);
  EXPECT_EQ(std::stoi(left[1].substr(5)), events("run", "end").at(0)["step"]);
}

// The export is killed before the first, then the second, ... of the calls that write it and put it in place.
TEST_F(Outputs, AKilledExportIsNeverAMixture) {
  succeed(1, brief + "--export old");
  succeed(1, brief + "--export new --width 12");
  for (const bool is_shared : {false, true}) {
    int kills = 0;
    for (bool finished = false; !finished; ++kills) {
      fs::remove_all(folder / "target");
      fs::copy(folder / "old", folder / "target");
      if (is_shared) put(folder / "target/results/mine", "Mine.");
      const std::string fault = cat("export LD_PRELOAD=$FAULTS FAULT_PATH=target FAULT_KILL=", kills + 1);
      finished = run(1, brief + "--export target --width 12", fault).status == 0;
      // Among other files, the model may be absent for a moment.
      const bool absent = is_shared && !fs::exists(folder / "target/config.json");
      EXPECT_TRUE(absent || contents("target") == contents("old") || contents("target") == contents("new")) << kills;
      if (absent || kills % 4 == 0) {
        succeed(1, brief + "--export target --width 12");
        EXPECT_TRUE(contents("target") == contents("new")) << kills;
      }
      EXPECT_EQ(fs::exists(folder / "target/results/mine"), is_shared);
      ASSERT_LT(kills, 60);
    }
    EXPECT_GE(kills, 6);
  }
}

TEST_F(Outputs, CompletingAKilledExportSparesFilesThatCameSince) {
  succeed(1, brief + "--export old");
  for (int kills = 1; fs::exists(folder / "target/config.json") || kills == 1; ++kills) {
    ASSERT_LT(kills, 60);
    fs::remove_all(folder / "target");
    fs::copy(folder / "old", folder / "target");
    put(folder / "target/README.md", "Mine.");
    run(1, brief + "--export target --seed 1", fault(cat("FAULT_PATH=target FAULT_KILL=", kills)));
  }
  for (const std::string name : {"model.safetensors", "tokenizer.json", "config.json"}) {
    put(folder / "target" / name, "Mine.");
    EXPECT_TRUE(has(refusal(1, brief + "--export target"), name));
    EXPECT_EQ(get(folder / "target" / name), "Mine.");
    fs::remove(folder / "target" / name);
  }
  // The killed job's model is still there to be completed, even by a job whose own export is withheld.
  succeed(1, brief + "-x 2 --stop-after 1 --export target");
  succeed(1, brief + "--export wanted --seed 1");
  EXPECT_TRUE(get(folder / "target/model.safetensors") == get(folder / "wanted/model.safetensors"));
}

TEST_F(Outputs, ASampleCannotDriveTheTerminal) {
  const std::string prompt = "$'a\\e\\xc2\\x9b\\xe2\\x80\\xae\\xe2\\x81\\xa6\\x7f\\xc3\\xa9\\xe2\\x80\\x94z'";
  EXPECT_TRUE(has(succeed(1, small + "--vocab 256 -x 0 -n 0 --prompt " + prompt), "a?????é—z"));
}

}  // namespace
