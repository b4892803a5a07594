// Real sizes on the emulator, checked without being run: every launch's geometry, every pointer and extent,
// with offsets past 2^31 and 2^32.
#include "dev/emulator/control.h"
#include "dev/tests/mpi_test.h"

namespace {

TEST(RealSizes, LaunchesAreLegal) {
  emulator::set_dry_run(true);
  for (const auto& [model, B] : {std::pair{"d12", 64}, {"d48", 16}, {"d84", 64}}) {
    for (const Precision precision : precisions) {
      Settings settings;
      settings.device = DeviceKind::cuda;
      settings.precision = precision;
      settings.shape = named_shape(model).value();
      settings.micro_batch = B;
      settings.batch_tokens = B * 1024 * world().size();
      complete_batch(settings);
      complete_schedule(settings, 0);
      Backend backend(world(), settings, place_ranks(world(), settings));
      Trainer trainer(backend.device(), backend.comm(), settings);
      const Corpus corpus = made_up_corpus(256);

      emulator::counts() = {};
      trainer.step(1, Loader(corpus, settings, true));
      EXPECT_GT(trainer.memory.bytes.total(), i64{1} << 32);
      EXPECT_EQ(emulator::counts().matmuls, 12 * settings.shape.layers + 3 * B * 1024 / 8192) << model;
    }
  }
  emulator::set_dry_run(false);
}

}  // namespace
