// What a run does and says on a machine with AMX, or with its stand-in.
#include "dev/tests/process/process.h"
#include "kernels/cpu/bf16_units.h"
#include "kernels/cpu/device.h"

#ifdef WITH_BF16_UNITS
namespace {

class Amx : public ProcessTest {
 protected:
  static std::string tiles(const std::string& its_fault = "") {
    return "export LD_PRELOAD=$AMX_STAND_IN AMX_FAULT=" + its_fault;
  }
  const bool has_real_tiles = cpu_bf16_offer() == "AMX";
  const std::string next_best = has_real_tiles ? cpu_vectors() : cpu_unit(Type::bf16).name;
  const std::string in_bf16 = small + "--device cpu -x 4 --precision bf16 ";
};

TEST_F(Amx, RanksWithAndWithoutItHaveTheSameBits) {
  const std::string with = succeed(1, in_bf16 + "-o with", tiles());
  EXPECT_TRUE(has(with, "device    cpu: AMX, ")) << with;
  EXPECT_FALSE(has(with, "has AMX, but")) << with;
  EXPECT_TRUE(has(events("with", "start").at(0)["computed_on"], ", AMX, CPU arithmetic 2, "));

  const std::string without = succeed(2, in_bf16 + "-o without", tiles("refused"));
  EXPECT_TRUE(has(without, "device    cpu: " + next_best + ", ")) << without;
  EXPECT_EQ(occurrences(without, "has AMX, but Linux refused it (Operation not permitted)."), 1) << without;
  EXPECT_EQ(results("without"), results("with"));

  const std::string mixed = succeed(3, in_bf16 + "-o mixed", tiles("$([ $RANK = 2 ] && echo refused)"));
  EXPECT_TRUE(has(mixed, "device    cpu: AMX and " + next_best + ", ")) << mixed;
  EXPECT_TRUE(has(mixed, "has AMX, but Linux refused it")) << mixed;
  EXPECT_EQ(results("mixed"), results("with"));
}

TEST_F(Amx, TilesThatGiveOtherBitsAreNotUsed) {
  if (has_real_tiles) GTEST_SKIP() << "real tiles cannot be made to go wrong";
  const std::string said = succeed(1, in_bf16 + "-o wrong", tiles("wrong"));
  EXPECT_TRUE(has(said, "has AMX, but it gave other bits")) << said;
  succeed(1, in_bf16 + "-o plain");
  EXPECT_EQ(results("wrong"), results("plain"));
}

TEST_F(Amx, TheDefaultStaysFp32AndPointsToIt) {
  const std::string hint = "--precision bf16 would use AMX";
  EXPECT_TRUE(has(succeed(1, small + "--device cpu -x 1 -o with", tiles()), hint));
  EXPECT_TRUE(has(events("with", "start").at(0)["computed_on"], "-bit vectors, CPU arithmetic 1, "));
  EXPECT_EQ(has(succeed(1, small + "--device cpu -x 1 -o plain"), hint), has_real_tiles);
}

}  // namespace
#endif
