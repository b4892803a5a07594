// Our attention graphs against the real cuDNN, for GPUs that are only described. Plans are built, down to the
// compiled kernel, but nothing runs.
#include <gtest/gtest.h>

#include "dev/tests/unit/cudnn/described_cards.h"
#include "kernels/cuda/cudnn_attention.h"

namespace gpu {
namespace {

AttentionPlans plan(const AttentionShape& shape, const Card& card) {
  return plan_attention(shape, card.kind(), described(card));
}

// Of cuDNN's engines before compute capability 10, only the deterministic one stores dS, so this size tells it apart.
i64 bytes_of_scores(const AttentionShape& shape) { return 2 * shape.B * shape.H * shape.T * shape.T; }

bool has(const std::string& text, const char* part) { return text.find(part) != std::string::npos; }

constexpr AttentionShape d12{64, 1024, 12, 64};

TEST(Cudnn, BuildsOurGraphsWithinThePlannedWorkspace) {
  // d12, d48, d72, and a length that is no multiple of a tile.
  for (const AttentionShape& shape : {d12, {16, 1024, 25, 64}, {4, 1024, 30, 96}, {64, 1000, 12, 64}}) {
    SCOPED_TRACE(cat(shape.B, " ", shape.T, " ", shape.H, " ", shape.D));
    const AttentionPlans plans = plan(shape, h100);
    EXPECT_EQ(plans.refusal, "");
    EXPECT_GE(plans.backward_bytes, bytes_of_scores(shape));
  }
}

TEST(Cudnn, BuildsTheDeterministicEngineOnOtherCards) {
  for (const Card& card : {a100, rtx5090}) {
    const AttentionPlans plans = plan(d12, card);
    EXPECT_EQ(plans.refusal, "") << card.capability;
    EXPECT_GE(plans.backward_bytes, bytes_of_scores(d12)) << card.capability;
  }
}

TEST(Cudnn, BuildsGroupedHeadsWithinThePlannedWorkspace) {
  // Llama 3.1 8B, and Qwen2.5 0.5B, whose groups have 7 heads, at a length that is no multiple of a tile.
  constexpr AttentionShape llama{2, 4096, 32, 128, 8}, qwen{16, 1000, 14, 64, 2};
  for (const auto& [shape, card] :
       {std::pair{llama, h100}, {qwen, h100}, {qwen, a100}, {qwen, rtx5090}, {llama, b200}}) {
    SCOPED_TRACE(cat(shape.H, " heads on ", card.capability));
    if (card.capability == 100 && cudnnGetVersion() < 91800) continue;
    const AttentionPlans plans = plan(shape, card);
    EXPECT_EQ(plans.refusal, "");
    EXPECT_EQ(plans.backward_bytes >= bytes_of_scores(shape), card.capability != 100);
  }
}

// The heuristic's engine would store dS here too. The one that we name does not.
TEST(Cudnn, BuildsTheNamedEngineOnAB200) {
  if (cudnnGetVersion() < 91800) GTEST_SKIP() << "That engine came with cuDNN 9.18.";
  const AttentionPlans plans = plan(d12, b200);
  EXPECT_EQ(plans.refusal, "");
  EXPECT_LT(plans.backward_bytes, bytes_of_scores(d12) / 4);
}

// The plan's figure must be enough, and must not be much more than enough.
TEST(Cudnn, AsksForWhatThePlanSetsAsideForLongSequences) {
  constexpr AttentionShape at_32k{1, 32768, 32, 128, 8}, at_64k{1, 65536, 32, 128, 8};
  // After Llama 8B come some key heads of an odd length, Qwen2.5 7B, whose groups of 7 do not fit, and some
  // sequences of many.
  for (const auto& [shape, card] : {std::pair{at_32k, h100},
                                    {at_64k, h100},
                                    {at_64k, a100},
                                    {at_64k, b200},
                                    {at_32k, rtx4090},
                                    {at_32k, rtx5090},
                                    {{2, 12001, 28, 128, 4}, a100},
                                    {{1, 18432, 28, 128, 4}, h100},
                                    {{256, 1024, 12, 64}, h100}}) {
    SCOPED_TRACE(cat("T ", shape.T, " on ", card.capability));
    if (!known_problem(shape, card.kind()).empty()) continue;
    const BackwardForm form = backward_form(shape, card.kind());
    const AttentionPlans plans = plan(shape, card);
    EXPECT_EQ(plans.refusal, "");
    EXPECT_LE(plans.backward_bytes, library_bytes(form));
    EXPECT_GE(plans.backward_bytes, 0.98 * library_bytes(form) - (16 << 20));
    EXPECT_EQ(plans.backward_bytes >= bytes_of_scores(form.part), form.engine == BackwardEngine::storing);
    EXPECT_EQ(form.engine == BackwardEngine::ordered,
              card.capability == 90 && cudnnGetVersion() >= 92500 && shape.T == at_64k.T);
    EXPECT_LE(AttentionScratch(form).bytes, cudnn_scratch_bytes(shape, {}));
  }
}

TEST(Cudnn, BuildsPackedSequencesOnEveryCard) {
  constexpr AttentionShape llama{2, 2048, 32, 128, 8, true};
  for (const Card& card : {a100, h100, b200, rtx5090}) {
    if (!known_problem(llama, card.kind()).empty()) continue;
    const AttentionPlans plans = plan(llama, card);
    EXPECT_EQ(plans.refusal, "") << card.capability;
    const bool has_blackwell = card.capability == 100 && cudnnGetVersion() >= 92801;
    EXPECT_EQ(plans.backward_bytes < bytes_of_scores(llama), has_blackwell) << card.capability;
  }
}

// If the named engine refused one of these, attention would fall back to our own kernel.
TEST(Cudnn, BuildsPackedSequencesOfOtherShapesOnAB200) {
  if (cudnnGetVersion() < 92801) GTEST_SKIP() << "Before cuDNN 9.28.1, they take the heuristic's engine.";
  // GPT-2, Qwen2.5 0.5B, a head of 96, small heads, and Llama 8B.
  for (const AttentionShape& shape : {AttentionShape{4, 128, 12, 64, 12, true},
                                      {4, 384, 14, 64, 2, true},
                                      {1, 1152, 30, 96, 30, true},
                                      {2, 256, 4, 16, 2, true},
                                      {1, 65536, 32, 128, 8, true}}) {
    EXPECT_EQ(plan(shape, b200).refusal, "") << shape.T;
  }
}

TEST(Cudnn, RefusesWhatIsKnownToGoWrong) {
  const auto refusal = [](const AttentionShape& shape, const CardKind& card) {
    return plan_attention(shape, card, described(h100)).refusal;
  };
  constexpr AttentionShape odd{4, 1000, 12, 64};
  EXPECT_EQ(refusal(d12, {90, 91000}), "cuDNN 9.10.0 has known faults in attention; install 9.10.2 or newer");
  EXPECT_PRED2(has, refusal(d12, {90, 91001}), "install 9.10.2");
  EXPECT_PRED2(has, refusal(d12, {100, 91701}), "install 9.18 ");
  EXPECT_PRED2(has, refusal(d12, {110, 91900}), "deterministic");
  EXPECT_PRED2(has, refusal(d12, {120, 91800}), "install 9.18.1");
  EXPECT_PRED2(has, refusal(odd, {90, 91500}), "unless 128 divides --seq-len");
  EXPECT_PRED2(has, refusal({2, 128, 2, 256}, {80, 91900}), "above 128");
  EXPECT_EQ(known_problem(d12, {120, 91801}), "");
  EXPECT_EQ(known_problem(d12, {90, 91500}), "");
  EXPECT_EQ(known_problem(odd, {90, 91501}), "");
}

TEST(Cudnn, AFailedPlanGivesItsReason) {
  EXPECT_PRED2(has, plan({2, 128, 2, 20}, h100).refusal, "could not build its attention kernels (");
  try {
    plan(d12, h100).backward.compile(described(h100), 1 << 20);
    ADD_FAILURE() << "The backward pass was planned within a megabyte.";
  } catch (const Error& error) {
    EXPECT_PRED2(has, error.what(), "bytes of workspace, and 1048576 were planned");
  }
  // The stand-in driver has no device, so cuDNN itself has something to say.
  EXPECT_PRED2(has, CudnnAttention(nullptr, h100.kind()).refusal(d12), "could not start (CUDNN_STATUS_");
}

}  // namespace
}  // namespace gpu
