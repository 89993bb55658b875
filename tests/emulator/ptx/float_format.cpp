// SPDX-License-Identifier: MIT
#include "ptx/float_format.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

namespace shardwright::emulator {
namespace {

constexpr std::uint64_t one = 1;

double power_of_two(int exponent) {
  return std::bit_cast<double>(static_cast<std::uint64_t>(exponent + float64.bias())
                               << float64.fraction_bits);
}

}  // namespace

double decode(FloatFormat format, std::uint64_t bits) {
  if (format == float64) return std::bit_cast<double>(bits);
  if (format == float32) return std::bit_cast<float>(static_cast<std::uint32_t>(bits));
  const std::uint64_t fraction = bits & ((one << format.fraction_bits) - 1);
  const auto exponent = static_cast<int>((bits & format.infinity()) >> format.fraction_bits);
  double magnitude = 0;
  if ((bits & format.infinity()) == format.infinity()) {
    magnitude =
        fraction == 0 ? std::numeric_limits<double>::infinity() : std::numeric_limits<double>::quiet_NaN();
  } else {
    const std::uint64_t significand = exponent == 0 ? fraction : fraction | one << format.fraction_bits;
    magnitude = static_cast<double>(significand) *
                power_of_two(std::max(exponent, 1) - format.bias() - format.fraction_bits);
  }
  return (bits & format.sign_bit()) != 0 ? -magnitude : magnitude;
}

std::uint64_t encode(FloatFormat format, double value, Rounding rounding) {
  const auto bits = std::bit_cast<std::uint64_t>(value);
  if (format == float64) return bits;
  if (std::isnan(value)) return format.sign_bit() - 1;
  const bool negative = std::signbit(value);
  if (std::isinf(value)) return format.infinity() | (negative ? format.sign_bit() : 0);
  const auto exponent = static_cast<int>((bits & float64.infinity()) >> float64.fraction_bits);
  const std::uint64_t hidden_bit = one << float64.fraction_bits;
  const std::uint64_t significand = (bits & (hidden_bit - 1)) | (exponent == 0 ? 0 : hidden_bit);
  return encode_scaled(format, negative, significand,
                       std::max(exponent, 1) - float64.bias() - float64.fraction_bits, rounding);
}

std::uint64_t encode_scaled(FloatFormat format, bool negative, std::uint64_t magnitude, int exponent,
                            Rounding rounding) {
  const std::uint64_t sign = negative ? format.sign_bit() : 0;
  if (magnitude == 0) return sign;
  const bool away_from_zero = rounding == (negative ? Rounding::down : Rounding::up);
  const int leading_exponent = exponent + 63 - std::countl_zero(magnitude);
  if (leading_exponent > format.bias()) {
    const bool overflows = away_from_zero || rounding == Rounding::nearest_even;
    return sign | (overflows ? format.infinity() : format.infinity() - 1);
  }

  const int result_exponent = std::max(leading_exponent, 1 - format.bias());
  const int dropped_bits = result_exponent - format.fraction_bits - exponent;
  std::uint64_t kept = 0;
  std::uint64_t dropped = 0;  // As a fraction of the last kept place, scaled by 2^64.
  if (dropped_bits <= 0) {
    kept = magnitude << -dropped_bits;
  } else if (dropped_bits < 64) {
    kept = magnitude >> dropped_bits;
    dropped = magnitude << (64 - dropped_bits);
  } else {
    dropped = dropped_bits == 64 ? magnitude : 1;
  }
  constexpr std::uint64_t half = one << 63;
  const bool increment = rounding == Rounding::nearest_even
                             ? dropped > half || (dropped == half && kept % 2 == 1)
                             : away_from_zero && dropped != 0;
  // The hidden bit adds the last 1 to the exponent field, and a carry runs on into it, up to infinity.
  const auto exponent_field = static_cast<std::uint64_t>(result_exponent + format.bias() - 1);
  return sign | ((exponent_field << format.fraction_bits) + kept + (increment ? 1 : 0));
}

}  // namespace shardwright::emulator
