// SPDX-License-Identifier: MIT
// Which reductions NCCL may be left to do.
#pragma once

#include <nccl.h>

#include "shardwright/backend/cuda/floats.cuh"
#include "shardwright/core/reduction.hpp"

namespace shardwright::detail::nccl {

/// ncclNumTypes for those that it lacks: 16-bit integers and complex numbers.
constexpr ncclDataType_t nccl_type(ElementType type) {
  const auto sized = [&](int bytes, ncclDataType_t match, ncclDataType_t otherwise = ncclNumTypes) {
    return type.bytes == bytes ? match : otherwise;
  };
  switch (type.family) {
    case Family::signed_integer: return sized(1, ncclInt8, sized(4, ncclInt32, sized(8, ncclInt64)));
    case Family::unsigned_integer: return sized(1, ncclUint8, sized(4, ncclUint32, sized(8, ncclUint64)));
    case Family::ieee: return sized(2, ncclFloat16, sized(4, ncclFloat32, sized(8, ncclFloat64)));
    case Family::bfloat: return ncclBfloat16;
    case Family::e4m3: return ncclFloat8e4m3;
    case Family::e5m2: return ncclFloat8e5m2;
    default: return ncclNumTypes;
  }
}

/// An average is NCCL's sum and then our division: ncclAvg rounds each term, and drops a tail on one rank
/// in 2.28.
constexpr ncclRedOp_t nccl_op(Op reduction) {
  return reduction == Op::max       ? ncclMax
         : reduction == Op::min     ? ncclMin
         : reduction == Op::product ? ncclProd
                                    : ncclSum;
}

/// Whether NCCL's result differs from ours by rounding at most. It does not promise to keep a NaN in Max and
/// Min, and the sum behind an average could overflow a narrow float.
template <class A>
constexpr bool nccl_can_reduce(int compute_major) {
  using T = typename A::Element;
  constexpr bool is_fp8 = family_of<T> == Family::e4m3 || family_of<T> == Family::e5m2;
  return nccl_type(element_type<T>) != ncclNumTypes &&
         (std::integral<T> || A::reduction == Op::sum || A::reduction == Op::product) &&
         !(A::averages && small_float<T> != Family::opaque) && (!is_fp8 || compute_major >= 9);
}

}  // namespace shardwright::detail::nccl
