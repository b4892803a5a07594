// What a run keeps and what an export may replace. Both are pure functions, so these tests need no files.
#include "dev/tests/scratch.h"
#include "src/checkpoint/retention.h"
#include "src/export/policy.h"

namespace {

using StepSet = std::set<i64>;

CheckpointSummary scored(i64 step, double loss, const char* data = "a") {
  return {.step = step, .validation = Validation{loss, data}};
}
CheckpointSummary unstable(i64 step, Health health) { return {.step = step, .health = health, .is_stable = false}; }
CheckpointSummary of_older_release(i64 step) { return {.step = step, .health = std::nullopt, .is_stable = false}; }

TEST(Retention, KeepsTheNewest) {
  const Summaries all{{40}, {30}, {20}, {10}};
  EXPECT_EQ(steps_to_keep(all, 1, {}), StepSet{40});
  EXPECT_EQ(steps_to_keep(all, 3, {}), (StepSet{20, 30, 40}));
  EXPECT_EQ(steps_to_keep(all, 9, {}).size(), 4U);
}

TEST(Retention, KeepsTheBestBesidesThose) {
  EXPECT_EQ(steps_to_keep({scored(40, 2.7), {30}, scored(20, 2.2), scored(10, 2.5)}, 2, {}), (StepSet{20, 30, 40}));
  EXPECT_EQ(steps_to_keep({scored(40, 2.2), scored(30, 2.2)}, 1, {}), StepSet{40});
  EXPECT_EQ(steps_to_keep({scored(40, 2.7), scored(0, 2.2)}, 1, {}), StepSet{40});  // Step 0 is the user's own model.
}

TEST(Retention, NeverRanksLossesOnOtherData) {
  const Summaries all{scored(40, 1.5, "b"), scored(30, 1.0, "b"), scored(20, 2.4), scored(10, 2.2)};
  EXPECT_EQ(steps_to_keep(all, 1, {}), (StepSet{10, 30, 40}));
  EXPECT_EQ(best_checkpoints(all).at("a").step, 10);
}

TEST(Retention, KeepsTheLastGoodOneWhileTheRunIsInTrouble) {
  const Summaries all{
      unstable(40, Health::diverged), unstable(30, Health::spiking), unstable(20, Health::sound), {10}, {5}};
  EXPECT_EQ(steps_to_keep(all, 1, {}), (StepSet{10, 40}));
  EXPECT_EQ(steps_to_keep(all, 3, {}), (StepSet{10, 30, 40}));
  EXPECT_EQ(last_good_checkpoint({all.begin(), all.begin() + 3}, {}), 20);
  EXPECT_EQ(last_good_checkpoint({all.begin(), all.begin() + 2}, {}), std::nullopt);
}

TEST(Retention, TrustsAnOlderCheckpointOnlyAfterAGoodStep) {
  const Summaries all{unstable(40, Health::diverged), of_older_release(30), of_older_release(20)};
  EXPECT_EQ(last_good_checkpoint(all, {.last_good_step = 31}), 30);
  EXPECT_EQ(last_good_checkpoint(all, {}), 20);
  EXPECT_EQ(steps_to_keep(all, 1, {}).size(), 3U);
  EXPECT_EQ(steps_to_keep({{40}, of_older_release(30)}, 1, {}), StepSet{40});
}

TEST(ExportPolicy, EveryKindOfWeightsOverEveryKindOfExport) {
  const Status finished{"", 10, true}, unfinished{"", 10, false};
  enum Outcome { replaces, withheld, fails };
  const struct {
    Candidate candidate;
    Outcome over_own, over_anothers;
  } cases[] = {{{{"", 5, true}}, replaces, replaces},
               {{{"", 5, true}, true}, replaces, fails},
               {{{"", 20, false}}, replaces, withheld},
               {{{"", 20, false}, true}, replaces, withheld},
               {{{"", 5, false}}, withheld, withheld},
               {{{"", 20, false, Health::spiking}}, withheld, withheld},
               {{{"", 20, true, Health::diverged}}, withheld, withheld}};
  const auto outcome = [](const Candidate& candidate, const Status& there, bool is_own) {
    const std::optional<Objection> objection = objection_to(candidate, there, is_own);
    return !objection ? replaces : objection->is_failure ? fails : withheld;
  };
  for (const auto& one : cases) {
    for (const Status& there : {finished, unfinished}) {
      EXPECT_EQ(outcome(one.candidate, there, true), one.over_own) << &one - cases;
      EXPECT_EQ(outcome(one.candidate, there, false), one.over_anothers) << &one - cases;
    }
  }
  EXPECT_EQ(outcome({unfinished}, unfinished, true), replaces);
  EXPECT_EQ(outcome({unfinished}, finished, true), withheld);
}

}  // namespace
