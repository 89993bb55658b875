// SPDX-License-Identifier: MIT
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "ptx/kernel.hpp"
#include "ptx/thread.hpp"

/// Helpers for writing handlers.
namespace shardwright::emulator {

template <class T>
T from_bits(std::uint64_t bits) {
  if constexpr (std::is_same_v<T, float>) {
    return std::bit_cast<float>(static_cast<std::uint32_t>(bits));
  } else if constexpr (std::is_same_v<T, double>) {
    return std::bit_cast<double>(bits);
  } else {
    return static_cast<T>(bits);
  }
}

/// The operands of one instruction in one thread.
struct Operands {
  const Instruction& instruction;
  Registers registers;

  std::uint64_t& operator[](std::size_t index) const { return registers[instruction.operands[index]]; }
  template <class T>
  [[nodiscard]] T as(std::size_t index) const {
    return from_bits<T>((*this)[index]);
  }
  [[nodiscard]] std::uint32_t word(std::size_t index) const { return as<std::uint32_t>(index); }
  [[nodiscard]] bool predicate(std::size_t index) const { return ((*this)[index] & 1) != 0; }
  /// Truncated to the instruction's type, then extended to 64 bits.
  [[nodiscard]] std::uint64_t typed(std::size_t index) const {
    return instruction.type.extend((*this)[index]);
  }
};

/// The handler that stores in the first operand what `function`, a lambda with no captures, makes of
/// Operands.
template <class Function>
Handler computes(Function /*function*/) {
  return [](const Instruction* self, Registers registers, Thread& thread) {
    const Operands operands{*self, registers};
    operands[0] = static_cast<std::uint64_t>(Function{}(operands));
    return proceed(self + 1, registers, thread);
  };
}

/// Calls `select` with a value of the C++ integer type that matches `type`. Null if there is none.
template <class Select>
Handler for_integer_type(Type type, Select select) {
  switch (type.is_float() ? 0 : type.bits) {
    case 16: return type.is_signed ? select(std::int16_t{}) : select(std::uint16_t{});
    case 32: return type.is_signed ? select(std::int32_t{}) : select(std::uint32_t{});
    case 64: return type.is_signed ? select(std::int64_t{}) : select(std::uint64_t{});
    default: return nullptr;
  }
}

/// The low `count` bits set; `count` may be 64 or more.
inline std::uint64_t low_bits(std::uint64_t count) {
  return count >= 64 ? ~std::uint64_t{0} : (std::uint64_t{1} << count) - 1;
}

}  // namespace shardwright::emulator
