// SPDX-License-Identifier: MIT
// Between elements as they are stored and as they are reduced. Narrow floats convert in hardware, two at a
// time; for the 8-bit ones that takes sm_89.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "shardwright/core/reduction.hpp"
#include "shardwright/kernels/cuda/access.cuh"

namespace shardwright::detail::cuda {

/// `Lanes` neighbouring elements, which one access moves.
template <class T, int Lanes>
using Pack = std::conditional_t<Lanes == 1, T, Words<Lanes == 1 ? 4 : Lanes * sizeof(T)>>;

template <class T, int Lanes>
struct Totals {
  T at[Lanes];
};

template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 1, std::uint8_t, std::uint16_t>;
template <class T>
inline constexpr __nv_fp8_interpretation_t fp8_kind = small_float<T> == Family::e4m3 ? __NV_E4M3 : __NV_E5M2;

/// From the low end of `bits`.
template <class T>
__device__ __forceinline__ float2 widen_pair(unsigned bits) {
  if constexpr (small_float<T> == Family::bfloat) {
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000U)};
  } else {
    if constexpr (sizeof(T) == 1)
      bits =
          bits_as<unsigned>(__nv_cvt_fp8x2_to_halfraw2(static_cast<__nv_fp8x2_storage_t>(bits), fp8_kind<T>));
    float2 pair;
    asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(pair.x), "=f"(pair.y)
        : "r"(bits));
    return pair;
  }
}

template <class T>
__device__ __forceinline__ unsigned narrow_pair(float2 pair) {
  if constexpr (small_float<T> == Family::bfloat) {
    return bits_as<unsigned>(static_cast<__nv_bfloat162_raw>(__float22bfloat162_rn(pair)));
  } else if constexpr (small_float<T> == Family::ieee) {
    return bits_as<unsigned>(static_cast<__half2_raw>(__float22half2_rn(pair)));
  } else {
    return __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, fp8_kind<T>);
  }
}

template <class T, int Lanes>
__device__ __forceinline__ Totals<Accumulator<T>, Lanes> widen(const Pack<T, Lanes>& pack) {
  Totals<Accumulator<T>, Lanes> wide;
  if constexpr (small_float<T> == Family::opaque) {
    std::memcpy(&wide, &pack, sizeof(pack));
  } else if constexpr (Lanes == 1) {
    wide.at[0] = widen_pair<T>(reinterpret_cast<const BitsOf<T>&>(pack)).x;
  } else {
#pragma unroll
    for (int i = 0; i < Lanes; i += 2) {
      const float2 pair = widen_pair<T>(pack.at[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8);
      wide.at[i] = pair.x;
      wide.at[i + 1] = pair.y;
    }
  }
  return wide;
}

template <class T, int Lanes>
__device__ __forceinline__ Pack<T, Lanes> narrow(const Totals<Accumulator<T>, Lanes>& wide) {
  Pack<T, Lanes> pack = {};
  if constexpr (small_float<T> == Family::opaque) {
    std::memcpy(&pack, &wide, sizeof(pack));
  } else if constexpr (Lanes == 1) {
    reinterpret_cast<BitsOf<T>&>(pack) = static_cast<BitsOf<T>>(narrow_pair<T>({wide.at[0], 0}));
  } else {
#pragma unroll
    for (int i = 0; i < Lanes; i += 2)
      pack.at[i * sizeof(T) / 4] |= narrow_pair<T>({wide.at[i], wide.at[i + 1]}) << i * sizeof(T) % 4 * 8;
  }
  return pack;
}

}  // namespace shardwright::detail::cuda
