// Whole runs of the CUDA backend on the emulator. Here TRAIN_GPT is the emulated build.
#include <csignal>

#include "dev/tests/process/process.h"

namespace {

using Emulated = ProcessTest;
const std::string brief = small + "-x 4 ";

std::string gpus(int count, int seed) { return cat("export EMULATOR_GPUS=", count, " EMULATOR_SEED=", seed); }

TEST_F(Emulated, AnyGpusAndAnyScheduleGiveTheSameBits) {
  EXPECT_TRUE(has(succeed(1, brief + "-z 0 -n 0 -o base", gpus(1, 0)), "bf16"));
  for (const int seed : {0, 1, 2}) {
    EXPECT_TRUE(has(succeed(2 + seed % 2, brief + "-n 0 --trace trace.json -o nccl", gpus(3, seed)), "NCCL"));
    EXPECT_EQ(results("nccl"), results("base"));
    EXPECT_TRUE(has(succeed(3, brief + "-n 0 -o shared", gpus(1 + seed % 2, seed)), "more ranks than GPUs"));
    EXPECT_EQ(results("shared"), results("base"));
  }
}

TEST_F(Emulated, NcclOnOneGpuWhenRanksPoseAsHosts) {
  EXPECT_TRUE(has(succeed(2, brief, gpus(1, 0) + " NCCL_HOSTID=host$RANK"), "NCCL"));
}

TEST_F(Emulated, ResumesOnOtherGpusAndBetweenDevices) {
  const std::string flags = brief + "--precision fp32 ";
  succeed(1, flags + "-o straight");
  succeed(3, flags + "-o gpus --stop-after 2", gpus(3, 1));
  succeed(2, "-o gpus --resume -z 1", gpus(2, 2));
  EXPECT_EQ(results("gpus"), results("straight"));

  succeed(2, flags + "-o mixed --stop-after 1 --device cpu");
  succeed(1, "-o mixed --resume --stop-after 2 --device cuda");
  succeed(3, "-o mixed --resume --device cpu");
  EXPECT_NEAR(events("mixed", "val").back()["loss"], events("straight", "val").back()["loss"], 1e-5);
}

TEST_F(Emulated, RanksThatShareAGpuShareItsMemory) {
  EXPECT_TRUE(has(refusal(3, "-e d12 -b 1", 2, gpus(1, 0) + " EMULATOR_MEMORY=6000000000"),
                  "free on the GPU, shared by 3 ranks"));
}

TEST_F(Emulated, ARankWithoutAGpuIsNamed) {
  EXPECT_TRUE(has(refusal(2, brief, 2, "export EMULATOR_GPUS=$((1 - RANK))"), "--device differs"));
}

TEST_F(Emulated, AFrozenRankEndsAnNcclJob) {
  start(2, small + "-x 1000000 -v 0 -n 0 -o run --timeout 3", gpus(2, 0));
  ASSERT_TRUE(wait_for_step("run", 1));
  kill(pid_of(1), SIGSTOP);
  const Outcome outcome = finish();
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(has(outcome.err, "(--timeout) at step "));
  EXPECT_TRUE(has(outcome.err, "for the NCCL all-"));
}

}  // namespace
