// SPDX-License-Identifier: MIT
// Comparing and selecting. A comparison is the set of outcomes for which it holds.
#include <array>
#include <cmath>

#include "ptx/float_operands.hpp"
#include "ptx/handler.hpp"
#include "ptx/statement.hpp"

namespace shardwright::emulator {
namespace {

enum Outcome : std::uint8_t { less = 1, equal = 2, greater = 4, unordered = 8 };
enum Combination : std::uint8_t { conjunction, disjunction, exclusive, alone };

/// Stores the outcomes in `variant`, and in `count` how they combine with a further predicate.
void take_comparison(Statement& statement) {
  constexpr std::array<std::uint8_t, 18> outcomes{equal,
                                                  less | greater,
                                                  less,
                                                  less | equal,
                                                  greater,
                                                  greater | equal,
                                                  less,
                                                  less | equal,
                                                  greater,
                                                  greater | equal,
                                                  equal | unordered,
                                                  less | greater | unordered,
                                                  less | unordered,
                                                  less | equal | unordered,
                                                  greater | unordered,
                                                  greater | equal | unordered,
                                                  less | equal | greater,
                                                  unordered};
  Instruction& instruction = statement.instruction;
  instruction.variant =
      outcomes.at(statement.require_one_of({"eq", "ne", "lt", "le", "gt", "ge", "lo", "ls", "hi", "hs", "equ",
                                            "neu", "ltu", "leu", "gtu", "geu", "num", "nan"}));
  instruction.count = statement.take_one_of({"and", "or", "xor"}).value_or(alone);
  instruction.flush_subnormals = statement.take("ftz");
}

template <class T>
bool holds(const Instruction& instruction, T first, T second) {
  if constexpr (std::is_floating_point_v<T>) {
    if (std::isunordered(first, second)) return (instruction.variant & unordered) != 0;
  }
  return (instruction.variant >> (int{first >= second} + int{first > second}) & 1) != 0;
}

/// Compares one lane of the operands at `index` and the next.
bool compare(const Operands& operands, std::size_t index, int lane) {
  const Instruction& instruction = operands.instruction;
  const Type type = instruction.source_type;
  if (type.is_float()) {
    return holds(instruction, read_float(instruction, type.format, operands[index], lane),
                 read_float(instruction, type.format, operands[index + 1], lane));
  }
  const std::uint64_t first = type.extend(operands[index]);
  const std::uint64_t second = type.extend(operands[index + 1]);
  return type.is_signed
             ? holds(instruction, static_cast<std::int64_t>(first), static_cast<std::int64_t>(second))
             : holds(instruction, first, second);
}

bool combine(const Operands& operands, bool result, std::size_t index) {
  switch (operands.instruction.count) {
    case conjunction: return result && operands.predicate(index);
    case disjunction: return result || operands.predicate(index);
    case exclusive: return result != operands.predicate(index);
    default: return result;
  }
}

/// The second destination gets the upper lane of a packed type, and otherwise the opposite of the first.
const Instruction* set_two_predicates(const Instruction* self, Registers registers, Thread& /*thread*/) {
  const Operands operands{*self, registers};
  const bool result = compare(operands, 2, 0);
  const bool first = combine(operands, result, 4);
  const bool second =
      combine(operands, self->source_type.lanes() == 2 ? compare(operands, 2, 1) : !result, 4);
  operands[0] = first;
  operands[1] = second;
  return self + 1;
}

Handler decode_set_predicate(Statement& statement) {
  Instruction& instruction = statement.instruction;
  take_comparison(statement);
  const Type type = instruction.source_type = statement.take_type();
  statement.require_operands(statement.first_operand_size + (instruction.count == alone ? 2 : 3));
  if (statement.first_operand_size == 1) {
    if (instruction.count == alone && !instruction.flush_subnormals) {
      const auto native = []<class T>(T) {
        return computes([](Operands in) { return holds(in.instruction, in.as<T>(1), in.as<T>(2)); });
      };
      if (!type.is_float()) return for_integer_type(type, native);
      if (type.format == float32) return native(float{});
      if (type.format == float64) return native(double{});
    }
    statement.operands.insert(statement.operands.begin() + 1, slots::sink);
  }
  return set_two_predicates;
}

Handler decode_set(Statement& statement) {
  take_comparison(statement);
  statement.take_signature(statement.instruction.count == alone ? 3 : 4);
  statement.instruction.source_type = statement.take_type();
  return computes([](Operands in) {
    const Type type = in.instruction.type;
    const int lanes = in.instruction.source_type.lanes();
    const int width = type.bits / lanes;
    const std::uint64_t truth = type.is_float() ? encode(type.format, 1) : low_bits(width);
    const auto answer = [&](int lane) { return combine(in, compare(in, 1, lane), 3) ? truth : 0; };
    return lanes == 2 ? answer(1) << 16 | answer(0) : answer(0);
  });
}

Handler decode_select(Statement& statement) {
  statement.take_signature(4);
  return computes([](Operands in) { return in.predicate(3) ? in[1] : in[2]; });
}

Handler decode_select_by_sign(Statement& statement) {
  statement.take_signature(4);
  if (statement.take_type().is_float())
    return computes([](Operands in) { return in.as<float>(3) >= 0 ? in[1] : in[2]; });
  return computes([](Operands in) { return in.as<std::int32_t>(3) >= 0 ? in[1] : in[2]; });
}

}  // namespace

DecoderTable comparison_decoders() {
  return {{"setp", decode_set_predicate},
          {"set", decode_set},
          {"selp", decode_select},
          {"slct", decode_select_by_sign}};
}

}  // namespace shardwright::emulator
