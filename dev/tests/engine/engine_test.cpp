// The sharding engine, on all of the job's ranks and on any backend.
#include <thread>

#include "dev/tests/engine/mpi_test.h"
#include "kernels/cpu/device.h"
#include "src/checkpoint/manifest.h"
#include "src/checkpoint/state_copy.h"
#include "src/plan/plan.h"

namespace {

// Calls test(settings) for every stage and precision.
void for_each_setting(Settings settings, const std::function<void(const Settings&)>& test) {
  for (const Precision precision : precisions) {
    settings.sharding.precision = precision;
    for (settings.sharding.stage = 0; settings.sharding.stage <= 3; ++settings.sharding.stage) {
      SCOPED_TRACE(label(settings, world()));
      test(settings);
    }
  }
}

// Runs the communication stream late at random, and fills with NaN whatever a collective is about to
// overwrite or has finished reading. Any use of a buffer outside its two events then shows in the bits.
class HostileCommunicator final : public Communicator {
 public:
  HostileCommunicator(Backend& backend, u64 seed)
      : Communicator(backend.device(), world()), inner_(backend.comm()), random_{seed} {}

  void carry(const Collective& c) override {
    const i64 share = c.whole.size() / size();
    for (i64 at = 0; c.kind == Collective::all_gather && at < c.whole.size(); at += share) {
      if (c.whole.slice(at, 0).data != c.part.data) poison(c.whole.slice(at, share));
    }
    // A lone rank receives its own gradient where that lies.
    const bool exchanges = c.kind == Collective::all_to_all && c.part.data != c.whole.data;
    if (exchanges) poison(c.part);
    dawdle();
    inner_.carry(c);
    for (i64 at = c.offset; exchanges && at < c.whole.size(); at += share) {
      poison(c.whole.slice(at, c.part.cols));
    }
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
    if (s.sharding.stage == 0) baseline = train_alone(backend.device(), s, 3);
    s.sharding.recompute = s.sharding.stage % 2 ? Recompute::block : Recompute::none;
    EXPECT_EQ(Trial(backend, s).train(3), baseline);
  });
}

TEST_F(Engine, ALlamaHasTheBaselinesBitsToo) {
  for (const bool tied : {false, true}) {
    Settings llama = as_llama(settings);
    llama.model.tied = tied;
    llama.model.head_norms = llama.model.mlp_bias = !tied;
    llama.sharding.precision = tied ? Precision::bf16_lean : Precision::fp32;
    const History baseline = train_alone(backend.device(), llama, 2);
    for (llama.sharding.stage = tied ? 3 : 0; llama.sharding.stage <= 3; ++llama.sharding.stage) {
      llama.sharding.recompute = llama.sharding.stage % 2 ? Recompute::block : Recompute::none;
      HostileCommunicator comm(backend, llama.sharding.stage);
      Trial trial(backend.device(), comm, llama);
      EXPECT_EQ(trial.train(2), baseline) << label(llama, world());
      EXPECT_EQ(trial.trainer.step(3, trial.data).wire_bytes, make_plan(llama, world().size()).wire_bytes());
    }
  }
}

// Each family takes its turn with every precision. The Llama's q and v leave a gap between them in its fused matrix.
TEST_F(Engine, LoraHasTheBaselinesBits) {
  Backend larger = open_backend(world(), with_lora(as_llama(settings)));
  History baseline;
  for_each_setting(with_lora(settings), [&](Settings s) {
    if (s.sharding.precision != Precision::bf16) s = as_llama(s);
    if (s.sharding.precision == Precision::fp32) s.lora.modules = "q_proj,v_proj,1.mlp.up_proj,down_proj";
    if (s.sharding.stage == 0) baseline = train_alone(larger.device(), s, 2);
    s.sharding.recompute = s.sharding.stage % 2 ? Recompute::block : Recompute::none;
    HostileCommunicator comm(larger, s.sharding.stage);
    Trial trial(larger.device(), comm, s);
    EXPECT_EQ(trial.train(2), baseline);
    EXPECT_EQ(trial.trainer.step(3, trial.data).wire_bytes, make_plan(s, world().size()).wire_bytes());
  });
}

// On most numbers of ranks, slices end within blocks of 64 weights.
TEST_F(Engine, ABaseInFourBitsHasTheBaselinesBits) {
  Settings s = with_lora(as_llama(settings));
  s.model.width = s.model.mlp_width = 64;
  s.model.head_size = 32;
  s.lora.quantize = Quantize::nf4;
  Backend larger = open_backend(world(), s);
  for (const Precision precision : {Precision::fp32, Precision::bf16}) {
    s.sharding.precision = precision;
    const History baseline = train_alone(larger.device(), s, 1);
    for (const i64 stage : {2, 3}) {
      s.sharding.stage = stage;
      s.sharding.recompute = stage == 3 ? Recompute::block : Recompute::none;
      HostileCommunicator comm(larger, stage);
      Trial trial(larger.device(), comm, s);
      EXPECT_EQ(trial.train(1), baseline) << label(s, world());
      EXPECT_EQ(trial.trainer.step(2, trial.data).wire_bytes, make_plan(s, world().size()).wire_bytes());
    }
  }
}

