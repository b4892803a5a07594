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

// The second job's saves come from the pinned copy, and the third's from the GPUs, through the writers' own threads.
TEST_F(Emulated, SavesInTheBackgroundAreThoseThatPause) {
  succeed(1, brief + "-v 0 -g 0 --keep-every 1 --stop-after 1 -o run");
  fs::copy(folder / "run", folder / "paused", fs::copy_options::recursive);
  EXPECT_TRUE(has(succeed(2, "-o run --resume", gpus(2, 1)), "in the background"));
  succeed(2, "-o paused --resume --pause-to-save", gpus(2, 2));
  ASSERT_EQ(saved_steps("run").size(), 4U);
  for (const std::string& name : listing("run/checkpoints"))
    EXPECT_TRUE(contents("run/checkpoints/" + name) == contents("paused/checkpoints/" + name)) << name;
}

TEST_F(Emulated, RanksThatShareAGpuShareItsMemory) {
  EXPECT_TRUE(has(refusal(3, "-e d12 -b 1", 2, gpus(1, 0) + " EMULATOR_MEMORY=6000000000"),
                  "free on the GPU, shared by 3 ranks"));
}

TEST_F(Emulated, RanksThatCrowdAGpuAreToldToSpreadOut) {
  const std::string error = refusal(3, brief, 2, gpus(1, 0) + " EMULATOR_MEMORY=2000000000");
  EXPECT_TRUE(has(error, "start one rank a GPU: mpirun -np 1"));
  EXPECT_FALSE(has(error, "tensor parallelism"));
}

TEST_F(Emulated, AGpuThatCannotBeUsedIsExplained) {
  for (const auto& [machine, cause] : {std::pair{"EMULATOR_FAULT=old-driver", "driver"},
                                       {"EMULATOR_FAULT=fabric-manager", "Fabric Manager"},
                                       {"EMULATOR_CAPABILITY=75", "8.0"}}) {
    const Outcome outcome = run(2, brief, cat("export ", machine));
    EXPECT_EQ(outcome.status, 0);
    EXPECT_EQ(occurrences(outcome.err, "THE RUN IS ON THE CPU"), 1) << outcome.err;
    EXPECT_TRUE(has(outcome.err, cause));
    EXPECT_TRUE(has(refusal(2, brief + "--device cuda", 2, cat("export ", machine)), cause));
    EXPECT_EQ(run(1, brief + "--device cpu", cat("export ", machine)).err, "");
  }
}

TEST_F(Emulated, TheSlowerAttentionIsNeverSilent) {
  const std::string flags = small + "-x 1 --heads 1 --width 8 ";
  EXPECT_EQ(run(1, flags).err, "");
  for (const char* machine : {"export EMULATOR_CUDNN=91500", "export EMULATOR_CUDNN=91800 EMULATOR_CAPABILITY=120"}) {
    const Outcome outcome = run(1, flags, machine);
    EXPECT_TRUE(has(outcome.out, "our own attention"));
    EXPECT_TRUE(has(outcome.err, " or newer"));
    EXPECT_EQ(run(1, flags + "--attention own", machine).err, "");
  }
}

TEST_F(Emulated, BothFamiliesHaveTheSameBitsThroughCudnn) {
  for (const char* model : {"-e tiny ", "-e llama:tiny --kv-heads 1 --mlp-width 24 "}) {
    const std::string flags = brief + model + "--heads 2 --width 16 -x 2 -n 0 ";
    EXPECT_TRUE(has(succeed(1, flags + "-z 0 -o base", gpus(1, 0)), "cuDNN's attention"));
    for (const int stage : {1, 2, 3}) {
      succeed(2, cat(flags, "-z ", stage, " -o sharded"), gpus(2, stage));
      EXPECT_EQ(results("sharded"), results("base")) << model << stage;
    }
  }
}

TEST_F(Emulated, AttentionThatDoesNotRepeatItsBitsStopsTheRun) {
  const std::string flags = brief + "--heads 1 --width 8 -o run ";
  const std::string racing = gpus(2, 0) + "; [ $RANK = 0 ] || export EMULATOR_FAULT=cudnn-race";
  const std::string error = refusal(2, flags, 2, racing);
  EXPECT_TRUE(has(error, "gave different bits"));
  EXPECT_TRUE(has(error, "--attention own"));
  succeed(2, flags + "--attention own", racing);
}

TEST_F(Emulated, PackedRowsStayOnCudnnAtAFewLengths) {
  std::vector<std::uint32_t> long_row(200, 3 | counts);
  long_row[0] = long_row[90] = 1 | begins;
  put(folder / "rows.bin", packed_file({{1 | begins, 2 | counts, 4 | begins, 5 | counts}, long_row}, 199));
  const std::string flags = "--layers 1 --heads 1 --width 8 --context 199 --vocab 9 -i rows.bin -b 1 -d 199 -x 2 -g 0 ";
  EXPECT_TRUE(has(succeed(1, flags + "--no-shuffle -o run"), "cuDNN's attention"));
  EXPECT_EQ(events("run", "step").at(0)["computed_tokens"], 128);
  EXPECT_EQ(events("run", "step").at(1)["computed_tokens"], 256);
}

