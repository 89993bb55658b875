// SPDX-License-Identifier: MIT
// Element types: the two 16-bit floats, and what the library knows about any element.
#pragma once

#include <concepts>
#include <type_traits>

#include "shardwright/core/error.hpp"
#include "shardwright/core/floats.hpp"

namespace shardwright {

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

/// An 8-bit float with 4 bits of exponent and no infinity, up to 448. It converts to and from `float`,
/// rounding to nearest even; whatever is larger becomes the largest.
struct Float8E4M3 {
  std::uint8_t bits;

  Float8E4M3() = default;
  SHARDWRIGHT_HOST_DEVICE constexpr explicit Float8E4M3(float value)
      : bits(static_cast<std::uint8_t>(detail::float_to_fp8<std::uint32_t, 3>(value))) {}
  SHARDWRIGHT_HOST_DEVICE constexpr operator float() const {
    return detail::fp8_to_float<float, 3, std::uint32_t>(bits);
  }
};

/// The same with 5 bits of exponent, up to 57,344.
struct Float8E5M2 {
  std::uint8_t bits;

  Float8E5M2() = default;
  SHARDWRIGHT_HOST_DEVICE constexpr explicit Float8E5M2(float value)
      : bits(static_cast<std::uint8_t>(detail::float_to_fp8<std::uint32_t, 2>(value))) {}
  SHARDWRIGHT_HOST_DEVICE constexpr operator float() const {
    return detail::fp8_to_float<float, 2, std::uint32_t>(bits);
  }
};

namespace detail {

enum class Family { opaque, signed_integer, unsigned_integer, ieee, bfloat, e4m3, e5m2, complex, boolean };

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
template <>
inline constexpr Family small_float<Float8E4M3> = Family::e4m3;
template <>
inline constexpr Family small_float<Float8E5M2> = Family::e5m2;

template <class T>
inline constexpr Family family_of = std::same_as<T, bool>       ? Family::boolean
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
  const char* const names[] = {"",        "int", "uint", "float", "bfloat", "float8_e4m3", "float8_e5m2",
                               "complex", "bool"};
  const char* const name = names[static_cast<int>(type.family)];
  if (type.family == Family::opaque) return text({type.bytes, "-byte elements"});
  return type.family == Family::e4m3 || type.family == Family::e5m2 || type.family == Family::boolean
             ? name
             : text({name, 8 * type.bytes});
}

}  // namespace detail
}  // namespace shardwright
