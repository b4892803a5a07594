// Real sizes on the emulator, checked without being run: every launch's geometry, every pointer and extent,
// with offsets past 2^31 and 2^32.
#include "dev/emulator/control.h"
#include "dev/tests/engine/mpi_test.h"

namespace {

TEST(RealSizes, LaunchesAreLegal) {
  emulator::set_dry_run(true);
  for (const auto& [model, B] : {std::pair{"d12", 64}, {"d48", 16}, {"d84", 64}, {"llama:8b", 16}}) {
    for (const Precision precision : precisions) {
      Settings settings;
      settings.device.kind = DeviceKind::cuda;
      settings.sharding.precision = precision;
      settings.model = named_model(model).value();
      settings.data.micro_batch = B;
      settings.data.seq_len = 1024;
      settings.data.batch_tokens = B * 1024 * world().size();
      settings.optimizer = completed_schedule(settings, 0);
      Backend backend(world(), settings, place_ranks(world(), settings.device));
      Trainer trainer(backend.device(), backend.comm(), settings);
      const Corpus corpus = made_up_corpus(256);

      emulator::counts() = {};
      trainer.step(1, Loader(corpus, settings.data, 256));
      EXPECT_GT(trainer.memory.arena.used.total(), i64{1} << 32);
      EXPECT_EQ(emulator::counts().matmuls, 12 * settings.model.layers + 3 * B * 1024 / 8192) << model;
      EXPECT_EQ(emulator::counts().cudnn_calls >= 2 * settings.model.layers, precision != Precision::fp32) << model;
    }
  }
  emulator::set_dry_run(false);
}

}  // namespace
