// SPDX-License-Identifier: MIT
// Integer arithmetic. Sums and low products work on whole slots, since their low bits ignore the high ones.
#include <algorithm>
#include <limits>

#include "core/failure.hpp"
#include "ptx/handler.hpp"
#include "ptx/statement.hpp"
#include "ptx/thread.hpp"

namespace shardwright::emulator {
namespace {

__extension__ using Wide = unsigned __int128;
__extension__ using SignedWide = __int128;

enum Half : std::uint8_t { low, high, wide };
enum CarryFlag : std::uint8_t {
  reads_carry = 1,
  writes_carry = 2,
  subtracts = 4,
  multiplies = 8,
  takes_high = 16
};

std::uint64_t high_product(const Operands& operands) {
  const Type type = operands.instruction.type;
  const auto widen = [&](std::uint64_t value) {
    return type.is_signed ? static_cast<Wide>(SignedWide{static_cast<std::int64_t>(value)}) : Wide{value};
  };
  return static_cast<std::uint64_t>(widen(operands.typed(1)) * widen(operands.typed(2)) >> type.bits);
}

const Instruction* with_carry(const Instruction* self, Registers registers, Thread& thread) {
  const Operands operands{*self, registers};
  const std::uint64_t mask = low_bits(self->type.bits);
  const bool product = (self->variant & multiplies) != 0;
  std::uint64_t first = operands[1];
  if (product) first = (self->variant & takes_high) != 0 ? high_product(operands) : operands[1] * operands[2];
  const Wide second =
      Wide{operands[product ? 3 : 2] & mask} + ((self->variant & reads_carry) != 0 && thread.carry);
  const Wide result = (self->variant & subtracts) != 0 ? (first & mask) - second : (first & mask) + second;
  if ((self->variant & writes_carry) != 0) thread.carry = result >> self->type.bits != 0;
  operands[0] = static_cast<std::uint64_t>(result);
  return self + 1;
}

/// Returns the handler for the extended-precision form, or null if the statement is not of it.
Handler decode_carry(Statement& statement, unsigned flags) {
  if (statement.opcode().ends_with('c')) flags |= reads_carry;
  if (statement.take("cc")) flags |= writes_carry;
  statement.instruction.variant = static_cast<std::uint8_t>(flags);
  return (flags & (reads_carry | writes_carry)) != 0 ? with_carry : nullptr;
}

std::int64_t saturate_word(std::uint64_t value) {
  using Limits = std::numeric_limits<std::int32_t>;
  return std::clamp<std::int64_t>(static_cast<std::int64_t>(value), Limits::min(), Limits::max());
}

Handler decode_add(Statement& statement) {
  statement.take_signature(3);
  if (const Handler handler = decode_carry(statement, 0)) return handler;
  if (statement.take("sat"))
    return computes([](Operands in) { return saturate_word(in.typed(1) + in.typed(2)); });
  return computes([](Operands in) { return in[1] + in[2]; });
}

Handler decode_subtract(Statement& statement) {
  statement.take_signature(3);
  if (const Handler handler = decode_carry(statement, subtracts)) return handler;
  if (statement.take("sat"))
    return computes([](Operands in) { return saturate_word(in.typed(1) - in.typed(2)); });
  return computes([](Operands in) { return in[1] - in[2]; });
}

Handler decode_multiply(Statement& statement) {
  statement.take_signature(3);
  switch (statement.require_one_of({"lo", "hi", "wide"})) {
    case low: return computes([](Operands in) { return in[1] * in[2]; });
    case high: return computes([](Operands in) { return high_product(in); });
    default: return computes([](Operands in) { return in.typed(1) * in.typed(2); });
  }
}

Handler decode_multiply_add(Statement& statement) {
  statement.take_signature(4);
  const std::uint8_t half = statement.require_one_of({"lo", "hi", "wide"});
  if (const Handler handler = decode_carry(statement, half == high ? multiplies | takes_high : multiplies)) {
    return handler;
  }
  switch (half) {
    case low: return computes([](Operands in) { return in[1] * in[2] + in[3]; });
    case high: return computes([](Operands in) { return high_product(in) + in[3]; });
    default: return computes([](Operands in) { return in.typed(1) * in.typed(2) + in[3]; });
  }
}

Handler decode_multiply_24(Statement& statement) {
  const bool adds = statement.opcode() == "mad24";
  statement.take_signature(adds ? 4 : 3);
  statement.instruction.type.bits = 24;
  statement.instruction.count = statement.require_one_of({"lo", "hi"}) == high ? 16 : 0;
  if (adds)
    return computes([](Operands in) { return (in.typed(1) * in.typed(2) >> in.instruction.count) + in[3]; });
  return computes([](Operands in) { return in.typed(1) * in.typed(2) >> in.instruction.count; });
}

template <bool remainder>
Handler decode_divide(Statement& statement) {
  return for_integer_type(statement.take_signature(3), []<class T>(T) {
    return computes([](Operands in) -> std::uint64_t {
      const T dividend = in.as<T>(1);
      const T divisor = in.as<T>(2);
      // The device gives an unspecified value and goes on.
      if (divisor == 0) throw Failure("integer division by zero");
      // The lowest value divided by -1 wraps on the device, but would trap on the host.
      if (std::is_signed_v<T> && divisor == static_cast<T>(-1)) return remainder ? 0 : -in[1];
      return static_cast<std::uint64_t>(remainder ? dividend % divisor : dividend / divisor);
    });
  });
}

template <bool maximum>
Handler decode_extreme(Statement& statement) {
  return for_integer_type(statement.take_signature(3), []<class T>(T) {
    return computes([](Operands in) { return (in.as<T>(1) < in.as<T>(2)) == maximum ? in[2] : in[1]; });
  });
}

Handler decode_absolute_difference(Statement& statement) {
  return for_integer_type(statement.take_signature(4), []<class T>(T) {
    return computes(
        [](Operands in) { return in[3] + (in.as<T>(1) < in.as<T>(2) ? in[2] - in[1] : in[1] - in[2]); });
  });
}

Handler decode_negate(Statement& statement) {
  statement.take_signature(2);
  return computes([](Operands in) { return -in[1]; });
}

Handler decode_absolute(Statement& statement) {
  statement.take_signature(2);
  return computes([](Operands in) { return static_cast<std::int64_t>(in.typed(1)) < 0 ? -in[1] : in[1]; });
}

/// dp4a multiplies bytes by bytes; dp2a multiplies halves by the low or the high two bytes.
Handler decode_dot_product(Statement& statement) {
  Instruction& instruction = statement.instruction;
  const bool halves = statement.opcode() == "dp2a";
  statement.take_signature(4);
  instruction.source_type = statement.take_type();
  instruction.type.bits = halves ? 16 : 8;
  instruction.source_type.bits = 8;
  instruction.count = halves && statement.require_one_of({"lo", "hi"}) == high ? 16 : 0;
  return computes([](Operands in) {
    const Instruction& self = in.instruction;
    std::uint64_t sum = in[3];
    for (int term = 0; term < 32 / self.type.bits; ++term) {
      sum += self.type.extend(in[1] >> term * self.type.bits) *
             self.source_type.extend(in[2] >> (self.count + 8 * term));
    }
    return sum;
  });
}

}  // namespace

DecoderTable integer_decoders() {
  return {{"add", decode_add},           {"addc", decode_add},
          {"sub", decode_subtract},      {"subc", decode_subtract},
          {"mul", decode_multiply},      {"mad", decode_multiply_add},
          {"madc", decode_multiply_add}, {"mul24", decode_multiply_24},
          {"mad24", decode_multiply_24}, {"div", decode_divide<false>},
          {"rem", decode_divide<true>},  {"min", decode_extreme<false>},
          {"max", decode_extreme<true>}, {"sad", decode_absolute_difference},
          {"neg", decode_negate},        {"abs", decode_absolute},
          {"dp4a", decode_dot_product},  {"dp2a", decode_dot_product}};
}

}  // namespace shardwright::emulator
