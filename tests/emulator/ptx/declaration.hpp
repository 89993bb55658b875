// SPDX-License-Identifier: MIT
#pragma once

#include <cstdint>
#include <string_view>

#include "core/failure.hpp"
#include "ptx/lexer.hpp"
#include "ptx/type.hpp"

namespace shardwright::emulator {

/// A variable or parameter, as in `.align 4 .b8 name[16]`.
struct Declaration {
  std::string_view name;
  std::uint32_t element_bytes = 0;
  std::uint32_t alignment = 0;
  /// Zero for an array with no extent.
  std::uint32_t size = 0;
};

/// Reads from after the state space to before the initialiser or the closing mark.
inline Declaration parse_declaration(Lexer& lexer) {
  Declaration declaration;
  std::string_view token = lexer.next();
  // What follows .ptr describes the memory pointed to, not the parameter.
  bool pointee = false;
  for (; token.front() == '.'; token = lexer.next()) {
    if (token == ".align") {
      const auto alignment = static_cast<std::uint32_t>(lexer.number());
      if (!pointee) declaration.alignment = alignment;
    } else if (token == ".ptr") {
      pointee = true;
    } else if (const auto type = parse_type(token.substr(1))) {
      declaration.element_bytes = type->bytes();
    } else if (!pointee) {
      throw Failure(text("unknown attribute ", token, " in a PTX declaration"), cudaErrorInvalidPtx);
    }
  }
  declaration.name = token;
  declaration.size = declaration.element_bytes;
  if (declaration.alignment == 0) declaration.alignment = declaration.element_bytes;
  while (lexer.accept("[")) {
    declaration.size *= lexer.peek() == "]" ? 0 : static_cast<std::uint32_t>(lexer.number());
    lexer.expect("]");
  }
  return declaration;
}

}  // namespace shardwright::emulator
