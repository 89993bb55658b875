// SPDX-License-Identifier: MIT
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "ptx/kernel.hpp"

namespace shardwright::emulator {

/// One PTX instruction on its way to an Instruction.
/// A decoder takes the modifiers that it understands; any left over makes the instruction unknown.
class Statement {
 public:
  explicit Statement(std::string_view word);

  [[nodiscard]] std::string_view opcode() const { return word_.substr(0, word_.find('.')); }
  bool take(std::string_view modifier);
  /// Takes the first of `choices` that is there, and returns its position among them.
  std::optional<std::uint8_t> take_one_of(std::initializer_list<std::string_view> choices);
  /// As `take_one_of`, but one must be there.
  std::uint8_t require_one_of(std::initializer_list<std::string_view> choices);
  /// Takes those of `modifiers` that are there; for hints that cannot change a result here.
  void ignore(std::initializer_list<std::string_view> modifiers);
  /// Takes the first type that is left.
  Type take_type();
  /// Takes the instruction's type and checks the number of operands.
  Type take_signature(std::size_t operand_count) {
    require_operands(operand_count);
    return instruction.type = take_type();
  }
  [[nodiscard]] std::optional<Type> last_type() const;

  /// @throws Failure that names the instruction as unknown, unless `known`.
  void require(bool known) const;
  void require_operands(std::size_t count) const { require(operands.size() == count); }
  void require_all_taken() const { require(modifiers_.empty()); }

  /// Flattened: each element of a vector and each half of `a|b` is one entry.
  std::vector<Slot> operands;
  /// How many entries the first operand has.
  std::size_t first_operand_size = 0;
  /// The state space of the variable that an address operand names, and its place there.
  std::optional<Space> variable_space;
  Region variable;
  /// The decoder fills in all but the operands and the offset of an address.
  Instruction instruction;

 private:
  std::string_view word_;
  std::vector<std::string_view> modifiers_;
};

/// Checks a statement, fills in its instruction and returns the handler.
using Decoder = Handler (*)(Statement&);
using DecoderTable = std::unordered_map<std::string_view, Decoder>;

/// One table for each family of instructions.
/// An opcode that is in both of the first two goes to the one that matches its last type.
DecoderTable integer_decoders();
DecoderTable float_decoders();
DecoderTable bit_decoders();
DecoderTable comparison_decoders();
DecoderTable conversion_decoders();
DecoderTable memory_decoders();
DecoderTable synchronization_decoders();

/// @throws Failure if the opcode, a modifier or the number of operands is unknown.
Instruction decode_statement(Statement& statement);

}  // namespace shardwright::emulator
