// Chooses who multiplies bf16: one of bf16_units.h where this machine has it and it works, and otherwise vectors. All
// give the same bits, so each process chooses for itself.
#include <cerrno>
#include <vector>

#include "kernels/cpu/bf16_units.h"
#include "kernels/cpu/device.h"
#include "kernels/error.h"
#include "kernels/numerics.h"

#ifdef WITH_BF16_UNITS
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace cpu {
namespace {

struct Bf16Choice {
  const Multiplier<bf16>* multiplier = &vector_multiplier<bf16>();
  CpuUnit unit = {.name = cpu_vectors(), .refusal = ""};
};

#ifdef WITH_BF16_UNITS
// Linux saves the tile registers' 8 KB only for a process that has asked for them. Older headers lack these numbers.
constexpr long list_features = 0x1021, request_feature = 0x1023, tile_feature = 18;

bool linux_offers_tiles() {
  u64 features = 0;
  return syscall(SYS_arch_prctl, list_features, &features) == 0 && (features >> tile_feature & 1) != 0;
}

// What the processor says about itself. A virtual machine may have the tiles without their product of bf16.
enum Feature { amx_product = 22, amx_tiles = 24 };
bool processor_has(Feature feature) {
  unsigned a = 0, b = 0, c = 0, d = 0;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) != 0 && (d >> feature & 1) != 0;
}

// Intel's processors have the dot product too, but there it is slower than widening.
bool has_fast_dot_product() { return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16"); }

// A fixed product, with whole blocks and edges. Its factors differ widely in size, so that the order of the sum shows.
std::vector<float> trial_product(const Multiplier<bf16>& multiplier, bool transposed) {
  constexpr i64 n = 70;
  std::vector<bf16> values(2 * n * n);
  for (size_t i = 0; i < values.size(); ++i) {
    const Random random = Random{}.at(i);
    values[i] = narrow<bf16>(std::ldexp(random.normal(), static_cast<int>(random.bits % 16)));
  }
  std::vector<float> c(n * n), a(packed_size(n, n)), b(packed_size(n, n));
  multiplier.gemm(c.data(), n, multiplier.pack_a(a.data(), {values.data(), n, transposed}, n, n),
                  multiplier.pack_b(b.data(), {values.data() + n * n, n, transposed}, n, n), {n, n, n});
  return c;
}

Bf16Choice choose_for_bf16() {
  Bf16Choice choice;
  const auto take_if_right = [&](const Multiplier<bf16>& unit, const char* name) {
    const auto agrees = [&](bool transposed) {
      return trial_product(unit, transposed) == trial_product(vector_multiplier<bf16>(), transposed);
    };
    if (agrees(false) && agrees(true)) {
      choice.multiplier = &unit;
      choice.unit.name = name;
    } else {
      choice.unit.refusal = cat(name, ", but it gave other bits than vectors in a trial product");
    }
  };
  if (has_fast_dot_product()) take_if_right(squares::dot_product_multiplier(), "AVX-512 bf16");
  if (processor_has(amx_tiles) && !processor_has(amx_product)) return choice;
  if (!linux_offers_tiles()) {
    if (processor_has(amx_product))
      choice.unit.refusal = "AMX, but the system does not offer it, as Linux does from 5.16 on";
  } else if (syscall(SYS_arch_prctl, request_feature, tile_feature) != 0) {
    choice.unit.refusal = cat("AMX, but Linux refused it (", std::strerror(errno), ")");
  } else {
    take_if_right(squares::amx_multiplier(), "AMX");
  }
  return choice;
}
#else
Bf16Choice choose_for_bf16() { return {}; }
#endif

const Bf16Choice& bf16_choice() {
  static const Bf16Choice choice = choose_for_bf16();
  return choice;
}

}  // namespace

const Multiplier<bf16>& best_multiplier(bf16) { return *bf16_choice().multiplier; }

}  // namespace cpu

std::string cpu_bf16_offer() {
  const std::string& name = cpu::bf16_choice().unit.name;
  return name == cpu_vectors() ? "" : name;
}

CpuUnit cpu_unit(Type type) { return type == Type::bf16 ? cpu::bf16_choice().unit : CpuUnit{cpu_vectors(), ""}; }
