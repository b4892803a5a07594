// bf16 arithmetic for the library stand-ins. It is separate from cuda_bf16.h, whose host fallbacks do not vectorise.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace emulator {

class Bfloat16 {
 public:
  Bfloat16() = default;

  // Rounds to nearest, ties to even.
  explicit Bfloat16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    bits_ = std::isnan(value) ? 0x7FFF : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
  }

  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits_} << 16); }

  Bfloat16 operator+(Bfloat16 other) const { return Bfloat16(static_cast<float>(*this) + static_cast<float>(other)); }

 private:
  uint16_t bits_;
};

}  // namespace emulator
