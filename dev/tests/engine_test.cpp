// The sharding engine, on all of the job's ranks and on any backend.
#include <thread>

#include "dev/tests/mpi_test.h"
#include "kernels/cpu/device.h"
#include "src/optimizer.h"

namespace {

// Calls test(settings) for every stage and precision.
void for_each_setting(Settings settings, const std::function<void(const Settings&)>& test) {
  for (const Precision precision : precisions) {
    settings.precision = precision;
    for (settings.stage = 0; settings.stage <= 3; ++settings.stage) {
      SCOPED_TRACE(label(settings, world()));
      test(settings);
    }
  }
}

// Feeds the engine a step whose micro-batch j has the gradient value(j) in every parameter. Returns the norm.
double reduce_constants(Trainer& trainer, const std::function<float(i64)>& value) {
  const i64 G = trainer.settings.micro_batches(), N = trainer.comm.size();
  for (i64 first = 0; first < G; first += N) {
    trainer.fsdp.begin_round({1, first, std::min(N, G - first), first + N >= G});
    for (i64 unit = 0; unit < trainer.layout.unit_count(); ++unit) {
      const Tensor gradient = trainer.fsdp.acquire_gradient(unit);
      const i64 j = first + trainer.comm.rank();
      for (const Parameter& p : trainer.layout.units[unit].parameters) {
        upload_floats(trainer.device, gradient.slice(p.offset, p.size()),
                      std::vector<float>(p.size(), j < G ? value(j) : NAN));
      }
      trainer.fsdp.reduce_gradient(unit);
    }
  }
  trainer.device.fill(trainer.memory.totals, 0, Stream::comm);
  add_gradient_squares(trainer.device, trainer.fsdp, trainer.memory.totals.as<Totals>());
  trainer.comm.all_reduce(trainer.memory.totals);
  trainer.comm.drain();
  Totals totals{};
  trainer.device.download(&totals, trainer.memory.totals);
  return std::sqrt(totals.squares.value());
}

// Runs the communication stream late at random, and fills with NaN whatever a collective is about to
// overwrite or has finished reading. Any use of a buffer outside its two events then shows in the bits.
class HostileTransport final : public Transport {
 public:
  HostileTransport(Device& device, Communicator& inner, u64 seed) : device_(device), inner_(inner), random_{seed} {}

  void all_gather(const Tensor& whole, const Tensor& mine) override {
    for (i64 at = 0; at < whole.size(); at += mine.size()) {
      if (whole.slice(at, 0).data != mine.data) poison(whole.slice(at, mine.size()));
    }
    dawdle();
    inner_.all_gather(whole, mine);
  }
  void all_to_all(const Tensor& received, const Tensor& whole, i64 offset) override {
    poison(received);
    dawdle();
    inner_.all_to_all(received, whole, offset);
    for (i64 at = offset; at < whole.size(); at += whole.size() / received.rows) poison(whole.slice(at, received.cols));
  }
  void reduce_scatter(const Tensor& whole) override {
    dawdle();
    inner_.reduce_scatter(whole);
  }
  void all_reduce(const Tensor& values) override {
    dawdle();
    inner_.all_reduce(values);
  }

 private:
  void poison(const Tensor& tensor) { device_.fill(tensor, 0xff, Stream::comm); }
  void dawdle() {
    const std::chrono::microseconds delay(random_.at(calls_++).bits % 3 == 0 ? 1500 : 0);
    if (random_.bits % 2 == 0) {
      device_.call_on_host([=] { std::this_thread::sleep_for(delay); });
    } else {
      std::this_thread::sleep_for(delay);  // Compute is late instead.
    }
  }

