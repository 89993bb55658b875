// SPDX-License-Identifier: MIT
// Keeps the library's floating-point results the same in a program built with -ffast-math or part of it.
#pragma once

#include <type_traits>

#include "shardwright/core/config.hpp"

// First in a block of arithmetic. Clang has no macro for most parts of -ffast-math, but it has this.
#if defined(__clang__) && !defined(__NVCC__)
#define SHARDWRIGHT_PRECISE _Pragma("float_control(precise, on)")
#else
#define SHARDWRIGHT_PRECISE
#endif

#if !defined(__CUDA_ARCH__) && (__FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__) || \
                                defined(__RECIPROCAL_MATH__) || defined(__NO_SIGNED_ZEROS__))
#define SHARDWRIGHT_FAST_MATH
#endif

namespace shardwright::detail {

template <class To, class From>
SHARDWRIGHT_HOST_DEVICE constexpr To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

/// A number or a vector, of which the compiler then knows nothing, so that it cannot rearrange what follows.
template <class Value>
SHARDWRIGHT_HOST_DEVICE constexpr Value opaque(Value value) {
#if defined(SHARDWRIGHT_FAST_MATH)
  if (std::is_constant_evaluated()) return value;
#if defined(__SSE2__)
  if constexpr (!std::is_class_v<Value> && !std::is_same_v<Value, long double> && sizeof(Value) >= 4)
    asm volatile("" : "+x"(value));
  else
#endif
    asm volatile("" : "+m"(value));
#endif
  return value;
}

/// Whether a float is NaN, or which lanes of a vector of floats are, by its bits.
template <class Real>
SHARDWRIGHT_HOST_DEVICE constexpr auto has_nan_bits(Real value) {
  if constexpr (std::is_same_v<Real, float>) {
    return (opaque(bits_as<std::int32_t>(value)) & INT32_MAX) > 0x7f800000;
  } else if constexpr (std::is_floating_point_v<Real>) {
    return (opaque(bits_as<Index>(static_cast<double>(value))) & INT64_MAX) > Index{0x7ff} << 52;
  } else if constexpr (sizeof(value[0]) == 4) {
    return (opaque(bits_as<decltype(value < Real{})>(value)) & INT32_MAX) > 0x7f800000;
  } else {
    return (opaque(bits_as<decltype(value < Real{})>(value)) & INT64_MAX) > Index{0x7ff} << 52;
  }
}

/// A true division of a float or a vector of them, and never a product with the reciprocal.
template <class Real, class Lane>
SHARDWRIGHT_HOST_DEVICE constexpr Real quotient(Real value, Lane divisor) {
  SHARDWRIGHT_PRECISE
#if defined(__CUDA_ARCH__)
  if constexpr (std::is_same_v<Real, float>) value = __fdiv_rn(value, divisor);
  if (std::is_same_v<Real, float>) return value;
#elif defined(SHARDWRIGHT_FAST_MATH) && defined(__SSE2__)
  if constexpr (sizeof(Real) > 4 && sizeof(Lane) == 4) {  // g++ would estimate it
#if defined(__AVX__)
    asm("vdivps %1, %0, %0" : "+x"(value) : "x"(divisor - Real{}));
#else
    asm("divps %1, %0" : "+x"(value) : "x"(divisor - Real{}));
#endif
    return value;
  }
#endif
  return opaque(value) / opaque(divisor);
}

/// Linking with -ffast-math makes x86 take subnormal numbers for zero. This undoes that while it lives.
/// Clang may not tell of the flag, so under clang it always looks.
class KeepSubnormals : Pinned {
 public:
#if (defined(SHARDWRIGHT_FAST_MATH) || (defined(__clang__) && !defined(__NVCC__))) && defined(__SSE2__)
  explicit KeepSubnormals(bool needed) : flushing_(needed ? __builtin_ia32_stmxcsr() & 0x8040U : 0) {
    toggle();
  }
  ~KeepSubnormals() { toggle(); }

 private:
  void toggle() const {
    if (flushing_ == 0) return;
    const unsigned control = __builtin_ia32_stmxcsr() ^ flushing_;
    asm volatile("ldmxcsr %0" : : "m"(control) : "memory");
  }

  unsigned flushing_;
#else
  explicit KeepSubnormals(bool) {}
#endif
};

}  // namespace shardwright::detail
