// SPDX-License-Identifier: MIT
#include "ptx/statement.hpp"

#include <algorithm>

#include "core/failure.hpp"
#include "core/state.hpp"

namespace shardwright::emulator {
namespace {

struct Decoders {
  Decoders() {
    for (const auto family : {bit_decoders, comparison_decoders, conversion_decoders, memory_decoders,
                              synchronization_decoders}) {
      const DecoderTable table = family();
      integer.insert(table.begin(), table.end());
      floating.insert(table.begin(), table.end());
    }
  }
  DecoderTable integer = integer_decoders();
  DecoderTable floating = float_decoders();
};

}  // namespace

Statement::Statement(std::string_view word) : word_(word) {
  for (std::size_t dot = word.find('.'); dot != std::string_view::npos;) {
    const std::size_t next = word.find('.', dot + 1);
    modifiers_.push_back(word.substr(dot + 1, next - dot - 1));
    dot = next;
  }
}

bool Statement::take(std::string_view modifier) {
  const auto found = std::ranges::find(modifiers_, modifier);
  if (found == modifiers_.end()) return false;
  modifiers_.erase(found);
  return true;
}

std::optional<std::uint8_t> Statement::take_one_of(std::initializer_list<std::string_view> choices) {
  std::uint8_t position = 0;
  for (const std::string_view choice : choices) {
    if (take(choice)) return position;
    ++position;
  }
  return std::nullopt;
}

std::uint8_t Statement::require_one_of(std::initializer_list<std::string_view> choices) {
  const std::optional<std::uint8_t> choice = take_one_of(choices);
  require(choice.has_value());
  return choice.value_or(0);
}

void Statement::ignore(std::initializer_list<std::string_view> modifiers) {
  for (const std::string_view modifier : modifiers) take(modifier);
}

Type Statement::take_type() {
  for (const std::string_view modifier : modifiers_) {
    if (const std::optional<Type> type = parse_type(modifier)) {
      take(modifier);
      return *type;
    }
  }
  require(false);
  return {};
}

std::optional<Type> Statement::last_type() const {
  for (auto modifier = modifiers_.rbegin(); modifier != modifiers_.rend(); ++modifier) {
    if (const std::optional<Type> type = parse_type(*modifier)) return type;
  }
  return std::nullopt;
}

void Statement::require(bool known) const {
  if (!known) {
    throw Failure(text("unknown instruction ", word_, " with ", operands.size(), " operands"),
                  cudaErrorInvalidPtx);
  }
}

Instruction decode_statement(Statement& statement) {
  const Decoders& decoders = immortal<Decoders>();
  const DecoderTable& table =
      statement.last_type().value_or(Type{}).is_float() ? decoders.floating : decoders.integer;
  const auto decoder = table.find(statement.opcode());
  statement.require(decoder != table.end());
  Instruction& instruction = statement.instruction;
  instruction.execute = decoder->second(statement);
  statement.require(instruction.execute != nullptr &&
                    statement.operands.size() <= instruction.operands.size());
  statement.require_all_taken();
  std::ranges::copy(statement.operands, instruction.operands.begin());
  return instruction;
}

}  // namespace shardwright::emulator
