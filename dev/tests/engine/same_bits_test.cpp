// The promise, at length: 100 steps with clipping active, for every stage and precision on 1 to 9 ranks.
// The job's 9 ranks split into two groups that train at the same time, each its own model, so this also
// shows that the engine uses nothing but the communicator that it is given.
#include "dev/tests/engine/mpi_test.h"

namespace {

constexpr i64 steps = 100;

void check_split(const Settings& common, const History (&baselines)[2], int first_size) {
  const int side = world().rank() < first_size ? 0 : 1;
  MPI_Comm split{};
  MPI_Comm_split(MPI_COMM_WORLD, side, 0, &split);
  {
    Group group(split);
    Settings settings = common;
    settings.seed += side;
    Backend backend = open_backend(group, settings);
    for (settings.sharding.stage = 0; settings.sharding.stage <= 3; ++settings.sharding.stage) {
      EXPECT_EQ(Trial(backend, settings).train(steps), baselines[side]) << label(settings, group);
    }
  }
  world().collect(0);  // Waits without spinning, which the next split would not.
  MPI_Comm_free(&split);
}

TEST(SameBits, OnOneToNineRanks) {
  ASSERT_EQ(world().size(), 9);
  Settings settings = test_settings();
  settings.optimizer.steps = steps;
  // With 9 ranks, some own nothing but padding, and four have no micro-batch.
  const Layout layout = make_layout(settings.model, 9);
  ASSERT_TRUE(std::ranges::none_of(layout.pieces(3), [](const Piece& piece) { return piece.unit == root_unit; }));

  Backend backend = open_backend(world(), settings);
  for (const Precision precision : precisions) {
    settings.sharding.precision = precision;
    Settings other = settings;
    ++other.seed;
    const History baselines[] = {train_alone(backend.device(), settings, steps),
                                 train_alone(backend.device(), other, steps)};
    EXPECT_NE(baselines[0], baselines[1]);
    EXPECT_GT(*std::min_element(baselines[0].norms.begin(), baselines[0].norms.end()), settings.optimizer.clip);
    EXPECT_LT(baselines[0].losses.back(), 0.7 * baselines[0].losses.front());
    for (const int first_size : {1, 2, 3, 4, 9}) check_split(settings, baselines, first_size);
  }
}

}  // namespace
