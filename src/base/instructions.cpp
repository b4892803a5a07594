// A program that was built for one processor and is started on an older one dies with "Illegal instruction", perhaps
// in the middle of a run. This check runs before main and before any global object is made, and names the cause.
//
// It must not use those instructions itself. So the Makefile does not optimise it, and it calls only the C library.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

// The compiler defines a macro as 1 for each set of instructions that it may use. A macro that it has not defined
// stays its own name.
#define AS_TEXT(value) #value
#define IS_USED(macro) (AS_TEXT(macro)[0] == '1')
#define REQUIRE_X86(macro, name) require(name, IS_USED(macro), __builtin_cpu_supports(name))

// A CPU_ARCH that this processor can run, and every later one.
static const char* suitable_arch() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? "-march=x86-64-v3" : "-march=x86-64";
#else
  return "-march=armv8-a";
#endif
}

[[maybe_unused]] static void require(const char* name, bool is_used, bool is_here) {
  if (!is_used || is_here) return;
  char host[256];
  if (gethostname(host, sizeof host) != 0) host[0] = 0;
  std::fprintf(stderr,
               "train_gpt: this build uses %s instructions, which the processor of %s lacks. Run make there, or name "
               "the oldest processor that you use, as in: make CPU_ARCH=%s\n",
               name, host, suitable_arch());
  // MPICH's launcher takes no notice of a process that exits before MPI has started, so the ranks on other hosts would
  // wait for this one. This asks it to end the job, once it has had a moment to pass the message on.
  if (const char* launcher = std::getenv("PMI_FD")) {
    usleep(300'000);
    dprintf(static_cast<int>(std::strtol(launcher, nullptr, 10)), "cmd=abort exitcode=2\n");
  }
  _exit(2);
}

// These are the sets that compilers use by themselves. The others, such as AES, have to be asked for in the source.
[[gnu::constructor(101)]] static void require_instructions() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  REQUIRE_X86(__SSSE3__, "ssse3");
  REQUIRE_X86(__SSE4_1__, "sse4.1");
  REQUIRE_X86(__SSE4_2__, "sse4.2");
  REQUIRE_X86(__POPCNT__, "popcnt");
  REQUIRE_X86(__AVX__, "avx");
  REQUIRE_X86(__AVX2__, "avx2");
  REQUIRE_X86(__FMA__, "fma");
  REQUIRE_X86(__BMI__, "bmi");
  REQUIRE_X86(__BMI2__, "bmi2");
  REQUIRE_X86(__AVX512F__, "avx512f");
  REQUIRE_X86(__AVX512VL__, "avx512vl");
  REQUIRE_X86(__AVX512BW__, "avx512bw");
  REQUIRE_X86(__AVX512DQ__, "avx512dq");
  REQUIRE_X86(__AVX512VBMI__, "avx512vbmi");
  REQUIRE_X86(__AVX512VBMI2__, "avx512vbmi2");
  REQUIRE_X86(__AVX512VNNI__, "avx512vnni");
  REQUIRE_X86(__AVX512VPOPCNTDQ__, "avx512vpopcntdq");
  REQUIRE_X86(__AVX512BF16__, "avx512bf16");
  REQUIRE_X86(__GFNI__, "gfni");
  if (IS_USED(__clang__)) REQUIRE_X86(__SSE4A__, "sse4a");
  unsigned a, b, c, d;
  __cpuid_count(7, 0, a, b, c, d);  // Not every compiler knows the next set by name.
  require("avx512fp16", IS_USED(__AVX512FP16__), (d & 0x800000) != 0);
#elif defined(__aarch64__) && defined(__linux__)
  const unsigned long first = getauxval(AT_HWCAP), second = getauxval(AT_HWCAP2);
  require("lse", IS_USED(__ARM_FEATURE_ATOMICS), first & HWCAP_ATOMICS);
  require("rcpc", IS_USED(__ARM_FEATURE_RCPC), first & HWCAP_LRCPC);
  require("fp16", IS_USED(__ARM_FEATURE_FP16_VECTOR_ARITHMETIC), first & HWCAP_ASIMDHP);
  require("dotprod", IS_USED(__ARM_FEATURE_DOTPROD), first & HWCAP_ASIMDDP);
  require("sha3", IS_USED(__ARM_FEATURE_SHA3), first & HWCAP_SHA3);
  require("sve", IS_USED(__ARM_FEATURE_SVE), first & HWCAP_SVE);
  require("sve2", IS_USED(__ARM_FEATURE_SVE2), second & HWCAP2_SVE2);
#endif
}
