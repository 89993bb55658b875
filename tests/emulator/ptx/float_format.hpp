// SPDX-License-Identifier: MIT
#pragma once

#include <cstdint>

namespace shardwright::emulator {

enum class Rounding : std::uint8_t { nearest_even, toward_zero, down, up };

/// An IEEE 754 binary format no wider than double.
struct FloatFormat {
  std::uint8_t exponent_bits = 0;
  std::uint8_t fraction_bits = 0;

  [[nodiscard]] constexpr int bits() const { return 1 + exponent_bits + fraction_bits; }
  [[nodiscard]] constexpr int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  [[nodiscard]] constexpr std::uint64_t sign_bit() const { return std::uint64_t{1} << (bits() - 1); }
  [[nodiscard]] constexpr std::uint64_t infinity() const {
    return ((std::uint64_t{1} << exponent_bits) - 1) << fraction_bits;
  }
  bool operator==(const FloatFormat&) const = default;
};

inline constexpr FloatFormat float16{5, 10};
inline constexpr FloatFormat bfloat16{8, 7};
inline constexpr FloatFormat float32{8, 23};
inline constexpr FloatFormat float64{11, 52};

/// The exact value of the low `format.bits()` of `bits`.
double decode(FloatFormat format, std::uint64_t bits);

/// Rounds once. As on the device, a NaN keeps its payload in double and is all ones but the sign otherwise.
std::uint64_t encode(FloatFormat format, double value, Rounding rounding = Rounding::nearest_even);

/// Rounds `magnitude * 2^exponent` once.
std::uint64_t encode_scaled(FloatFormat format, bool negative, std::uint64_t magnitude, int exponent,
                            Rounding rounding);

/// Replaces a subnormal by the zero of its sign.
inline std::uint64_t flush_subnormal(FloatFormat format, std::uint64_t bits) {
  return (bits & format.infinity()) == 0 ? bits & format.sign_bit() : bits;
}

}  // namespace shardwright::emulator
