// SPDX-License-Identifier: MIT
// Element types: the two 16-bit floats, and what the library knows about any element.
#pragma once

#include <concepts>
#include <type_traits>

#include "shardwright/core/error.hpp"
#include "shardwright/core/floats.hpp"

namespace shardwright {
namespace detail {

// Conversions between the bits of a 16-bit float and of a float. `Word` is a 32-bit unsigned integer and
// `Real` a float, or both are vectors of those. Floats in [0.5, 1) are 2^-24 apart, as subnormal halves are.

template <class Real, class Word>
SHARDWRIGHT_HOST_DEVICE constexpr Real half_to_float(Word bits) {
  const Word size = bits & 0x7fffU;
  const Word normal = size >= 0x7c00U ? (size << 13) + (224U << 23) : (size << 13) + (112U << 23);
  const auto subnormal = bits_as<Word>(bits_as<Real>(size | 0x3f000000U) - 0.5F);
  return bits_as<Real>((size < 0x400U ? subnormal : normal) | (bits & 0x8000U) << 16);
}

template <class Word, class Real>
SHARDWRIGHT_HOST_DEVICE constexpr Word float_to_half(Real value) {
  const auto wide = opaque(bits_as<Word>(value));
  const Word size = wide & 0x7fffffffU;
  const Word subnormal = bits_as<Word>(bits_as<Real>(size < 113U << 23 ? size : Word{}) + 0.5F) & 0x7ffU;
  const Word normal = (size - (112U << 23) + 0xfffU + (size >> 13 & 1U)) >> 13;
  const Word beyond = size > 0x7f800000U ? 0x7e00U | (size >> 13 & 0x3ffU) : Word{} + 0x7c00U;
  return (size >= 143U << 23 ? beyond : size < 113U << 23 ? subnormal : normal) | (wide >> 16 & 0x8000U);
}

template <class Real, class Word>
SHARDWRIGHT_HOST_DEVICE constexpr Real bfloat_to_float(Word bits) {
  return bits_as<Real>(bits << 16);
}

template <class Word, class Real>
SHARDWRIGHT_HOST_DEVICE constexpr Word float_to_bfloat(Real value) {
  const auto wide = opaque(bits_as<Word>(value));
  return ((wide & 0x7fffffffU) > 0x7f800000U ? wide | 0x400000U : wide + 0x7fffU + (wide >> 16 & 1U)) >> 16;
}

}  // namespace detail

/// IEEE binary16, for storage: it converts to and from `float`, rounding to nearest even.
struct Half {
  std::uint16_t bits;

  Half() = default;
  SHARDWRIGHT_HOST_DEVICE constexpr explicit Half(float value)
      : bits(static_cast<std::uint16_t>(detail::float_to_half<std::uint32_t>(value))) {}
  SHARDWRIGHT_HOST_DEVICE constexpr operator float() const {
    return detail::half_to_float<float, std::uint32_t>(bits);
  }
};

/// The upper half of a `float`, for storage: it converts to and from `float`, rounding to nearest even.
struct BFloat16 {
  std::uint16_t bits;

  BFloat16() = default;
  SHARDWRIGHT_HOST_DEVICE constexpr explicit BFloat16(float value)
      : bits(static_cast<std::uint16_t>(detail::float_to_bfloat<std::uint32_t>(value))) {}
  SHARDWRIGHT_HOST_DEVICE constexpr operator float() const {
    return detail::bfloat_to_float<float, std::uint32_t>(bits);
  }
};

namespace detail {

enum class Family { opaque, signed_integer, unsigned_integer, ieee, bfloat, e4m3, e5m2, complex };

/// Matches std::complex and its CUDA relatives without including them.
template <class T>
concept ComplexLike =
    std::floating_point<typename T::value_type> && sizeof(T) == 2 * sizeof(typename T::value_type) &&
    requires(T value) { T(value.real(), value.imag()); };

/// The family of a float narrower than `float`; opaque for every other type.
template <class T>
inline constexpr Family small_float = Family::opaque;
template <>
inline constexpr Family small_float<Half> = Family::ieee;
template <>
inline constexpr Family small_float<BFloat16> = Family::bfloat;

template <class T>
inline constexpr Family family_of = std::same_as<T, bool>       ? Family::opaque
                                    : std::signed_integral<T>   ? Family::signed_integer
                                    : std::unsigned_integral<T> ? Family::unsigned_integer
                                    : std::floating_point<T>    ? Family::ieee
                                    : ComplexLike<T>            ? Family::complex
                                                                : small_float<T>;

/// The type in which terms are reduced.
template <class T>
using Accumulator = std::conditional_t<small_float<T> != Family::opaque, float, T>;

/// What ranks compare of their element types. Types without arithmetic are told apart only by size.
struct ElementType {
  Family family = Family::opaque;
  Index bytes = 1;

  friend constexpr bool operator==(const ElementType&, const ElementType&) = default;
};

template <class T>
inline constexpr ElementType element_type = {family_of<std::remove_cv_t<T>>, sizeof(T)};

[[gnu::cold, gnu::noinline]] inline std::string to_text(const ElementType& type) {
  const char* const names[] = {"", "int", "uint", "float", "bfloat", "float8_e4m3", "float8_e5m2", "complex"};
  const char* const name = names[static_cast<int>(type.family)];
  if (type.family == Family::opaque) return text({type.bytes, "-byte elements"});
  return type.family == Family::e4m3 || type.family == Family::e5m2 ? name : text({name, 8 * type.bytes});
}

}  // namespace detail
}  // namespace shardwright
