// SPDX-License-Identifier: MIT
// Element types: the two 16-bit floats, and what the library knows about any element.
#pragma once

#include <concepts>
#include <cstring>
#include <type_traits>

#include "shardwright/core/error.hpp"

namespace shardwright {
namespace detail {

template <class To, class From>
SHARDWRIGHT_HOST_DEVICE constexpr To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

/// `condition ? a : b` with no branch, so that loops over conversions vectorise.
SHARDWRIGHT_HOST_DEVICE constexpr std::uint32_t pick(bool condition, std::uint32_t a, std::uint32_t b) {
  const std::uint32_t mask = 0U - static_cast<std::uint32_t>(condition);
  return (a & mask) | (b & ~mask);
}

}  // namespace detail

/// IEEE binary16, for storage: it converts to and from `float`, rounding to nearest even.
struct Half {
  std::uint16_t bits;

  Half() = default;
  SHARDWRIGHT_HOST_DEVICE constexpr explicit Half(float value) : bits(narrow(detail::bits_as<std::uint32_t>(value))) {}

  SHARDWRIGHT_HOST_DEVICE constexpr operator float() const {
    const std::uint32_t size = bits & 0x7fffU;
    const std::uint32_t normal = (size << 13) + detail::pick(size >= 0x7c00U, 224U << 23, 112U << 23);
    const auto subnormal = detail::bits_as<std::uint32_t>(static_cast<float>(static_cast<int>(size)) * 0x1p-24F);
    return detail::bits_as<float>(detail::pick(size < 0x400U, subnormal, normal) | (bits & 0x8000U) << 16);
  }

 private:
  SHARDWRIGHT_HOST_DEVICE static constexpr std::uint16_t narrow(std::uint32_t wide) {
    const std::uint32_t size = wide & 0x7fffffffU;
    const bool tiny = size < 113U << 23;
    // Floats in [0.5, 1) are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
    const auto subnormal = detail::bits_as<std::uint32_t>(detail::bits_as<float>(detail::pick(tiny, size, 0)) + 0.5F);
    const std::uint32_t normal = (size - (112U << 23) + 0xfffU + (size >> 13 & 1U)) >> 13;
    const std::uint32_t finite = detail::pick(tiny, subnormal & 0x7ffU, normal);
    const std::uint32_t beyond = detail::pick(size > 0x7f800000U, 0x7e00U | (size >> 13 & 0x3ffU), 0x7c00U);
    return static_cast<std::uint16_t>(detail::pick(size >= 143U << 23, beyond, finite) | (wide >> 16 & 0x8000U));
  }
};

/// The upper half of a `float`, for storage: it converts to and from `float`, rounding to nearest even.
struct BFloat16 {
  std::uint16_t bits;

  BFloat16() = default;
  SHARDWRIGHT_HOST_DEVICE constexpr explicit BFloat16(float value)
      : bits(narrow(detail::bits_as<std::uint32_t>(value))) {}

  SHARDWRIGHT_HOST_DEVICE constexpr operator float() const {
    return detail::bits_as<float>(static_cast<std::uint32_t>(bits) << 16);
  }

 private:
  SHARDWRIGHT_HOST_DEVICE static constexpr std::uint16_t narrow(std::uint32_t wide) {
    const bool is_nan = static_cast<int>(wide & 0x7fffffffU) > 0x7f800000;
    return static_cast<std::uint16_t>(detail::pick(is_nan, wide | 0x400000U, wide + 0x7fffU + (wide >> 16 & 1U)) >> 16);
  }
};

namespace detail {

enum class Family { opaque, signed_integer, unsigned_integer, ieee, bfloat, e4m3, e5m2, complex };

/// Matches std::complex and its CUDA relatives without including them.
template <class T>
concept ComplexLike = std::floating_point<typename T::value_type> && sizeof(T) == 2 * sizeof(typename T::value_type) &&
                      requires(T value) { T(value.real(), value.imag()); };

/// The family of a float narrower than `float`; opaque for every other type.
template <class T>
inline constexpr Family narrow_float = Family::opaque;
template <>
inline constexpr Family narrow_float<Half> = Family::ieee;
template <>
inline constexpr Family narrow_float<BFloat16> = Family::bfloat;

template <class T>
inline constexpr Family family_of = std::same_as<T, bool>       ? Family::opaque
                                    : std::signed_integral<T>   ? Family::signed_integer
                                    : std::unsigned_integral<T> ? Family::unsigned_integer
                                    : std::floating_point<T>    ? Family::ieee
                                    : ComplexLike<T>            ? Family::complex
                                                                : narrow_float<T>;

/// The type in which terms are folded.
template <class T>
using Accumulator = std::conditional_t<narrow_float<T> != Family::opaque, float, T>;

/// What ranks compare of their element types. Types without arithmetic are told apart only by size.
struct ElementType {
  Family family = Family::opaque;
  Index bytes = 1;

  friend constexpr bool operator==(const ElementType&, const ElementType&) = default;
};

template <class T>
inline constexpr ElementType element_type = {family_of<std::remove_cv_t<T>>, sizeof(T)};

inline std::string to_text(const ElementType& type) {
  if (type.family == Family::opaque) return text({type.bytes, "-byte elements"});
  if (type.family == Family::e4m3) return "float8_e4m3";
  if (type.family == Family::e5m2) return "float8_e5m2";
  const char* const names[] = {"", "int", "uint", "float", "bfloat", "", "", "complex"};
  return text({names[static_cast<int>(type.family)], 8 * type.bytes});
}

}  // namespace detail
}  // namespace shardwright
