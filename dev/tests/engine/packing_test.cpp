// Whole passes over packed conversations, on any backend. In bf16 on a GPU they go through cuDNN.
#include "dev/tests/engine/mpi_test.h"
#include "dev/tests/scratch.h"

namespace {

using Row = std::vector<std::uint32_t>;

// The second half of a conversation counts.
Row conversation(i64 length, u64 seed) {
  Row tokens(length);
  for (i64 t = 0; t < length; ++t) tokens[t] = Random{seed}.at(t).bits % 11 | (2 * t >= length ? counts : 0);
  tokens[0] |= begins;
  return tokens;
}

Row joined(std::initializer_list<Row> conversations) {
  Row row;
  for (const Row& tokens : conversations) row.insert(row.end(), tokens.begin(), tokens.end());
  return row;
}

class Packing : public ScratchTest, public testing::WithParamInterface<std::tuple<bool, Precision>> {
 protected:
  Packing() {
    if (std::get<0>(GetParam())) settings = as_llama(settings);
    settings.model.layers = 2;
    settings.model.heads = 2;
    settings.model.width = 16;
    settings.model.context = settings.data.seq_len = 20;
    if (settings.model.head_size != unset) settings.model.head_size = 8;
    settings.data.micro_batch = 1;
    settings.data.has_rows = settings.data.packed = true;
    settings.sharding.precision = std::get<1>(GetParam());
  }

  Corpus corpus_of(const std::vector<Row>& rows) {
    settings.data.batch_tokens = std::ssize(rows) * settings.data.seq_len;
    const fs::path path = folder / cat(files_++, ".bin");
    put(path, packed_file(rows, 20));
    return {"-i", path};
  }

  Settings settings = test_settings();
  const Row a = conversation(7, 1), b = conversation(9, 2), c = conversation(5, 3), d = conversation(4, 4);

 private:
  int files_ = 0;
};

TEST_P(Packing, AStepIsThatOfItsConversationsOneByOne) {
  Backend backend = open_backend(world(), settings);
  const Corpus packed = corpus_of({joined({a, b, c}), d});
  Trial together(backend, settings);
  const StepResult actual = together.trainer.step(1, Loader(packed, settings.data, 11));

  const Corpus single = corpus_of({a, b, c, d});
  Trial alone(backend, settings);
  const StepResult expected = alone.trainer.step(1, Loader(single, settings.data, 11));
  const bool exact = settings.sharding.precision == Precision::fp32;
  EXPECT_EQ(actual.counted, 3 + 4 + 2 + 2);
  EXPECT_EQ(actual.computed, settings.device.is_gpu() ? 2 * 128 : 20 + 3);
  EXPECT_NEAR(actual.loss, expected.loss, exact ? 2e-6 : 4e-3);
  EXPECT_NEAR(actual.grad_norm / expected.grad_norm, 1, exact ? 1e-5 : 2e-2);
}

TEST_P(Packing, OtherTokensInOneConversationChangeNoBitOfItsNeighboursLogits) {
  Backend backend = open_backend(world(), settings);
  const auto logits_beside = [&](Row first) {
    // Only the neighbour counts, so the head's rows are its own, and a validation leaves their logits in place.
    for (std::uint32_t& token : first) token &= ~counts;
    const Corpus corpus = corpus_of({joined({first, b})});
    Trial trial(backend, settings);
    trial.trainer.validate(Loader(corpus, settings.data, 11), 1);
    const Tensor& logits = trial.trainer.memory.activations.logits;
    // On a GPU the head takes whole tiles, which here is every row.
    return download_floats(backend.device(), logits.row_range(settings.device.is_gpu() ? 7 + 4 : 0, 4));
  };
  const std::vector<float> logits = logits_beside(a);
  EXPECT_GT(std::ranges::max(logits), 0);
  EXPECT_EQ(logits_beside(conversation(7, 5)), logits);
}

TEST_P(Packing, AGpuMasksOnlyThePassesInWhichALaterConversationCounts) {
  settings.data.micro_batch = 2;
  Backend backend = open_backend(world(), settings);
  bool masked = false;
  backend.device().observer = [&](const Work& work, const std::function<void()>& queue) {
    if (const auto* attention = std::get_if<AttentionBackward>(work.op)) masked = attention->shape.packed;
    queue();
  };
  const auto is_masked = [&](const std::vector<Row>& rows) {
    const Corpus corpus = corpus_of(rows);
    Trial(backend, settings).trainer.step(1, Loader(corpus, settings.data, 11));
    return masked;
  };
  const Row silent{1 | begins, 2};
  EXPECT_TRUE(is_masked({a, joined({b, c})}));
  EXPECT_TRUE(is_masked({joined({silent, a}), b}));
  EXPECT_EQ(is_masked({a, b}), !settings.device.is_gpu());
  EXPECT_EQ(is_masked({a, joined({b, silent})}), !settings.device.is_gpu());
}

TEST_P(Packing, ShardingAndRecomputationChangeNoBit) {
  // Two rows a pass leave the head fewer rows than the pass has, on a GPU too. In the last pass nothing counts.
  settings.data.micro_batch = 2;
  const Row silent{1 | begins, 2};
  const Corpus corpus = corpus_of({joined({a, c}), d, joined({d, b, a}), b, silent, silent});
  Backend backend = open_backend(world(), settings);
  const auto hash_after_training = [&](Communicator& comm) {
    Trial trial(backend.device(), comm, settings);
    const Loader loader(corpus, settings.data, 11);
    for (const i64 step : {1, 2}) EXPECT_TRUE(trial.trainer.step(step, loader).usable);
    return hash_state(trial.trainer.fsdp, {State::master, State::mean});
  };
  settings.sharding.recompute = Recompute::block;
  const std::string sharded = hash_after_training(backend.comm());

  Group self(MPI_COMM_SELF);
  Communicator alone(backend.device(), self);
  settings.sharding.stage = 0;
  settings.sharding.recompute = Recompute::none;
  EXPECT_EQ(hash_after_training(alone), sharded);
}

INSTANTIATE_TEST_SUITE_P(Families, Packing,
                         testing::Combine(testing::Bool(), testing::Values(Precision::fp32, Precision::bf16)));

}  // namespace
