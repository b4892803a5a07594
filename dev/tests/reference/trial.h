// Small training runs inside one process, for test_gpt and the engine's tests.
#pragma once

#include "dev/tests/reference/model.h"
#include "kernels/floats.h"
#include "src/comm/two_levels.h"
#include "src/fsdp/state.h"
#include "src/setup/defaults.h"
#include "src/train/backend.h"
#include "src/train/sampler.h"

// Sizes that nothing divides. Five micro-batches a step, and a limit that the norm exceeds.
inline Settings awkward_settings(DeviceKind device) {
  Settings s;
  s.device.kind = device;
  s.sharding.precision = Precision::fp32;
  s.model = {.layers = 3, .heads = 3, .width = 9, .context = 7, .vocab = 11};
  s.data.seq_len = 5;
  s.data.micro_batch = 2;
  s.data.batch_tokens = 50;
  s.optimizer.lr = 1e-2;
  s.optimizer.clip = 0.05;
  s.sampling.generate = 8;
  s.device.threads = 1;
  s.data = completed_batch(s);
  s.optimizer = completed_schedule(s, 0);
  return s;
}

// The same for the Llama family, with everything switched on that some member of it has.
inline Settings as_llama(Settings s) {
  s.model = {.layers = 3,
             .heads = 2,
             .width = 9,
             .context = 7,
             .vocab = 11,
             .family = FamilyKind::llama,
             .kv_heads = 1,
             .mlp_width = 13,
             .tied = false,
             .rope = {.theta = 30},
             .head_size = 6,
             .qkv_bias = true,
             .out_bias = true,
             .mlp_bias = true,
             .head_norms = true};
  return s;
}

inline Settings with_lora(Settings s) {
  s.lora = {.rank = 3, .alpha = 4.5};
  return s;
}

// Tokens with something to learn: each tends to follow from the one before.
inline Corpus made_up_corpus(i64 vocab) {
  std::string text(3001, '\0');
  for (size_t i = 1; i < text.size(); ++i) {
    const u64 random = Random{7}.at(i).bits;
    text[i] = static_cast<char>((random % 4 ? static_cast<unsigned char>(text[i - 1]) * 3 + 1 : random >> 8) % vocab);
  }
  return Corpus::of_text("a made-up text", text);
}

// Weights large enough, biases and norms included, that every term of the model matters. They are exact in bf16.
inline Source lively_weights(i64 width) {
  return [=](const Piece& piece, std::span<float> values) {
    const float deviation = piece.parameter->is_matrix ? 0.6F / std::sqrt(static_cast<float>(width)) : 0.2F;
    for (i64 i = 0; i < piece.count; ++i) {
      values[i] = widen(narrow<bf16>(piece.parameter->init.mean +
                                     deviation * Random{1}.at(piece.parameter->id).at(piece.first + i).normal()));
    }
  };
}

struct History {
  std::vector<double> losses, norms;
  double validation_loss;
  std::vector<int> sample;
  std::string weights_hash;

  bool operator==(const History&) const = default;
};

struct Trial {
  Trial(Device& device, Communicator& comm, const Settings& settings)
      : trainer(device, comm, settings), sampling(settings.sampling) {
    for (const bool frozen : {false, true})
      load_state(trainer.fsdp, State::master, lively_weights(settings.model.width), frozen);
  }
  Trial(Backend& backend, const Settings& settings) : Trial(backend.device(), backend.comm(), settings) {}

  History train(i64 steps) {
    History history{};
    for (i64 step = 1; step <= steps; ++step) {
      const StepResult result = trainer.step(step, data);
      history.losses.push_back(result.loss);
      history.norms.push_back(result.grad_norm);
    }
    history.validation_loss = trainer.validate(data, 3).value();
    history.sample = sample(trainer, sampling, {1});
    history.weights_hash = hash_state(trainer.fsdp, {State::master});
    return history;
  }

  // The last step's gradient, before clipping: of every trained parameter, on every rank.
  reference::Weights gradients() {
    reference::Weights all;
    for (const i64 unit : trainer.layout.trained) {
      trainer.comm.host();
      const std::vector<float> mine =
          download_floats(trainer.device, trainer.fsdp.state(unit, trainer.fsdp.owned(unit)).gradients);
      std::string bytes;
      for (const std::string& slice :
           trainer.comm.host().collect(std::string(reinterpret_cast<const char*>(mine.data()), mine.size() * 4)))
        bytes += slice;
      std::vector<float> whole(bytes.size() / 4);
      std::memcpy(whole.data(), bytes.data(), bytes.size());
      for (const Parameter& p : trainer.layout.units[unit].parameters)
        all[p.name].assign(&whole[p.offset], &whole[p.offset] + p.size());
    }
    return all;
  }

  Trainer trainer;
  const SamplingConfig sampling;
  const Corpus corpus = made_up_corpus(trainer.config.model.vocab);
  const Loader data{corpus, trainer.config.data, trainer.config.model.vocab, trainer.config.seed};
};

// The baseline: stage 0 on one rank, on the given rank's own device.
inline History train_alone(Device& device, Settings settings, i64 steps) {
  Group alone(MPI_COMM_SELF);
  Communicator plain(device, alone);
  TwoLevels levels(device, alone, 0, 1,
                   [&](Group& level, bool) { return std::make_unique<Communicator>(device, level); });
  Communicator& comm = settings.sharding.replicas > 1 ? levels : plain;
  settings.sharding.stage = 0;
  settings.sharding.reduce = Reduce::ordered;
  settings.sharding.recompute = Recompute::none;
  return Trial(device, comm, settings).train(steps);
}
