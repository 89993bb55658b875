// SPDX-License-Identifier: MIT
// CUDA's 16-bit and 8-bit floats, as elements.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "shardwright/core/element.hpp"

namespace shardwright::detail {

template <>
inline constexpr Family small_float<__half> = Family::ieee;
template <>
inline constexpr Family small_float<__nv_bfloat16> = Family::bfloat;
template <>
inline constexpr Family small_float<__nv_fp8_e4m3> = Family::e4m3;
template <>
inline constexpr Family small_float<__nv_fp8_e5m2> = Family::e5m2;

}  // namespace shardwright::detail
