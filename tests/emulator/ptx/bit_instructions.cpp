// SPDX-License-Identifier: MIT
// Moves, logic, shifts and bit fields.
#include <algorithm>
#include <bit>
#include <functional>

#include "ptx/control_instructions.hpp"
#include "ptx/handler.hpp"
#include "ptx/statement.hpp"

namespace shardwright::emulator {
namespace {

const Instruction* unpack(const Instruction* self, Registers registers, Thread& /*thread*/) {
  const Operands operands{*self, registers};
  const std::uint64_t whole = operands[self->count];
  for (unsigned part = 0; part < self->count; ++part)
    operands[part] = whole >> part * (self->type.bits / self->count);
  return self + 1;
}

Handler decode_move(Statement& statement) {
  statement.instruction.type = statement.take_type();
  const std::size_t parts = statement.operands.size() - 1;
  if (parts == 1 && statement.operands[1] == slots::global_timer) return read_global_timer;
  if (parts == 1) return computes([](Operands in) { return in[1]; });
  statement.require(parts == 2 || parts == 4);
  statement.instruction.count = static_cast<std::uint8_t>(parts);
  if (statement.first_operand_size > 1) return unpack;
  return computes([](Operands in) {
    const unsigned width = in.instruction.type.bits / in.instruction.count;
    std::uint64_t whole = 0;
    const std::uint64_t mask = (std::uint64_t{1} << width) - 1;
    for (unsigned part = 0; part < in.instruction.count; ++part) {
      whole |= (in[1 + part] & mask) << part * width;
    }
    return whole;
  });
}

template <class Operator>
Handler decode_logic(Statement& statement) {
  statement.take_signature(3);
  return computes([](Operands in) { return Operator{}(in[1], in[2]); });
}

Handler decode_not(Statement& statement) {
  statement.take_signature(2);
  return computes([](Operands in) { return ~in[1]; });
}

Handler decode_is_zero(Statement& statement) {
  statement.take_signature(2);
  return computes([](Operands in) { return in.typed(1) == 0; });
}

Handler decode_truth_table(Statement& statement) {
  statement.take_signature(5);
  return computes([](Operands in) {
    std::uint64_t result = 0;
    for (unsigned row = 0; row < 8; ++row) {
      if ((in[4] >> row & 1) == 0) continue;
      result |= ((row & 4) != 0 ? in[1] : ~in[1]) & ((row & 2) != 0 ? in[2] : ~in[2]) &
                ((row & 1) != 0 ? in[3] : ~in[3]);
    }
    return result;
  });
}

Handler decode_shift_left(Statement& statement) {
  statement.take_signature(3);
  return computes([](Operands in) { return in.word(2) < 64 ? in[1] << in.word(2) : 0; });
}

Handler decode_shift_right(Statement& statement) {
  if (statement.take_signature(3).is_signed) {
    return computes(
        [](Operands in) { return static_cast<std::int64_t>(in.typed(1)) >> std::min(in.word(2), 63U); });
  }
  return computes([](Operands in) { return in.word(2) < 64 ? in.typed(1) >> in.word(2) : 0; });
}

void take_clamp_or_wrap(Statement& statement) {
  statement.instruction.saturate = statement.require_one_of({"wrap", "clamp"}) == 1;
}

/// A position or a width in a word, clamped or wrapped as the instruction says.
std::uint32_t bit_count(const Operands& operands, std::size_t index) {
  return operands.instruction.saturate ? std::min(operands.word(index), 32U) : operands.word(index) % 32;
}

Handler decode_funnel_shift(Statement& statement) {
  statement.take_signature(4);
  take_clamp_or_wrap(statement);
  if (statement.require_one_of({"l", "r"}) == 0) {
    return computes([](Operands in) { return (in[2] << 32 | in.word(1)) << bit_count(in, 3) >> 32; });
  }
  return computes([](Operands in) { return (in[2] << 32 | in.word(1)) >> bit_count(in, 3); });
}

Handler decode_bit_mask(Statement& statement) {
  statement.take_signature(3);
  take_clamp_or_wrap(statement);
  return computes([](Operands in) { return low_bits(bit_count(in, 2)) << bit_count(in, 1); });
}

Handler decode_extend(Statement& statement) {
  statement.take_signature(3);
  take_clamp_or_wrap(statement);
  return computes([](Operands in) {
    const Type field{static_cast<std::uint8_t>(bit_count(in, 2)), in.instruction.type.is_signed};
    return field.bits == 0 ? 0 : field.extend(in[1]);
  });
}

Handler decode_field_extract(Statement& statement) {
  statement.take_signature(4);
  return computes([](Operands in) -> std::uint64_t {
    const Type type = in.instruction.type;
    const unsigned position = in.as<std::uint8_t>(2);
    const unsigned length = in.as<std::uint8_t>(3);
    if (length == 0) return 0;
    if (position >= type.bits) return type.is_signed ? -(in.typed(1) >> 63) : 0;
    const Type field{static_cast<std::uint8_t>(std::min(length, type.bits - position)), type.is_signed};
    return field.extend(in[1] >> position);
  });
}

Handler decode_field_insert(Statement& statement) {
  statement.take_signature(5);
  return computes([](Operands in) {
    const unsigned position = in.as<std::uint8_t>(3);
    if (position >= 64) return in[2];
    const std::uint64_t field = low_bits(in.as<std::uint8_t>(4)) << position;
    return (in[2] & ~field) | (in[1] << position & field);
  });
}

Handler decode_permute(Statement& statement) {
  statement.take_signature(4);
  return computes([](Operands in) {
    const std::uint64_t bytes = in[2] << 32 | in.word(1);
    std::uint64_t result = 0;
    for (unsigned place = 0; place < 4; ++place) {
      const std::uint64_t selector = in[3] >> 4 * place;
      const std::uint64_t byte = bytes >> 8 * (selector & 7) & 0xFF;
      const bool replicates_sign = (selector & 8) != 0;
      result |= (replicates_sign ? (byte >> 7) * 0xFF : byte) << 8 * place;
    }
    return result;
  });
}

Handler decode_population_count(Statement& statement) {
  statement.take_signature(2);
  return computes([](Operands in) { return std::popcount(in.typed(1)); });
}

Handler decode_leading_zeros(Statement& statement) {
  statement.take_signature(2);
  return computes(
      [](Operands in) { return std::countl_zero(in.typed(1)) - (64 - in.instruction.type.bits); });
}

Handler decode_find_leading_bit(Statement& statement) {
  statement.take_signature(2);
  statement.instruction.variant = statement.take("shiftamt") ? 1 : 0;
  return computes([](Operands in) {
    const Type type = in.instruction.type;
    const bool negative = type.is_signed && static_cast<std::int64_t>(in.typed(1)) < 0;
    const int position = 63 - std::countl_zero(negative ? ~in.typed(1) : in.typed(1));
    return position >= 0 && in.instruction.variant != 0 ? type.bits - 1 - position : position;
  });
}

Handler decode_reverse(Statement& statement) {
  statement.take_signature(2);
  return computes([](Operands in) {
    std::uint64_t result = 0;
    for (unsigned bit = 0; bit < in.instruction.type.bits; ++bit) result = result << 1 | (in[1] >> bit & 1);
    return result;
  });
}

}  // namespace

DecoderTable bit_decoders() {
  return {{"mov", decode_move},
          {"and", decode_logic<std::bit_and<>>},
          {"or", decode_logic<std::bit_or<>>},
          {"xor", decode_logic<std::bit_xor<>>},
          {"not", decode_not},
          {"cnot", decode_is_zero},
          {"lop3", decode_truth_table},
          {"shl", decode_shift_left},
          {"shr", decode_shift_right},
          {"shf", decode_funnel_shift},
          {"bmsk", decode_bit_mask},
          {"szext", decode_extend},
          {"bfe", decode_field_extract},
          {"bfi", decode_field_insert},
          {"prmt", decode_permute},
          {"popc", decode_population_count},
          {"clz", decode_leading_zeros},
          {"bfind", decode_find_leading_bit},
          {"brev", decode_reverse}};
}

}  // namespace shardwright::emulator
