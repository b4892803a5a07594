// Whole runs with --replicas. hosts_test.cpp has those that span hosts.
#include "dev/tests/process/process.h"

namespace {

class HybridRuns : public ProcessTest {
 protected:
  // A step has 12 micro-batches.
  const std::string plain = small + "-d 168 -x 6 --precision bf16-lean ", hybrid = plain + "--replicas 3 ";
};

TEST_F(HybridRuns, TheBitsDependOnTheReplicasAlone) {
  succeed(1, hybrid + "-z 0 -o alone --export alone/model");
  const std::string said = succeed(4, hybrid + "--shard-ranks 2 -n 2 -o four --export four/model");
  EXPECT_TRUE(has(said, "replicas  3 groups of 4 of the step's micro-batches, on 2 shard groups of 2 ranks")) << said;
  EXPECT_TRUE(has(said, "--replicas 4 --batch-tokens 224 would fill them")) << said;
  EXPECT_TRUE(has(said, "saves     in the background")) << said;
  EXPECT_EQ(results("four"), results("alone"));
  EXPECT_EQ(get(folder / "four/model/model.safetensors"), get(folder / "alone/model/model.safetensors"));

  EXPECT_FALSE(has(succeed(2, plain + "-o plain"), "replicas"));
  EXPECT_NE(results("plain"), results("alone"));
}

TEST_F(HybridRuns, AResumeRestoresTheReplicasOnAnyLayout) {
  succeed(1, hybrid + "-o straight");
  succeed(4, hybrid + "--shard-ranks 2 -o run --stop-after 2");
  succeed(3, "-o run --resume --shard-ranks 1 -z 1 --stop-after 4");
  succeed(2, "-o branch --resume-from run/checkpoints/step_00000004");
  succeed(1, "-o run --resume");
  EXPECT_EQ(results("run"), results("straight"));
  EXPECT_EQ(results("branch").back(), results("straight").back());
  // An older release would go on with another sum, so it must refuse the checkpoint.
  EXPECT_EQ(Json::parse(get(folder / "run/checkpoints/step_00000006/manifest.json"))["format_version"], 3);
}

TEST_F(HybridRuns, LoraExportsAreThoseOfOneRank) {
  const auto flags = [&](const std::string& out) {
    return cat(hybrid, "--lora-rank 2 -o ", out, " --export ", out, "/model --export-adapter ", out, "/adapter ");
  };
  succeed(1, flags("alone"));
  succeed(4, flags("four") + "--shard-ranks 2 --export-best");
  for (const std::string file : {"model/model.safetensors", "adapter/adapter_model.safetensors"})
    EXPECT_EQ(get(folder / "four" / file), get(folder / "alone" / file)) << file;
}

TEST_F(HybridRuns, ARefusalNamesTheNearestThatWorks) {
  EXPECT_TRUE(has(refusal(2, plain + "--replicas 5"), "Use --replicas 4 or 6, or --batch-tokens 210."));
  EXPECT_TRUE(
      has(refusal(4, hybrid + "--shard-ranks 3"), "does not divide the number of ranks, 4. Use --shard-ranks 2 or 4."));
  EXPECT_TRUE(
      has(refusal(4, hybrid + "--shard-ranks 1"), "more than --replicas 3. Use --shard-ranks 2, or --replicas 4"));
  EXPECT_TRUE(has(refusal(2, plain + "--shard-ranks 1"), "Use --shard-ranks 2, or --replicas 2"));
  EXPECT_TRUE(has(refusal(2, plain + "--replicas 5 --plan"), "Use --replicas 4 or 6"));
}

}  // namespace
