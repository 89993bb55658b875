// SPDX-License-Identifier: MIT
// Includes the file that SHARDWRIGHT_EACH_WIDTH names once for each width of vector. See widths.hpp.

namespace baseline {
#include SHARDWRIGHT_EACH_WIDTH
}

#if defined(SHARDWRIGHT_WIDE_VECTORS)
SHARDWRIGHT_BEGIN_TARGET("avx2,bmi2,popcnt")
namespace avx2 {
#include SHARDWRIGHT_EACH_WIDTH
}
SHARDWRIGHT_END_TARGET

SHARDWRIGHT_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,bmi2,popcnt")
namespace avx512 {
#include SHARDWRIGHT_EACH_WIDTH
}
SHARDWRIGHT_END_TARGET
#endif

#undef SHARDWRIGHT_EACH_WIDTH
