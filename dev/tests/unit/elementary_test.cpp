// Our own exp, log, pow, sin and cos, against the C library's in long double.
#include <cfloat>

#include "dev/tests/scratch.h"
#include "kernels/numerics.h"

namespace {

// The largest of error(x), over numbers drawn evenly from an interval. A NaN is the largest of all.
template <class Error>
double worst(double low, double high, const Error& error) {
  double largest = 0;
  for (int i = 0; i < 20000; ++i) {
    const auto found = static_cast<double>(std::abs(error(low + (high - low) * Random{5}.at(i).uniform())));
    if (std::isnan(found) || found > largest) largest = found;
  }
  return largest;
}

TEST(Elementary, AreWithinAFewUnitsInTheLastPlace) {
  const auto exp_error = [](double x) { return portable::exp(x) / expl(x) - 1; };
  const auto log_error = [](double x) { return portable::log(x) / logl(x) - 1; };
  for (const double most : {1.0, 700.0}) EXPECT_LT(worst(-most, most, exp_error), 2 * DBL_EPSILON);
  EXPECT_LT(worst(0.5, 2, log_error), 3 * DBL_EPSILON);
  EXPECT_LT(worst(-740, 700, [&](double power) { return log_error(std::exp(power)); }), 3 * DBL_EPSILON);
  for (const double most : {7.0, 1e9}) {
    EXPECT_LT(worst(-most, most, [](double x) { return portable::sin(x) - sinl(x); }), 2 * DBL_EPSILON);
    EXPECT_LT(worst(-most, most, [](double x) { return portable::cos(x) - cosl(x); }), 2 * DBL_EPSILON);
  }
  EXPECT_LT(worst(0, 1, [](double x) { return portable::pow(1e6, x) / powl(1e6, x) - 1; }), 1e-14);
  EXPECT_LT(worst(1, 13000, [](double x) { return portable::pow(0.95, x) / powl(0.95, x) - 1; }), 2e-13);
}

TEST(Elementary, HandleTheEndsOfTheirRanges) {
  EXPECT_EQ(portable::exp(0), 1);
  EXPECT_EQ(portable::exp(-INFINITY), 0);
  EXPECT_EQ(portable::exp(710), INFINITY);
  EXPECT_EQ(portable::log(1), 0);
  EXPECT_EQ(portable::log(0), -INFINITY);
  EXPECT_EQ(portable::log(INFINITY), INFINITY);
  EXPECT_EQ(portable::cos(0), 1);
  EXPECT_EQ(portable::cos(M_PI), -1);
  for (const auto function : {portable::exp, portable::log, portable::sin}) EXPECT_TRUE(std::isnan(function(NAN)));
  EXPECT_TRUE(std::isnan(portable::log(-1)));

  // AdamW divides by 1 - beta^step, for any beta and step that the flags allow.
  EXPECT_EQ(portable::pow(0, 1), 0);
  EXPECT_EQ(portable::pow(0.9, INT32_MAX), 0);
  EXPECT_LT(portable::pow(1 - DBL_EPSILON / 2, 1), 1);
}

// Earlier releases drew their initial weights by this formula.
TEST(Elementary, GiveTheNormalNumbersThatTheCLibraryGives) {
  for (int i = 0; i < 100000; ++i) {
    const Random random = Random{9}.at(i);
    const double radius = std::sqrt(-2 * std::log((static_cast<double>(random.bits >> 32) + 0.5) * 0x1p-32));
    const double angle = 2 * M_PI * static_cast<double>(random.bits & 0xffffffff) * 0x1p-32;
    ASSERT_FLOAT_EQ(random.normal(), static_cast<float>(radius * std::cos(angle)));
  }
}

// The table of hashes cannot see such a call, as long as all its builds have the same C and C++ libraries.
TEST(Elementary, NothingThatTrainsCallsALibrarysOwnVersion) {
  std::vector<std::string> calls = {"std::shuffle", "normal_distribution", "real_distribution", "reduction(+"};
  for (const std::string name : {"exp", "exp2", "expm1", "log", "log2", "log1p", "pow", "sin", "cos", "tanh", "erf"})
    calls.insert(calls.end(), {"std::" + name + "(", name + "f("});
  for (const char* folder : {"src", "kernels"}) {
    for (const auto& entry : fs::recursive_directory_iterator(folder)) {
      const std::string path = entry.path();
      const bool only_prints =
          path.starts_with("src/log/") || path == "src/run/header.cpp" || path == "src/base/words.h";
      if (!entry.is_regular_file() || only_prints || path.starts_with("kernels/cuda/")) continue;
      const std::string text = get(path);
      for (const std::string& call : calls) EXPECT_EQ(occurrences(text, call), 0) << path << " has " << call;
    }
  }
}

}  // namespace