TEST_F(Emulated, AJobPlansOnlyThePassesThatItMakes) {
  std::vector<std::uint32_t> long_row(300, 3 | counts);
  long_row[0] = 1 | begins;
  put(folder / "rows.bin", packed_file({{1 | begins, 2 | counts, 4 | begins, 5 | counts}, long_row}, 600));
  const std::string flags = "--layers 1 --heads 1 --width 8 --context 600 --vocab 9 -i rows.bin -b 1 -d 600 -g 0 ";
  EXPECT_TRUE(has(succeed(1, flags + "-x 2 -o run"), "planning  attention for 2 shapes"));

  // This cuDNN would fail the check, if a job made it.
  const std::string racing = "export EMULATOR_FAULT=cudnn-race";
  EXPECT_FALSE(has(succeed(1, "-o run --resume --export model", racing), "planning"));
  EXPECT_FALSE(has(succeed(1, small + "--heads 1 --width 8 -x 0 -v 0 -g 0 -o untrained", racing), "planning"));
}

TEST_F(Emulated, RowsOfOneConversationTakeNoMemoryForAMask) {
  const auto scratch = [&](i64 second_begins_at) {
    std::vector<std::uint32_t> row(65537, 3 | counts);
    row[0] = row[second_begins_at] = 1 | begins;
    put(folder / "rows.bin", packed_file({row}, 65536));
    const std::string plan = succeed(1, "--plan --json -e llama:8b -b 1 -i rows.bin", "export EMULATOR_CUDNN=92900");
    return Json::parse(plan)["bytes_per_rank"]["attention_scratch"].get<double>();
  };
  EXPECT_NEAR(scratch(0), 2.13e9, 1e7);
  EXPECT_NEAR(scratch(100), 17.25e9, 1e7);
}

TEST_F(Emulated, ThePlanAsksTheCardForItsForm) {
  const auto scratch = [&](const std::string& machine) {
    const Json plan = Json::parse(succeed(1, "--plan --json --device cuda -e llama:8b -b 1 -t 65536", machine));
    EXPECT_EQ(plan["device"], "cuda");
    return plan["bytes_per_rank"]["attention_scratch"].get<double>();
  };
  EXPECT_NEAR(scratch("export EMULATOR_GPUS=0"), 8.66e9, 1e7);
  EXPECT_NEAR(scratch("export EMULATOR_CUDNN=91900"), 8.66e9, 1e7);
  EXPECT_NEAR(scratch("export EMULATOR_CUDNN=92900"), 2.13e9, 1e7);
}

TEST_F(Emulated, RanksCompareWhatPicksTheirKernels) {
  for (const auto& [difference, name] : {std::pair{"EMULATOR_GPU_NAME=Another", "the GPU differs"},
                                         {"EMULATOR_CAPABILITY=80", "the list of libraries differs"}}) {
    const std::string before = cat(gpus(2, 0), "; [ $RANK = 0 ] || export ", difference);
    EXPECT_TRUE(has(refusal(2, brief, 2, before), name));
    succeed(2, brief + "--reduce native", before);
  }
}

// The run needs under 100 MB and the reserve, so it would fit if NCCL's 1.5 GB were not counted.
TEST_F(Emulated, NcclsBuffersCountAgainstTheBudget) {
  const std::string machine = gpus(2, 0) + " EMULATOR_MEMORY=2200000000";
  succeed(2, brief, machine);
  EXPECT_TRUE(has(refusal(2, brief, 2, machine + " EMULATOR_NCCL_BYTES=500000000"), "each rank needs"));
  EXPECT_TRUE(has(succeed(1, brief + "--plan --ranks 2 --memory-limit 2200MB"), "does not fit"));
}

TEST_F(Emulated, AFailedStartOfNcclEndsTheJobWithItsCause) {
  const Outcome outcome = run(2, brief, gpus(2, 0) + "; [ $RANK = 0 ] || export EMULATOR_FAULT=nccl-init");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(has(outcome.err, "on rank 1, NCCL could not start"));
  EXPECT_TRUE(has(outcome.err, "no usable network interface"));
  EXPECT_FALSE(has(outcome.err, "--timeout"));
}

TEST_F(Emulated, ARankWithoutAGpuIsNamed) {
  EXPECT_TRUE(has(refusal(2, brief, 2, "export EMULATOR_GPUS=$((1 - RANK))"), "--device differs"));
}

TEST_F(Emulated, AFrozenRankEndsAnNcclJob) {
  start(2, small + "-x 1000000 -v 0 -n 0 -o run --timeout 3", gpus(2, 0));
  ASSERT_TRUE(wait_for_step("run", 1));
  send_signal(pid_of(1), SIGSTOP);
  const Outcome outcome = finish();
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(has(outcome.err, "(--timeout) at step "));
  EXPECT_TRUE(has(outcome.err, "for the NCCL all-"));
}

}  // namespace
