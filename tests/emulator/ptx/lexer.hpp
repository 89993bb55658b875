// SPDX-License-Identifier: MIT
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace shardwright::emulator {

/// Splits PTX into words and single punctuation marks, dropping comments.
/// An opcode with its modifiers is one word; directives such as `.reg.b32` split at each dot.
/// Every method throws a Failure if the text is not as it expects.
class Lexer {
 public:
  explicit Lexer(std::string_view source) : rest_(source) {}

  std::string_view next();
  [[nodiscard]] std::string_view peek() const { return Lexer(*this).next(); }
  /// Consumes the next token if it is `token`.
  bool accept(std::string_view token);
  void expect(std::string_view token);
  /// An integer, possibly negative, or the bits of a hexadecimal floating-point literal.
  std::uint64_t number();
  /// Consumes the text up to and including `mark`, and returns what came before it.
  std::string_view skip_past(char mark);

 private:
  void skip_blanks();
  std::string_view rest_;
};

inline bool is_digit(char character) { return character >= '0' && character <= '9'; }

}  // namespace shardwright::emulator