// Of the products, only x A' is both scaled and transposed, and only a thin one sums as few terms as the rank.
TEST_F(Engine, LoraSavesItsProjectionsAndOnAGpuNoThinProductAdds) {
  Settings s = with_lora(as_llama(settings));
  s.model.qkv_bias = s.model.out_bias = s.model.mlp_bias = false;
  s.data.batch_tokens = s.data.micro_batch_tokens();
  Backend own = open_backend(world(), s);
  i64 projections = 0, thin_additions = 0;
  own.device().observer = [&](const Work& work, const std::function<void()>& queue) {
    if (const auto* product = std::get_if<Multiply>(work.op)) {
      projections += product->transpose_b && product->scale != 1;
      thin_additions += product->add && product->a.cols == s.lora.rank;
    }
    queue();
  };
  Trial trial(own, s);
  trial.trainer.step(1, trial.data);
  EXPECT_EQ(projections, 4 * s.model.layers);  // One for each matrix of a block, in the forward pass.
  EXPECT_EQ(thin_additions == 0, s.device.is_gpu());
}

// Without biases, a GPU's thin products go first. Those of q and v alone cannot, since they leave out k's columns.
TEST_F(Engine, AgreesWithTheCpuOnLoraWithoutBiases) {
  const std::unique_ptr<Device> cpu = make_cpu_device(1);
  Settings s = with_lora(as_llama(settings));
  s.model.qkv_bias = s.model.out_bias = s.model.mlp_bias = false;
  for (const char* modules : {"", "q_proj,v_proj,down_proj"}) {
    s.lora.modules = modules;
    Settings on_cpu = s;
    on_cpu.device.kind = DeviceKind::cpu;
    const History expected = train_alone(*cpu, on_cpu, 2), actual = train_alone(backend.device(), s, 2);
    EXPECT_LE(reference::error(actual.losses, expected.losses), 1e-5) << modules;
    EXPECT_LE(reference::error(actual.norms, expected.norms), 1e-5) << modules;
  }
}

TEST_F(Engine, LoraFollowsTheBaselineWithNativeReduction) {
  Settings s = with_lora(settings);
  Backend larger = open_backend(world(), s);
  const History baseline = train_alone(larger.device(), s, 3);
  s.sharding.reduce = Reduce::native;
  for (const i64 stage : {0, 3}) {
    s.sharding.stage = stage;
    EXPECT_LE(reference::error(Trial(larger, s).train(3).losses, baseline.losses), 1e-5) << stage;
  }
}

TEST_F(Engine, DelaysAndPoisonChangeNoBit) {
  const History baseline = train_alone(backend.device(), settings, 3);
  for (const u64 seed : {0, 1}) {
    for (settings.sharding.stage = 0; settings.sharding.stage <= 3; ++settings.sharding.stage) {
      HostileCommunicator comm(backend, seed);
      EXPECT_EQ(Trial(backend.device(), comm, settings).train(3), baseline) << label(settings, world());
    }
  }
}

TEST_F(Engine, AgreesWithTheCpuWithinRounding) {
  const std::unique_ptr<Device> cpu = make_cpu_device(1);
  for (const Precision precision : precisions) {
    settings.sharding.precision = precision;
    Settings on_cpu = settings;
    on_cpu.device.kind = DeviceKind::cpu;
    const History expected = train_alone(*cpu, on_cpu, 4), actual = Trial(backend, settings).train(4);
    const double limit = precision == Precision::fp32 ? 1e-5 : 2e-2;
    EXPECT_LE(reference::error(actual.losses, expected.losses), limit);
    EXPECT_LE(reference::error(actual.norms, expected.norms), limit);
  }
}

// Raw gradients, at steps 1 and 2: Adam and clipping would hide a wrong scale, and a sum that is not reset.
TEST_F(Engine, NativeReductionAgreesWithinRounding) {
  settings.optimizer.lr = 0;
  for_each_setting(settings, [&](Settings s) {
    Trial ordered(backend, s);
    s.sharding.reduce = Reduce::native;
    Trial native(backend, s);
    for (const i64 step : {1, 2}) {
      const double loss = ordered.trainer.step(step, ordered.data).loss;
      EXPECT_EQ(native.trainer.step(step, native.data).loss, loss);
      const reference::Weights actual = native.gradients();
      for (const auto& [name, expected] : ordered.gradients()) {
        // A few bf16 roundings of partial sums, which can be larger than the sum.
        EXPECT_LE(reference::error(actual.at(name), expected), s.sharding.precision == Precision::fp32 ? 1e-6 : 0.05)
            << name;
      }
    }
  });
}

