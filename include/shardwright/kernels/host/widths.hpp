// SPDX-License-Identifier: MIT
// Compiles lines.inc for each width of vector, and picks the widest that the processor has.
//
// Each width has a namespace of its own, whose types are the same under any compiler flags, and no vector
// passes out of it. So translation units that are built with different flags link safely.
#pragma once

#include "shardwright/kernels/host/sources.hpp"

// nvcc moves functions out of the pragmas that name their processor, so its host code keeps to 16 bytes.
#if defined(__x86_64__) && !defined(__NVCC__)
#define SHARDWRIGHT_WIDE_VECTORS
#endif

#if defined(SHARDWRIGHT_VECTOR_BYTES)
#if SHARDWRIGHT_VECTOR_BYTES != 16 && SHARDWRIGHT_VECTOR_BYTES != 32 && SHARDWRIGHT_VECTOR_BYTES != 64
#error "SHARDWRIGHT_VECTOR_BYTES must be 16, 32 or 64."
#endif
#endif

#define SHARDWRIGHT_PRAGMA(...) _Pragma(#__VA_ARGS__)
#if defined(__clang__)
#define SHARDWRIGHT_BEGIN_TARGET(features) \
  SHARDWRIGHT_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define SHARDWRIGHT_END_TARGET SHARDWRIGHT_PRAGMA(clang attribute pop)
#else
#define SHARDWRIGHT_BEGIN_TARGET(features) \
  SHARDWRIGHT_PRAGMA(GCC push_options) SHARDWRIGHT_PRAGMA(GCC target(features))
#define SHARDWRIGHT_END_TARGET SHARDWRIGHT_PRAGMA(GCC pop_options)
#endif

namespace shardwright::detail::host {

namespace baseline {  // SSE2 or NEON
inline constexpr Index vector_bytes = 16;
}
namespace avx2 {
inline constexpr Index vector_bytes = 32;
}
namespace avx512 {
inline constexpr Index vector_bytes = 64;
}

#define SHARDWRIGHT_EACH_WIDTH "shardwright/kernels/host/lines.inc"
#include "shardwright/kernels/host/each_width.inc"

/// The widest that the processor has, and that SHARDWRIGHT_VECTOR_BYTES allows.
inline int widest_vector_bytes() {
  int bytes = 16;
#if defined(SHARDWRIGHT_WIDE_VECTORS)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2")) bytes = 32;
  if (bytes == 32 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl"))
    bytes = 64;
#endif
#if defined(SHARDWRIGHT_VECTOR_BYTES)
  if (bytes > SHARDWRIGHT_VECTOR_BYTES) bytes = SHARDWRIGHT_VECTOR_BYTES;
#endif
  return bytes;
}

/// Set as the program starts. A kernel that runs earlier sees 0, and takes the baseline.
inline int chosen_vector_bytes = widest_vector_bytes();

/// Calls `run` with the Lines of the chosen width, which as an argument also finds its namespace's functions.
template <bool Wide = true, class Run>
[[gnu::always_inline]] inline void with_lines(const Run& run) {
#if defined(SHARDWRIGHT_WIDE_VECTORS)
  if constexpr (Wide) {
#if !defined(SHARDWRIGHT_VECTOR_BYTES) || SHARDWRIGHT_VECTOR_BYTES >= 64
    if (chosen_vector_bytes == 64) return run(avx512::Lines());
#endif
#if !defined(SHARDWRIGHT_VECTOR_BYTES) || SHARDWRIGHT_VECTOR_BYTES >= 32
    if (chosen_vector_bytes == 32) return run(avx2::Lines());
#endif
  }
#endif
  run(baseline::Lines());
}

}  // namespace shardwright::detail::host
