// Hybrid sharding, with every shard size that the job's ranks allow, on any backend.
#include "dev/tests/engine/mpi_test.h"
#include "src/plan/plan.h"
#include "src/plan/shard_ranks.h"

namespace {

class Hybrid : public testing::Test {
 protected:
  // With 2 shard groups, one has nothing to do in the last turn. With 2 ranks in one, a rank idles in the last round.
  Hybrid() {
    settings.sharding.replicas = 3;
    settings.data.batch_tokens = 9 * settings.data.micro_batch_tokens();
  }

  void for_each_shard_size(const Settings& given, const std::function<void(Backend&, Settings)>& test) const {
    for (const i64 S : divisors_of(world().size(), ceil_div(world().size(), given.sharding.replicas))) {
      SCOPED_TRACE(cat("shard groups of ", S));
      Settings s = given;
      s.sharding.shard_ranks = S;
      Backend backend = open_backend(world(), s);
      test(backend, s);
    }
  }

  // Every stage, each with the baseline's bits and the plan's bytes.
  static void check_stages(Backend& backend, Settings s) {
    const History baseline = train_alone(backend.device(), s, 2);
    for (s.sharding.stage = 0; s.sharding.stage <= 3; ++s.sharding.stage) {
      s.sharding.recompute = s.sharding.stage % 2 ? Recompute::block : Recompute::none;
      Trial trial(backend, s);
      EXPECT_EQ(trial.train(2), baseline) << label(s, world());
      EXPECT_EQ(trial.trainer.step(3, trial.data).wire_bytes, make_plan(s, world().size()).wire_bytes());
    }
  }

  Settings settings = test_settings();
};

TEST_F(Hybrid, EveryLayoutHasTheBitsOfOneRank) {
  for_each_shard_size(settings, [](Backend& backend, Settings s) {
    for (const Precision precision : precisions) {
      s.sharding.precision = precision;
      check_stages(backend, s);
    }
  });
}

TEST_F(Hybrid, SoHasLora) {
  settings.sharding.precision = Precision::bf16;
  for_each_shard_size(with_lora(as_llama(settings)), check_stages);
}

// The token table here is several blocks, so its sum reaches the owners in pieces.
TEST_F(Hybrid, SoHasARootLargerThanABlock) {
  settings.model = {.layers = 1, .heads = 1, .width = 3, .context = 4001, .vocab = 251};
  settings.sharding.precision = Precision::bf16_lean;
  for_each_shard_size(settings, [](Backend& backend, const Settings& s) {
    EXPECT_EQ(Trial(backend, s).train(2), train_alone(backend.device(), s, 2));
  });
}

// From 2^24 on, fp32 has only even numbers. The groups' sums are 2^24, 4 and 4, and the plain sum would be 2^24 + 6.
TEST_F(Hybrid, EachGroupIsSummedByItself) {
  for_each_shard_size(settings, [](Backend& backend, const Settings& s) {
    Trial trial(backend, s);
    reduce_constants(trial.trainer, [](i64 j) { return j == 0 ? 0x1p24F : j == 3 || j == 8 ? 2.0F : 1.0F; });
    for (const auto& [name, values] : trial.gradients())
      EXPECT_EQ(values, reference::Values(values.size(), 0x1p24 + 8)) << name;
  });
}

// Raw gradients, at steps 1 and 2: Adam and clipping would hide a wrong scale, and a sum that is not reset.
TEST_F(Hybrid, BothReductionsAgreeWithOneLevelWithinRounding) {
  settings.optimizer.lr = 0;
  Settings plain = settings;
  plain.sharding.replicas = 1;
  Backend one_level = open_backend(world(), plain);
  Trial reference_run(one_level, plain);
  reference_run.trainer.step(1, reference_run.data);
  const double loss = reference_run.trainer.step(2, reference_run.data).loss;
  const reference::Weights expected = reference_run.gradients();

  for_each_shard_size(settings, [&](Backend& backend, Settings s) {
    for (const i64 stage : {3, 0, 1, 2, 3}) {
      s.sharding.stage = stage;
      Trial trial(backend, s);
      trial.trainer.step(1, trial.data);
      const StepResult result = trial.trainer.step(2, trial.data);
      EXPECT_EQ(result.loss, loss);
      EXPECT_EQ(result.wire_bytes, make_plan(s, world().size()).wire_bytes()) << label(s, world());
      for (const auto& [name, actual] : trial.gradients())
        EXPECT_LE(reference::error(actual, expected.at(name)), 1e-6) << name << ", " << label(s, world());
      s.sharding.reduce = Reduce::native;
    }
  });
}

}  // namespace