TEST_F(Engine, NativeTrainingFollowsTheBaseline) {
  const History baseline = train_alone(backend.device(), settings, 4);
  settings.sharding.reduce = Reduce::native;
  for (settings.sharding.stage = 0; settings.sharding.stage <= 3; ++settings.sharding.stage) {
    EXPECT_LE(reference::error(Trial(backend, settings).train(4).losses, baseline.losses), 1e-5)
        << settings.sharding.stage;
  }
}

TEST_F(Engine, NormCountsEachParameterOnce) {
  for (const Reduce reduce : {Reduce::ordered, Reduce::native}) {
    settings.sharding.reduce = reduce;
    for_each_setting(settings, [&](const Settings& s) {
      Trial trial(backend, s);
      EXPECT_EQ(reduce_constants(trial.trainer, [](i64 j) { return j == 2; }),
                std::sqrt(trial.trainer.layout.parameter_count));
    });
  }
}

// A ring in bf16 would give 256.
TEST_F(Engine, Bf16GradientsAreSummedInFp32) {
  settings.sharding.precision = Precision::bf16;
  settings.data.batch_tokens = 8 * settings.data.micro_batch * settings.data.seq_len;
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
      settings.model.layers = layers;
      settings.sharding.reduce = reduce;
      for_each_setting(settings, [&](const Settings& s) {
        if (s.sharding.precision == Precision::fp32)
          return;  // The other two tell the gradients' type from the weights'.
        Trial trial(backend, s);
        trial.trainer.validate(trial.data, 1);
        EXPECT_EQ(trial.trainer.step(1, trial.data).wire_bytes, make_plan(s, world().size()).wire_bytes());
      });
    }
  }
}

// The token table here is several blocks, so its gradient travels in pieces.
TEST_F(Engine, RootLargerThanABlock) {
  settings.model = {.layers = 1, .heads = 1, .width = 3, .context = 4001, .vocab = 251};
  Backend larger = open_backend(world(), settings);
  EXPECT_EQ(Trial(larger, settings).train(2), train_alone(larger.device(), settings, 2));
}

TEST_F(Engine, NaNOnOneRankLeavesAllStateUntouched) {
  for_each_setting(settings, [&](const Settings& s) {
    if (s.sharding.stage == 0) return;  // There each rank's copy would have to be spoiled.
    Trial trial(backend, s);
    if (world().is_leader()) upload_floats(backend.device(), trial.trainer.fsdp.state(1, {0, 1}).weights, {NAN});
    const std::string before = hash_state(trial.trainer.fsdp, {State::master});
    EXPECT_FALSE(trial.trainer.step(1, trial.data).usable);
    EXPECT_EQ(hash_state(trial.trainer.fsdp, {State::master}), before);
    const Range mine = trial.trainer.fsdp.owned(2);
    EXPECT_EQ(read_state(trial.trainer.fsdp, State::variance, 2, mine), std::vector<float>(mine.size()));
  });
}

// On a GPU the update is still queued when the copy is taken. The copy is read at once, and again after the next
// update.
TEST_F(Engine, ASavesCopyHasTheBitsOfItsStep) {
  for_each_setting(settings, [&](const Settings& s) {
    if (s.sharding.stage != (s.sharding.precision == Precision::fp32 ? 0 : 3)) return;
    Trial trial(backend, s);
    const Fsdp& fsdp = trial.trainer.fsdp;
    StateCopy copy(fsdp, INT64_MAX);
    const auto all_of = [&](const auto& read) {
      std::vector<std::vector<float>> values;
      for (const Piece& piece : fsdp.layout.pieces(fsdp.comm.rank())) {
        for (const auto& [state, suffix] : saved_states) values.push_back(read(state, piece));
      }
      return values;
    };
    const auto from_copy = [&](State state, const Piece& piece) { return copy.read(state, piece); };
    const auto live = [&](State state, const Piece& piece) {
      return read_state(fsdp, state, piece.unit, piece.in_unit());
    };

    trial.trainer.step(1, trial.data);
    copy.take();
    const auto copied = all_of(from_copy);
    EXPECT_EQ(copied, all_of(live));
    trial.trainer.step(2, trial.data);
    fsdp.comm.host();
    EXPECT_EQ(all_of(from_copy), copied);
  });
}

// This is how a save tests its weights.
TEST_F(Engine, APassOverTheNextBatchHasThatStepsLossAndChangesNothing) {
  for_each_setting(settings, [&](const Settings& s) {
    if (s.sharding.precision != Precision::bf16) return;
    Trial trial(backend, s);
    const double tested = trial.trainer.loss_on_batch_of(1, trial.data);
    const History history = trial.train(1);
    EXPECT_EQ(history, Trial(backend, s).train(1));
    EXPECT_EQ(history.losses[0], tested);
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
  backend.comm().host();
}

}  // namespace
