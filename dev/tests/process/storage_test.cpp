// Disks that are small, slow to answer or short of a feature, and runs with very many files.
#include "dev/tests/process/process.h"

namespace {

using Storage = ProcessTest;
using Steps = std::vector<i64>;

TEST_F(Storage, AMilestoneStaysOne) {
  succeed(1, small + "-x 40 -n 2 --keep 1 --keep-every 5 -o run --stop-after 12");
  succeed(1, "-o run --resume --keep-every 6 --stop-after 20");  // This makes one of step 12 too.
  succeed(1, "-o run --resume --keep-every 0");
  EXPECT_EQ(saved_steps("run"), (Steps{5, 10, 12, 18, 40}));
}

TEST_F(Storage, ARefusalChangesNothing) {
  succeed(1, small + "-x 1000 -n 2 -o run --stop-after 4");
  const std::string snapshot = "find run -type f ! -name .lock | sort | xargs cksum", before = shell(snapshot).out;
  EXPECT_TRUE(has(refusal(1, "-o run --resume --keep-every 1", 2, fault("FAULT_FREE=1000000")), "too little"));
  EXPECT_EQ(shell(snapshot).out, before);
}

TEST_F(Storage, TheBestCheckpointStaysAndIsNamed) {
  succeed(1, small + "-x 100 -l 0.02 --keep 1 -o run --export model");
  const auto before = contents("model");
  const std::string out = succeed(2, "-o run --resume -x 200 -k constant -l 0.3 --export model");
  const std::vector<Json> losses = events("run", "val");
  ASSERT_GT(losses.back()["loss"], losses.at(2)["loss"]);
  EXPECT_EQ(saved_steps("run"), (Steps{100, 200}));
  EXPECT_TRUE(has(out, "run/checkpoints/step_00000100 has the lowest validation loss"));
  EXPECT_FALSE(contents("model") == before);

  // The manifest knows its loss without the metrics. A loss on other windows does not compete with it.
  fs::remove(folder / "run/metrics.jsonl");
  EXPECT_FALSE(has(succeed(1, "-o run --resume -x 201 -l 0 --val-batches 1"), "lowest"));
  EXPECT_EQ(saved_steps("run"), (Steps{100, 201}));
}

TEST_F(Storage, TheDiskMustHoldTheBestCheckpointToo) {
  EXPECT_TRUE(has(refusal(1, "--keep 1 -n 1 -v 0", 2, fault("FAULT_FREE=12000000")), "too little for 2 checkpoints"));
  EXPECT_TRUE(has(refusal(1, "--keep 1 -n 1", 2, fault("FAULT_FREE=12000000")), "too little for 3 checkpoints"));
}

TEST_F(Storage, MilestonesAreSavedWhereNothingElseIs) {
  succeed(2, small + "-x 25 -n 0 --keep-every 10 -o run");
  EXPECT_EQ(saved_steps("run"), (Steps{10, 20}));
  succeed(1, "-o run --resume -x 30");
  EXPECT_EQ(saved_steps("run"), (Steps{10, 20, 30}));
}

TEST_F(Storage, AMountThatCannotRenameFoldersIsRefusedBeforeStepOne) {
  EXPECT_TRUE(has(refusal(2, small + "-o run", 2, fault("FAULT_BUCKET=1")), "can rename a folder"));
  EXPECT_FALSE(fs::exists(folder / "run"));
  // An export needs no more than to rename files.
  for (int seed = 0; seed < 2; ++seed)
    succeed(2, cat(small, "-x 1 -n 0 --export model --seed ", seed), fault("FAULT_BUCKET=1"));
  EXPECT_TRUE(std::isfinite(loss_of("model")));
}

TEST_F(Storage, AReadErrorIsNoDamage) {
  succeed(2, small + "-x 9 -n 3 --pause-to-save -o run --stop-after 6");
  const std::string log = get(folder / "run/metrics.jsonl");
  for (const std::string name : {"manifest.json", "rank_00001"}) {
    const std::string stale = "FAULT_STALE=step_00000006/" + name;
    const std::string error = refusal(2, "-o run --resume", 2, fault(stale + " FAULT_TIMES=99"));
    EXPECT_TRUE(has(error, "Stale file handle"));
    EXPECT_TRUE(has(error, "nothing was changed"));
    EXPECT_EQ(get(folder / "run/metrics.jsonl"), log);
    EXPECT_TRUE(
        has(succeed(2, "--resume-from run", fault(stale + " FAULT_TIMES=1")), "run/checkpoints/step_00000006."));
    EXPECT_EQ(listing("run/checkpoints"), (std::vector<std::string>{"step_00000003", "step_00000006"}));
  }
}

// A checkpoint of this model takes 10.1 MB, and its export 3.4 MB.
TEST_F(Storage, TheCheckpointsAndTheExportMustFitTogether) {
  const std::string flags = "-d 512 -x 1 -v 0 -g 0 ", disk = fault("FAULT_FREE=12000000");
  EXPECT_TRUE(has(refusal(2, flags + "-o run --export model", 2, disk), "the export and 1 checkpoint"));
  EXPECT_FALSE(fs::exists(folder / "run") || fs::exists(folder / "model"));
  succeed(1, flags + "-o run", disk);
  succeed(1, "-o run --resume --export model", disk);
}

TEST_F(Storage, AFailedExportLeavesNothingToBlockTheNext) {
  succeed(1, small + "-x 1 -n 0 --export model");
  const auto before = contents("model");
  refusal(2, small + "-x 2 -o run --export model", 1, fault("FAULT_FULL=model.safetensors"));
  EXPECT_TRUE(contents("model") == before);
  EXPECT_EQ(listing("model").size(), before.size());

  put(folder / "model/.export_in_progress/model.safetensors", "Left by a kill.");
  succeed(1, "-o run --resume --export model");
  EXPECT_EQ(listing("model").size(), before.size());
  EXPECT_FALSE(contents("model") == before);
}

TEST_F(Storage, TenThousandFilesNeedFewDescriptors) {
  for (int i = 0; i < 10'000; ++i)
    put(folder / (i % 20 ? "train" : "val") / cat(i, ".bin"), token_file(std::vector<std::uint16_t>(9, i % 100)));
  succeed(1, small + "-i 'train/*' -j 'val/*' --val-batches 400 -x 60 -o run --export model", "ulimit -n 256");
  EXPECT_EQ(saved_steps("run"), Steps{60});
}

TEST_F(Storage, ASaveCostsTheSameHoweverManyThereAre) {
  const auto looks = [&](const std::string& flags, int steps) {
    fs::remove_all(folder / "run");
    put(folder / "looks", "");
    succeed(1, cat(small, flags, " -n 1 -v 0 -o run -x ", steps), fault("FAULT_COUNT=looks"));
    return occurrences(get(folder / "looks"), "\n");
  };
  EXPECT_EQ(looks("--keep 0", 60), 0);
  const int few = looks("--keep-every 2", 20);
  EXPECT_GT(few, 0);
  EXPECT_LE(looks("--keep-every 2", 60), 3.5 * few);
}

}  // namespace
