// Layouts, plans and their diagnoses, schedules, and the arithmetic that must not depend on who does it.
#include "src/plan/plan.h"

#include <regex>

#include "dev/tests/scratch.h"
#include "kernels/cuda/workspace.h"
#include "src/fsdp/optimizer.h"
#include "src/model/lora.h"
#include "src/plan/advice.h"
#include "src/setup/defaults.h"
#include "src/setup/flags.h"

namespace {

Settings sized(const ModelConfig& shape, i64 B, Precision precision = Precision::bf16) {
  Settings settings;
  settings.model = shape;
  settings.device.kind = DeviceKind::cuda;
  settings.sharding.precision = precision;
  settings.data.micro_batch = B;
  settings.data = completed_batch(settings);
  return settings;
}

Plan plan_at(Settings settings, i64 stage, i64 ranks) {
  settings.sharding.stage = stage;
  return make_plan(settings, ranks);
}

TEST(Layout, CountsGpt2sParameters) {
  EXPECT_EQ(make_layout(named_model("d12").value(), 7).parameter_count, 124'439'808);
  EXPECT_EQ(make_layout(named_model("gpt3:c12288").value(), 1024).parameter_count, 174'604'836'864 - 47 * 12288);
}

TEST(Layout, CountsThePublishedLlamasParameters) {
  for (const auto& [name, count] : {std::pair<const char*, i64>{"llama:135m", 134'515'008},
                                    {"llama:1b", 1'235'814'400},
                                    {"llama:8b", 8'030'261'248},
                                    {"llama:13b", 13'015'864'320},
                                    {"llama:70b", 70'553'706'496}}) {
    EXPECT_EQ(make_layout(named_model(name).value(), 8).parameter_count, count);
  }
}

TEST(Plan, AnEightBillionLlamaFitsEightGpus) {
  Settings settings = sized(named_model("llama:8b").value(), 1);
  settings.data.batch_tokens = 8 * (settings.data.seq_len = 4096);
  const i64 budget = 80'000'000'000 - library_allowance(8);
  EXPECT_EQ(diagnose(settings, 8, {budget, ""}), "");
  // The two tables have their own two buffers each, and do not set the size of the blocks' five.
  EXPECT_NEAR(make_plan(settings, 8).bytes.buffers / 1e9, 4.20 + 2.18, 0.01);

  const i64 largest = settings.data.micro_batch = largest_micro_batch(settings, 8, budget, false);
  settings.data.batch_tokens = 8 * largest * 4096;
  EXPECT_EQ(diagnose(settings, 8, {budget, ""}), "");
  settings.data.batch_tokens = 8 * ++settings.data.micro_batch * 4096;
  EXPECT_NE(diagnose(settings, 8, {budget, ""}), "");
}

TEST(Layout, SlicesCoverEachElementOnce) {
  for (const i64 ranks : {1, 3, 8, 64}) {
    const Layout layout = make_layout(ModelConfig{2, 3, 21, 9, 131}, ranks);
    std::map<i64, i64> covered;
    for (i64 rank = 0; rank < ranks; ++rank) {
      for (const Piece& piece : layout.pieces(rank)) {
        EXPECT_EQ(piece.first, covered[piece.parameter->id]);
        EXPECT_EQ(piece.in_unit().begin % chunk_size, 0);
        EXPECT_EQ(layout.units[piece.unit].decayed > piece.in_unit().begin, piece.parameter->rows > 1);
        covered[piece.parameter->id] += piece.count;
      }
    }
    for (const Piece& whole : layout.pieces()) EXPECT_EQ(covered[whole.parameter->id], whole.parameter->size());
  }
}

TEST(Plan, ThirteenBillionOnEightRanks) {
  Settings settings = sized({40, 40, 5120, 128, 50257}, 4, Precision::bf16_lean);
  const double expected[] = {12, 5, 3.25, 1.5};
  for (i64 stage = 0; stage <= 3; ++stage) {
    const Plan plan = plan_at(settings, stage, 8);
    EXPECT_NEAR(static_cast<double>(plan.bytes.state()) / plan.parameters, expected[stage], 1e-3);
  }
  settings.sharding.reduce = Reduce::native;
  EXPECT_EQ(plan_at(settings, 2, 8).wire_bytes(), plan_at(settings, 0, 8).wire_bytes());
  EXPECT_NEAR(plan_at(settings, 3, 8).wire_bytes() / plan_at(settings, 0, 8).wire_bytes(), 1.5, 0.05);
}

TEST(Plan, StageThreeTakesUnderAQuarter) {
  Settings settings = sized({24, 8, 512, 32, 256}, 4, Precision::fp32);
  settings.device.kind = DeviceKind::cpu;
  EXPECT_LT(4 * plan_at(settings, 3, 8).bytes.total(), plan_at(settings, 0, 8).bytes.total());
}

TEST(Plan, RecomputationCutsActivationsFivefold) {
  Settings settings = sized(named_model("d48").value(), 16);
  const Plan kept = make_plan(settings, 8);
  settings.sharding.recompute = Recompute::block;
  EXPECT_LT(5 * make_plan(settings, 8).bytes.activations, kept.bytes.activations);
  EXPECT_EQ(make_plan(settings, 8).wire_bytes(), kept.wire_bytes());
}

TEST(Plan, DiagnosesWhatIsTooLarge) {
  const auto verdict = [](const char* model, i64 B, i64 stage, i64 ranks, double gigabytes) {
    Settings settings = sized(named_model(model).value(), B);
    settings.sharding.stage = stage;
    return diagnose(settings, ranks, {static_cast<i64>(gigabytes * 1e9), "here"});
  };
  EXPECT_EQ(verdict("d12", 64, 0, 1, 80), "");
  EXPECT_TRUE(has(verdict("d72", 1, 0, 8, 80), "fits with --stage 1."));
  EXPECT_TRUE(has(verdict("d72", 1, 0, 8, 45), "fits with --stage 2."));
  EXPECT_TRUE(has(verdict("d84", 1, 3, 1, 80), "It fits on 4 ranks"));
  EXPECT_TRUE(has(verdict("d48", 64, 3, 8, 80), "fits with --micro-batch 16."));
  EXPECT_TRUE(has(verdict("gpt3:c12288", 1, 3, 1024, 16), "tensor parallelism"));
  EXPECT_TRUE(has(verdict("gpt3:c12288", 4, 3, 8, 80), "--recompute block --micro-batch 1 on"));
}

Settings long_llama(i64 T, const CardKind& card = {}) {
  Settings settings = sized(named_model("llama:8b").value(), 1);
  settings.data.seq_len = T;
  settings.data.batch_tokens = 8 * T;
  settings.sharding.recompute = Recompute::block;
  settings.device.card = card;
  return settings;
}

TEST(Plan, LongSequencesFitEightGpus) {
  for (const auto& [T, most] : {std::pair{32768, 50e9}, {65536, 72e9}}) {
    const Bytes unknown = make_plan(long_llama(T), 8).bytes;
    EXPECT_LE(unknown.total(), most);
    EXPECT_GE(unknown.attention_scratch + gpu::matmul_workspace, 2.0 * T * T);  // One head's dS.
    for (const CardKind card : {CardKind{80, 92900}, {90, 91900}, {120, 91900}})
      EXPECT_EQ(make_plan(long_llama(T, card), 8).bytes.total(), unknown.total());
    const double linear = 8.0 * 32 * T * 128;
    EXPECT_NEAR(make_plan(long_llama(T, {100, 91900}), 8).bytes.attention_scratch, linear, 4e7);
    EXPECT_NEAR(make_plan(long_llama(T, {90, 92500}), 8).bytes.attention_scratch,
                T == 65536 ? linear : unknown.attention_scratch, 4e7);
    // Where cuDNN will not run, nothing is set aside for it.
    for (const CardKind card : {CardKind{90, 0}, {120, 91800}})
      EXPECT_EQ(make_plan(long_llama(T, card), 8).bytes.attention_scratch, 0);
  }
}

TEST(Plan, AttentionIsCutOnlyAsFarAsItMustBe) {
  const auto part = [](const AttentionShape& shape) {
    const AttentionShape found = gpu::backward_form(shape, {80, 91900}).part;
    return std::array{found.B, found.H, found.K};
  };
  using Part = std::array<i64, 3>;
  EXPECT_EQ(part({64, 1024, 12, 64}), (Part{64, 12, 12}));
  EXPECT_EQ(part({1, 8192, 32, 128, 8}), (Part{1, 32, 8}));
  EXPECT_EQ(part({6, 4096, 32, 128, 8}), (Part{3, 32, 8}));
  EXPECT_EQ(part({2, 16384, 32, 128, 8}), (Part{1, 8, 2}));
  EXPECT_EQ(part({1, 18432, 28, 128, 4}), (Part{1, 4, 4}));  // Qwen2.5 7B: six heads fit, and a group has seven.
  EXPECT_EQ(part({1, 32768, 32, 128, 8}), (Part{1, 2, 2}));
  EXPECT_EQ(part({1, 65536, 32, 128, 8}), (Part{1, 1, 1}));
}

TEST(Plan, AttentionTakesTheCardsFasterEngine) {
  using enum gpu::BackwardEngine;
  const auto engine = [](i64 T, bool packed, const CardKind& card) {
    return gpu::backward_form({1, T, 32, 128, 8, packed}, card).engine;
  };
  for (const i64 T : {1024, 16384, 32768}) EXPECT_EQ(engine(T, false, {90, 92900}), storing) << T;
  EXPECT_EQ(engine(49152, false, {90, 92900}), ordered);
  EXPECT_EQ(engine(49152, true, {90, 92900}), storing);
  EXPECT_EQ(engine(2048, true, {100, 91900}), storing);
  EXPECT_EQ(engine(2048, true, {100, 92801}), blackwell);
}

// What a user does who reads the advice: each flag that it names is given, and so is its number of ranks.
void follow(const std::string& advice, Settings& settings, i64& ranks) {
  const std::regex flag(R"(--([a-z-]+) ([a-z0-9-]+))"), count(R"(on (\d+) ranks)");
  const std::vector<Flag> flags = flags_of(settings);
  for (std::sregex_iterator found(advice.begin(), advice.end(), flag), end; found != end; ++found)
    std::ranges::find(flags, (*found)[1].str(), &Flag::name)->field.set((*found)[2].str());
  if (std::smatch found; std::regex_search(advice, found, count)) ranks = std::stoll(found[1]);
}

bool fits_cards(const Settings& settings, i64 ranks, i64 card) {
  return make_plan(settings, ranks).bytes.total() + library_allowance(ranks) <= card;
}

TEST(Plan, LoraFitsSmallCards) {
  const auto adapted = [](const char* name) {
    Settings settings = sized(named_model(name).value(), 1);
    settings.lora.rank = 16;
    settings.sharding.recompute = Recompute::block;
    return settings;
  };
  EXPECT_TRUE(fits_cards(adapted("llama:8b"), 1, 24'000'000'000));
  EXPECT_TRUE(fits_cards(adapted("llama:70b"), 8, 40'000'000'000));

  const auto in_four_bits = [&](const char* name, i64 ranks) {
    Settings settings = adapted(name);
    settings.lora.quantize = Quantize::nf4;
    return make_plan(settings, ranks).bytes.total();
  };
  EXPECT_LE(in_four_bits("llama:8b", 1), 9.7e9);
  EXPECT_LE(in_four_bits("llama:70b", 1), 56e9);
  EXPECT_LE(in_four_bits("llama:70b", 2), 38e9);
  EXPECT_TRUE(has(diagnose(adapted("llama:8b"), 1, {10'000'000'000, "here"}), "same ranks: --quantize nf4."));
  EXPECT_FALSE(has(diagnose(sized(named_model("llama:8b").value(), 1), 1, {22'000'000'000, "here"}), "--quantize"));

  // The count is PEFT's. A frozen weight takes 2 bytes and nothing else.
  const Plan plan = make_plan(adapted("llama:8b"), 1);
  EXPECT_EQ(plan.trained_parameters, 41'943'040);
  EXPECT_EQ(plan.bytes.weights, 2 * plan.parameters);
  EXPECT_EQ(plan.bytes.gradients + plan.bytes.optimizer, 16 * plan.trained_parameters);
}

TEST(Plan, TheAdviceKeepsToTheUsersCards) {
  Settings settings = sized(named_model("llama:8b").value(), 4);
  settings.data.seq_len = 8192;
  const std::string advice = diagnose(settings, 2, {80'000'000'000 - library_allowance(2), "here"});
  EXPECT_TRUE(has(advice, "It fits with --recompute block --micro-batch 2 --precision bf16-lean.")) << advice;
}

TEST(Plan, EachPieceOfAdviceFits) {
  const char* const models[] = {"d12", "d48", "llama:1b", "llama:8b", "llama:70b"};
  std::map<std::string, int> kinds{{"LoRA", 0}};
  for (u64 draw = 0; draw < 300; ++draw) {
    u64 drawn = 0;
    const auto choose = [&]<class T>(std::initializer_list<T> choices) {
      return choices.begin()[Random{draw}.at(drawn++).bits % choices.size()];
    };
    Settings given = sized(named_model(models[draw % 5]).value(), choose({1, 3, 12, 64}));
    given.sharding.precision = choose({Precision::fp32, Precision::bf16, Precision::bf16, Precision::bf16_lean});
    given.data.seq_len = std::min<i64>(given.model.context, choose({1000, 4096, 20000, 131072}));
    given.data.batch_tokens = choose({1, 5, 8}) * given.data.micro_batch_tokens();
    given.sharding.stage = choose({0, 1, 2, 3, 3});
    const i64 card = choose({16, 24, 40, 80, 141}) * i64{1'000'000'000}, given_ranks = choose({1, 2, 8});
    if (draw % 7 == 0) given.lora.rank = 16;
    std::string advice = diagnose(given, given_ranks, {card - library_allowance(given_ranks), "here"});
    SCOPED_TRACE(cat(draw, ": ", advice));
    ASSERT_EQ(advice.empty(), fits_cards(given, given_ranks, card));
    if (advice.empty()) continue;

    if (const size_t offer = advice.find("Or "); offer != advice.npos) {
      Settings settings = given;
      i64 ranks = given_ranks;
      follow(advice.substr(offer), settings, ranks);
      EXPECT_TRUE(fits_cards(settings, given_ranks, card));
      EXPECT_TRUE(!given.lora.is_on() || settings.lora.quantize == Quantize::nf4);
      advice.resize(offer);
      ++kinds["LoRA"];
    }

    Settings leanest = given;
    leanest.sharding = {3, Reduce::ordered, Recompute::block, Precision::bf16_lean};
    leanest.data.micro_batch = 1;
    const bool names_no_flag = has(advice, "more memory") || has(advice, "tensor parallelism");
    if (names_no_flag || has(advice, "that each have")) {
      EXPECT_FALSE(fits_cards(leanest, given_ranks, card));
    }
    if (names_no_flag) continue;

    Settings settings = given;
    i64 ranks = given_ranks;
    follow(advice, settings, ranks);
    EXPECT_EQ(settings.data.batch_tokens % settings.data.micro_batch_tokens(), 0);
    EXPECT_TRUE(fits_cards(settings, ranks, card));
    for (const char* kind : {"with --stage", "with --micro-batch", "with --recompute block.", "bf16-lean",
                             "--attention own", "--stage 3 on", "--micro-batch 1 on", "--seq-len"})
      kinds[kind] += has(advice, kind) ? 1 : 0;
  }
  for (const auto& [kind, count] : kinds) EXPECT_GT(count, 0) << kind;
}

TEST(Plan, ASmallBudgetIsNotBlamedOnTheLayers) {
  const Settings settings = sized({4, 4, 128, 128, 256}, 4);
  const std::string verdict = diagnose(settings, 8, {0, "here", "First, this. "});
  EXPECT_TRUE(has(verdict, "(here). First, this. "));
  EXPECT_TRUE(has(verdict, "Give each rank more memory"));
  EXPECT_FALSE(has(verdict, "tensor parallelism"));
}

TEST(Schedule, FollowsTheFormulas) {
  Settings s;
  s.optimizer.steps = 110;
  s.optimizer.warmup = 10;
  s.optimizer.lr = 2;
  const auto rate = [&](Schedule schedule, i64 step) {
    s.optimizer.schedule = schedule;
    return learning_rate(s.optimizer, step);
  };
  EXPECT_DOUBLE_EQ(rate(Schedule::cosine, 1), 0.2);
  EXPECT_DOUBLE_EQ(rate(Schedule::cosine, 11), 2);
  EXPECT_DOUBLE_EQ(rate(Schedule::cosine, 61), 1.1);
  EXPECT_DOUBLE_EQ(rate(Schedule::linear, 36), 1.55);
  EXPECT_DOUBLE_EQ(rate(Schedule::constant, 1), 0.2);
  EXPECT_DOUBLE_EQ(rate(Schedule::constant, 110), 2);
  EXPECT_DOUBLE_EQ(rate(Schedule::wsd, 89), 2);
  EXPECT_DOUBLE_EQ(rate(Schedule::wsd, 100), 0.2 + 1.8 * (1 - std::sqrt(0.5)));
}

TEST(Numerics, ExactSumLosesNothing) {
  ExactSum sum{};
  for (const float value : {1e30F, 0x1p-149F, -1e30F, 0x1p-126F, 0.F})
    sum.bins[ExactSum::split(value).bin] += ExactSum::split(value).mantissa;
  EXPECT_EQ(sum.value(), 0x1p-149 + 0x1p-126);
}

TEST(Numerics, Bf16RoundsToEvenAndKeepsNaN) {
  EXPECT_EQ(widen(narrow<bf16>(257)), 256);
  EXPECT_EQ(widen(narrow<bf16>(259)), 260);
  EXPECT_EQ(widen(narrow_randomly<bf16>(-258, {~u64{0}})), -258);
  EXPECT_TRUE(std::isnan(widen(narrow<bf16>(same_bits<float>(0x7fffffffU)))));
}

TEST(Numerics, NormalNumbersHaveTheRightMoments) {
  constexpr int count = 200'000;
  double moments[5] = {};
  for (int i = 0; i < count; ++i) {
    for (int power = 1; power <= 4; ++power) moments[power] += std::pow(Random{3}.at(i).normal(), power) / count;
  }
  EXPECT_NEAR(moments[1], 0, 0.01);
  EXPECT_NEAR(moments[2], 1, 0.015);
  EXPECT_NEAR(moments[4], 3, 0.1);
}

}  // namespace
