// Preloaded into a program, this makes an x86 processor with FMA seem to have AMX. It answers the requests for the
// tiles in Linux's place. Each tile instruction then raises SIGILL, and the handler decodes it and carries it out, as
// Intel's architecture manual describes. So the tests run the very machine code that a Xeon would.
//
// A machine that has AMX keeps its real tiles. AMX_FAULT makes something go wrong:
//   refused   Linux refuses the tiles, on any machine
//   wrong     the product is summed in one chain, as Intel's guide to the intrinsics has it. Only without real tiles.
#include <dlfcn.h>
#include <immintrin.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cerrno>
#include <cmath>
#include <csignal>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>

namespace {

constexpr int side = 16, row_bytes = 64, tile_count = 8;
using Tile = std::array<std::array<std::uint32_t, side>, side>;

thread_local std::array<Tile, tile_count> tiles;
thread_local bool is_configured = false;
bool sums_wrongly = false;

void require(bool condition, const char* mistake) {
  if (condition) return;
  std::fprintf(stderr, "AMX's stand-in: %s\n", mistake);
  std::abort();
}

// ---- What the instructions do ----

void load_configuration(const unsigned char* given) {
  std::array<unsigned char, 64> whole_tiles = {1};
  for (int tile = 0; tile < tile_count; ++tile) whole_tiles[16 + 2 * tile] = row_bytes, whole_tiles[48 + tile] = side;
  require(std::memcmp(given, whole_tiles.data(), whole_tiles.size()) == 0, "it knows only eight whole tiles");
  is_configured = true;
  tiles = {};
}

Tile& tile(int number) {
  require(is_configured, "this thread has loaded no configuration");
  require(number < tile_count, "there is no such tile");
  return tiles[number];
}

float even_half(std::uint32_t pair) { return std::bit_cast<float>(pair << 16); }
float odd_half(std::uint32_t pair) { return std::bit_cast<float>(pair & 0xffff0000); }

[[gnu::noinline]] void dot_product(Tile& c, const Tile& a, const Tile& b) {
  for (int row = 0; row < side; ++row) {
    float even[side] = {}, odd[side] = {};
    float* second_chain = sums_wrongly ? even : odd;
    for (int k = 0; k < side; ++k) {
      for (int j = 0; j < side; ++j) even[j] = std::fma(even_half(a[row][k]), even_half(b[k][j]), even[j]);
      for (int j = 0; j < side; ++j)
        second_chain[j] = std::fma(odd_half(a[row][k]), odd_half(b[k][j]), second_chain[j]);
    }
    for (int j = 0; j < side; ++j)
      c[row][j] = std::bit_cast<std::uint32_t>(std::bit_cast<float>(c[row][j]) + (even[j] + odd[j]));
  }
}

// ---- Decoding ----

// All of them have a VEX prefix of three bytes, an opcode and a ModRM byte. Those with an address may have more.
struct Instruction {
  Instruction(const unsigned char* code, const greg_t* registers) {
    require(code[0] == 0xc4 && (code[1] & 31) == 2 && (code[2] & 0x84) == 0, "an illegal instruction is none of AMX's");
    const auto fourth_bit = [&](int place) { return (~code[1] >> place & 1) << 3; };
    name = code[3] << 4 | (code[2] & 3);
    first = (code[4] >> 3 & 7) | fourth_bit(7);
    second = (code[4] & 7) | fourth_bit(5);
    third = ~code[2] >> 3 & 15;
    const int mode = code[4] >> 6;
    if (mode == 3) return;

    constexpr int by_number[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                 REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    int base = second;
    if (base % 8 == 4) {
      const int scaled_index = code[length++], index = (scaled_index >> 3 & 7) | fourth_bit(6);
      if (index != 4) stride = registers[by_number[index]] * (1 << (scaled_index >> 6));
      base = (scaled_index & 7) | fourth_bit(5);
    }
    require(mode == 1 || (mode == 0 && base % 8 != 5), "it knows no long displacements");
    address = std::bit_cast<unsigned char*>(registers[by_number[base]]);
    if (mode == 1) address += static_cast<signed char>(code[length++]);
  }

  int name;  // The opcode, and then the prefix that the VEX bytes stand for.
  int first, second, third;
  unsigned char* address = nullptr;
  greg_t stride = 0;
  int length = 5;
};

void carry_out(int, siginfo_t*, void* context) {
  enum {
    ldtilecfg = 0x490,
    tilezero = 0x493,
    tileloaddt1 = 0x4b1,
    tilestored = 0x4b2,
    tileloadd = 0x4b3,
    tdpbf16ps = 0x5c2
  };
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const Instruction is(std::bit_cast<const unsigned char*>(registers[REG_RIP]), registers);
  registers[REG_RIP] += is.length;
  switch (is.name) {
    case ldtilecfg: load_configuration(is.address); break;
    case tilezero: tile(is.first) = {}; break;
    case tileloadd:
    case tileloaddt1:
      for (int row = 0; row < side; ++row) std::memcpy(&tile(is.first)[row], is.address + row * is.stride, row_bytes);
      break;
    case tilestored:
      for (int row = 0; row < side; ++row) std::memcpy(is.address + row * is.stride, &tile(is.first)[row], row_bytes);
      break;
    case tdpbf16ps: {
      require(is.first != is.second && is.first != is.third && is.second != is.third, "a product needs three tiles");
      const unsigned usual = _mm_getcsr();
      _mm_setcsr(0x9fc0);  // Round to nearest, and take subnormal inputs and results as zero.
      dot_product(tile(is.first), tile(is.second), tile(is.third));
      _mm_setcsr(usual);
      break;
    }
    default: require(false, "it does not know this instruction");
  }
}

}  // namespace

// ---- Linux's part ----

extern "C" long syscall(long number, ...) noexcept {
  std::va_list list;
  va_start(list, number);
  long words[6];
  for (long& word : words) word = va_arg(list, long);
  va_end(list);
  static const auto real = reinterpret_cast<long (*)(long, ...)>(dlsym(RTLD_NEXT, "syscall"));
  const auto pass_on = [&] { return real(number, words[0], words[1], words[2], words[3], words[4], words[5]); };

  constexpr long list_features = 0x1021, request_feature = 0x1023, tile_data = 18;
  if (number == SYS_arch_prctl && words[0] == list_features) {
    *std::bit_cast<std::uint64_t*>(words[1]) = 0x60007;  // The tiles' shapes and data, besides x87, SSE and AVX.
    return 0;
  }
  if (number != SYS_arch_prctl || words[0] != request_feature || words[1] != tile_data) return pass_on();

  const char* setting = std::getenv("AMX_FAULT");
  const std::string_view fault = setting ? setting : "";
  if (fault == "refused") {
    errno = EPERM;
    return -1;
  }
  if (pass_on() == 0) return 0;
  sums_wrongly = fault == "wrong";
  struct sigaction action = {};
  action.sa_sigaction = carry_out;
  action.sa_flags = SA_SIGINFO;
  return sigaction(SIGILL, &action, nullptr);
}