  Device& device_;
  Communicator& inner_;
  const Random random_;
  u64 calls_ = 0;
};

class Engine : public testing::Test {
 protected:
  Settings settings = test_settings();
  Backend backend = open_backend(world(), settings);
};

TEST_F(Engine, EveryStageHasTheBaselinesBits) {
  History baseline;
  for_each_setting(settings, [&](Settings s) {
    if (s.stage == 0) baseline = train_alone(backend.device(), s, 3);
    s.recompute = s.stage % 2 ? Recompute::block : Recompute::none;
    EXPECT_EQ(Trial(backend, s).train(3), baseline);
  });
}

TEST_F(Engine, DelaysAndPoisonChangeNoBit) {
  const History baseline = train_alone(backend.device(), settings, 3);
  for (const u64 seed : {0, 1}) {
    for (settings.stage = 0; settings.stage <= 3; ++settings.stage) {
      Communicator comm(backend.device(), world(),
                        std::make_unique<HostileTransport>(backend.device(), backend.comm(), seed));
      EXPECT_EQ(Trial(backend.device(), comm, settings).train(3), baseline) << label(settings, world());
    }
  }
}

TEST_F(Engine, AgreesWithTheCpuWithinRounding) {
  const std::unique_ptr<Device> cpu = make_cpu_device(1);
  for (const Precision precision : precisions) {
    settings.precision = precision;
    Settings on_cpu = settings;
    on_cpu.device = DeviceKind::cpu;
    const History expected = train_alone(*cpu, on_cpu, 4), actual = Trial(backend, settings).train(4);
    const double limit = precision == Precision::fp32 ? 1e-5 : 2e-2;
    EXPECT_LE(reference::error(actual.losses, expected.losses), limit);
    EXPECT_LE(reference::error(actual.norms, expected.norms), limit);
  }
}

// Raw gradients, at steps 1 and 2: Adam and clipping would hide a wrong scale, and a sum that is not reset.
TEST_F(Engine, NativeReductionAgreesWithinRounding) {
  settings.lr = 0;
  for_each_setting(settings, [&](Settings s) {
    Trial ordered(backend, s);
    s.reduce = Reduce::native;
    Trial native(backend, s);
    for (const i64 step : {1, 2}) {
      const double loss = ordered.trainer.step(step, ordered.data).loss;
      EXPECT_EQ(native.trainer.step(step, native.data).loss, loss);
      const reference::Weights actual = native.gradients();
      for (const auto& [name, expected] : ordered.gradients()) {
        // A few bf16 roundings of partial sums, which can be larger than the sum.
        EXPECT_LE(reference::error(actual.at(name), expected), s.precision == Precision::fp32 ? 1e-6 : 0.05) << name;
      }
    }
  });
}

TEST_F(Engine, NativeTrainingFollowsTheBaseline) {
  const History baseline = train_alone(backend.device(), settings, 4);
  settings.reduce = Reduce::native;
  for (settings.stage = 0; settings.stage <= 3; ++settings.stage) {
    EXPECT_LE(reference::error(Trial(backend, settings).train(4).losses, baseline.losses), 1e-5) << settings.stage;
  }
}

TEST_F(Engine, NormCountsEachParameterOnce) {
  for (const Reduce reduce : {Reduce::ordered, Reduce::native}) {
    settings.reduce = reduce;
    for_each_setting(settings, [&](const Settings& s) {
      Trial trial(backend, s);
      EXPECT_EQ(reduce_constants(trial.trainer, [](i64 j) { return j == 2; }),
                std::sqrt(trial.trainer.layout.parameter_count));
    });
  }
}

// A ring in bf16 would give 256.
TEST_F(Engine, Bf16GradientsAreSummedInFp32) {
  settings.precision = Precision::bf16;
  settings.batch_tokens = 8 * settings.micro_batch * settings.seq_len;
  for (i64 place = 0; place < 8; ++place) {
    Trial trial(backend, settings);
    reduce_constants(trial.trainer, [&](i64 j) { return j == place ? 256 : 1; });
    for (const auto& [name, values] : trial.gradients())
      EXPECT_EQ(values, reference::Values(values.size(), 263)) << name;
  }
}

TEST_F(Engine, SendsWhatThePlanSays) {
  for (const i64 layers : {1, 4}) {
    for (const Reduce reduce : {Reduce::ordered, Reduce::native}) {
      settings.shape.layers = layers;
      settings.reduce = reduce;
      for_each_setting(settings, [&](const Settings& s) {
        if (s.precision == Precision::fp32) return;  // The other two tell the gradients' type from the weights'.
        Trial trial(backend, s);
        trial.trainer.validate(trial.data, 1);
        EXPECT_EQ(trial.trainer.step(1, trial.data).wire_bytes, make_plan(s, world().size()).wire_bytes);
      });
    }
  }
}

// The token table here is several blocks, so its gradient travels in pieces.
TEST_F(Engine, RootLargerThanABlock) {
  settings.shape = {.layers = 1, .heads = 1, .width = 3, .context = 4001, .vocab = 251};
  Backend larger = open_backend(world(), settings);
  EXPECT_EQ(Trial(larger, settings).train(2), train_alone(larger.device(), settings, 2));
}

TEST_F(Engine, NaNOnOneRankLeavesAllStateUntouched) {
  for_each_setting(settings, [&](const Settings& s) {
    if (s.stage == 0) return;  // There each rank's copy would have to be spoiled.
    Trial trial(backend, s);
    if (world().is_leader()) upload_floats(backend.device(), trial.trainer.fsdp.state(1, {0, 1}).weights, {NAN});
    const std::string before = weights_hash(trial.trainer);
    EXPECT_FALSE(trial.trainer.step(1, trial.data).updated);
    EXPECT_EQ(weights_hash(trial.trainer), before);
    const Range mine = trial.trainer.fsdp.owned(2);
    EXPECT_EQ(read_state(trial.trainer, State::variance, 2, mine), std::vector<float>(mine.size()));
  });
}

TEST_F(Engine, RefusesMisuse) {
  Trial trial(backend, settings);
  Fsdp& fsdp = trial.trainer.fsdp;
  EXPECT_THROW(fsdp.release(1), Error);
  EXPECT_THROW(fsdp.reduce_gradient(1), Error);
  fsdp.acquire(1);
  EXPECT_THROW(fsdp.acquire(1), Error);
  EXPECT_THROW(fsdp.prefetch(3), Error);
  backend.comm().drain();
}

}  // namespace
