// SPDX-License-Identifier: MIT
// The task that turns floats into 16-bit floats.
#pragma once

#include "shardwright/core/element.hpp"
#include "shardwright/core/job.hpp"
#include "shardwright/core/task.hpp"

namespace shardwright::detail {

/// A simplified job with one source and one target. It rounds to nearest even.
struct NarrowFloats {
  Job loops;
  Operand operands[2];
  bool to_half = false;  ///< or else to BFloat16

  SHARDWRIGHT_HOST_DEVICE std::uint16_t narrow(float value) const {
    return to_half ? Half(value).bits : BFloat16(value).bits;
  }

  /// The start of trip `line` of all loops but the innermost.
  SHARDWRIGHT_HOST_DEVICE std::byte* start_of(int operand, Index line) const {
    std::byte* at = operands[operand].data;
    for (int loop = 1; loop < loops.depth; line /= loops.extent[loop++])
      at += line % loops.extent[loop] * operands[operand].stride[loop];
    return at;
  }
};

}  // namespace shardwright::detail
