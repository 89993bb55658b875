// SPDX-License-Identifier: MIT
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "ptx/float_format.hpp"
#include "ptx/kernel.hpp"

/// The modifiers that all floating-point instructions treat alike.
namespace shardwright::emulator {

/// The value of one lane of a source operand, after `.ftz`.
inline double read_float(const Instruction& instruction, FloatFormat format, std::uint64_t bits,
                         int lane = 0) {
  bits >>= lane * format.bits();
  return decode(format, instruction.flush_subnormals ? flush_subnormal(format, bits) : bits);
}

/// The bits of a result, after `.sat`, `.relu`, rounding and `.ftz`.
inline std::uint64_t write_float(const Instruction& instruction, FloatFormat format, double value) {
  if (instruction.saturate) value = value > 0 ? std::min(value, 1.0) : 0;
  if (instruction.clamp_negative && value <= 0) value = 0;
  const std::uint64_t bits = encode(format, value, instruction.rounding);
  return instruction.flush_subnormals ? flush_subnormal(format, bits) : bits;
}

}  // namespace shardwright::emulator
