// What --plan says about machines that are not here.
#include "dev/tests/process/process.h"

namespace {

class Planning : public ProcessTest {
 protected:
  Json plan(const std::string& flags) { return Json::parse(succeed(1, "--plan --json " + flags)); }
  double seconds(const std::string& flags) { return plan(flags)["seconds_per_step"]; }

  const std::string large = "-e llama:8b -b 1 -t 4096 -d 1048576 --device cuda ";
  const std::string lora = "-e llama:8b -b 1 --lora-rank 16 --recompute block ";
};

TEST_F(Planning, ItLooksAhead) {
  const std::string said = succeed(1, "--plan --device cuda -e d12 -b 8 -d 81920 --ranks 16 -x 100 --card h100");
  for (const char* part :
       {"A checkpoint takes 1.49 GB", "libraries' allowance", "Time, calculated", "494 TFLOP/s",
        "Each of the 2 hosts sends", "6 of 16 ranks idle", "divides the batch is --micro-batch 80"}) {
    EXPECT_TRUE(has(said, part)) << said;
  }
  EXPECT_FALSE(has(succeed(1, "--plan --ranks 8"), "idle"));
}

TEST_F(Planning, TheCardSetsTheMemoryTheRateAndTheLink) {
  EXPECT_EQ(plan(lora + "--card 'RTX 4090'")["fits"], true);
  EXPECT_TRUE(has(plan(lora + "--card rtx4070")["problem"], "the rtx4070's memory"));
  EXPECT_NEAR(seconds(lora + "--card rtx4090") / seconds(lora + "--card h100"), 988.8 / 165.2, 1e-6);
  // Stage 3 gathers the frozen model over PCIe, twice a pass.
  const std::string two = lora + "-t 512 --ranks 2 --card ";
  EXPECT_GT(seconds(two + "rtx4090"), 2 * seconds(two + "rtx4090 -z 2"));
  EXPECT_LT(seconds(two + "a100"), 1.1 * seconds(two + "a100 -z 2"));
}

TEST_F(Planning, AStepTakesAtLeastWhatItsBytesTakeOnTheNetwork) {
  const Json slow = plan(large + "--hosts 4 --network 100Gb");
  EXPECT_EQ(slow["ranks"], 32);
  EXPECT_GT(slow["seconds_per_step"], slow["host_bytes_per_step"].get<double>() / 12.5e9);
  for (const char* spelling : {"100gbit", "'100 Gb/s'", "0.1Tbps", "100GbE"})
    EXPECT_EQ(seconds(cat(large, "--hosts 4 --network ", spelling)), slow["seconds_per_step"]) << spelling;
  EXPECT_EQ(plan(large + "--ranks 8")["host_bytes_per_step"], 0);

  // In bf16 a host sends (H - 1) / H of 4 + 2 bytes for each parameter.
  const Json hybrid = plan(large + "--hosts 4 --replicas 4");
  EXPECT_EQ(hybrid["settings"]["shard_ranks"], 8);
  EXPECT_NEAR(hybrid["host_bytes_per_step"].get<double>() / hybrid["parameters"].get<double>(), 4.5, 0.01);
}

TEST_F(Planning, TheFastestLayoutFitsAndLeavesNoRankIdle) {
  for (const std::string& flags :
       {large + "--hosts 4 --network 100Gb", large + "--ranks 1024", large + "--ranks 24",
        lora + "--card rtx4090 --ranks 3", std::string("-e d48 -b 64 --card a100 --hosts 2")}) {
    const Json fastest = plan(flags)["fastest"];
    std::string changed = flags;
    for (const auto& [name, value] : fastest["flags"].items())
      changed += cat(" --", name, " ", value.get<std::string>());
    const Json result = plan(changed);
    EXPECT_EQ(result["fits"], true) << changed;
    EXPECT_EQ(result["seconds_per_step"], fastest["seconds_per_step"]) << changed;
    EXPECT_FALSE(has(succeed(1, "--plan " + changed), "idle")) << changed;
  }
  const Json across = plan(large + "--hosts 4 --network 100Gb")["fastest"];
  EXPECT_EQ(across["flags"]["replicas"], "4");
  EXPECT_EQ(across["change_bits"].back(), "--replicas");
  EXPECT_EQ(plan(lora + "-t 512 --card l40s --ranks 2")["fastest"]["change_bits"], Json::array());
  EXPECT_EQ(plan("-e llama:70b --card rtx4090")["fastest"], nullptr);
}

TEST_F(Planning, ShardGroupsThatDoNotSuitTheHostsAreChargedForIt) {
  const std::string slow = "-e d48 -d 491520 --card h100 --network 25Gb ";
  // Three hosts do not divide four replicas, yet a shard group on each is still the fastest.
  EXPECT_EQ(plan(slow + "--hosts 3 --replicas 4")["fastest"]["flags"]["shard-ranks"], "8");
  const std::string on_two_hosts = slow + "--ranks 12 --hosts 2 --replicas 6 --shard-ranks ";
  EXPECT_GT(seconds(on_two_hosts + "4"), 2 * seconds(on_two_hosts + "6"));
  EXPECT_TRUE(has(succeed(1, slow + "--plan --ranks 8 --reduce native"), "any change of layout changes the bits"));
}

TEST_F(Planning, ItEndsWithACommandThatRuns) {
  const std::string said = succeed(1, small + "-x 2 -o run --device cpu --plan --ranks 2 --hosts 2 --network 1Mb");
  EXPECT_TRUE(has(said, "--replicas will change the bits")) << said;
  const Outcome outcome = follow(said);
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_TRUE(has(outcome.out, "on 2 shard groups of 1 rank")) << outcome.out;
  EXPECT_FALSE(has(outcome.out, "idle")) << outcome.out;
}

TEST_F(Planning, ShardGroupsGrowUntilTheRunFits) {
  const std::string flags =
      "-e llama:70b -b 1 -t 2048 -d 1048576 --recompute block --card h100 --hosts 16 --replicas 16 ";
  const Json chosen = plan(flags);
  EXPECT_EQ(chosen["fits"], true);
  EXPECT_EQ(chosen["settings"]["shard_ranks"], 16);
  EXPECT_TRUE(has(plan(flags + "--shard-ranks 8")["problem"], "It fits with --shard-ranks 16."));
}

}  // namespace
