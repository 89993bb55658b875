// SPDX-License-Identifier: MIT
// The library's arithmetic, whose results stay the same in a program built with -ffast-math or part of it.
#pragma once

#include <concepts>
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

/// Whether inline assembly on 16 bytes takes AVX's form, as all the code around it does.
#if defined(__AVX__)
inline constexpr bool compiled_for_avx = true;
#else
inline constexpr bool compiled_for_avx = false;
#endif

enum class Op { none, sum, avg, max, min, product };

#include "shardwright/core/arithmetic.inc"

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
