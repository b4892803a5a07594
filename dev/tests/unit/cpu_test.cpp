// The parts that the CPU kernels are built from: the team of threads, a large copy, and exp.
#include <gtest/gtest.h>

#include "kernels/cpu/backend.h"
#include "kernels/cpu/device.h"
#include "kernels/cpu/large_copy.h"
#include "kernels/error.h"

// Short jobs in quick succession, so that helpers often arrive when the job that woke them is over.
TEST(Team, RunsEveryTaskOnce) {
  for (const int threads : {1, 2, 7}) {
    cpu::Team team(threads);
    for (i64 job = 0; job < 3000; ++job) {
      std::vector<int> runs(job % 67);
      team.each(std::ssize(runs), [&](i64 task) { ++runs[task]; });
      ASSERT_EQ(runs, std::vector<int>(runs.size(), 1)) << threads << " threads, job " << job;
    }
  }
}

// Each task waits for the other to begin, so one of them must be on the helper, and that one throws.
TEST(Team, PassesAHelpersExceptionToTheCallerAndGoesOn) {
  cpu::Team team(2);
  const std::thread::id caller = std::this_thread::get_id();
  for (int job = 0; job < 3; ++job) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));  // The helper falls asleep, and has to be woken.
    std::atomic<int> begun = 0;
    const auto task = [&](i64) {
      ++begun;
      while (begun < 2) std::this_thread::yield();
      if (std::this_thread::get_id() != caller) throw Error("from the helper");
    };
    EXPECT_THROW(team.each(2, task), Error);
  }
  EXPECT_THROW(team.each(100, [](i64) { throw Error("from every thread"); }), Error);

  std::atomic<i64> sum = 0;
  team.each(100, [&](i64 task) { sum += task; });
  EXPECT_EQ(sum, 4950);
}

TEST(LargeCopy, MovesJustItsBytesAtAnyAlignment) {
  cpu::Team team(3);
  std::string source(2 * cpu::large_copy_block + 40, '\0');
  for (size_t i = 0; i < source.size(); ++i) source[i] = static_cast<char>(i % 101 + 1);
  for (const size_t margin : {0, 1, 4, 15}) {
    for (const size_t cut : {3, 37, 40}) {
      const std::string wanted = source.substr(cut), guard(margin, '\0');
      std::string target(wanted.size() + 2 * margin, '\0');
      cpu::large_copy(team, &target[margin], &source[cut], std::ssize(wanted));
      EXPECT_TRUE(target == cat(guard, wanted, guard)) << margin << " " << cut;
    }
  }
}

// Linking with -ffast-math sets these bits of the control register before main.
#ifdef __x86_64__
TEST(CpuDevice, KeepsTinyNumbersWhateverTheProcessWasLinkedWith) {
  constexpr unsigned flush_to_zero = 0x8040;
  volatile float tiny = 0x1p-126F, half = 0.5F;
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | flush_to_zero);
  EXPECT_EQ(same_bits<std::uint32_t>(tiny * half), 0);
  make_cpu_device(1);
  EXPECT_EQ(same_bits<std::uint32_t>(tiny * half), 0x400000);
}
#endif

TEST(Exp, KeepsItsStatedError) {
  double worst = 0;
  for (int i = 0; i <= 600000; ++i) {
    const float x = static_cast<float>(i) / -10000;
    worst = std::max(worst, std::abs(cpu::exp_nonpositive(x) / std::exp(static_cast<double>(x)) - 1));
  }
  EXPECT_LT(worst, 3e-7);
  EXPECT_EQ(cpu::exp_nonpositive(0), 1);
  EXPECT_EQ(cpu::exp_nonpositive(-INFINITY), 0);
  EXPECT_TRUE(std::isnan(cpu::exp_nonpositive(NAN)));
}
