// SPDX-License-Identifier: MIT
#include "ptx/lexer.hpp"

#include <algorithm>
#include <charconv>

#include "core/failure.hpp"

namespace shardwright::emulator {
namespace {

bool is_word_character(char character) {
  return is_digit(character) || (character >= 'a' && character <= 'z') ||
         (character >= 'A' && character <= 'Z') || character == '_' || character == '$' || character == '%' ||
         character == '.';
}

}  // namespace

void Lexer::skip_blanks() {
  while (!rest_.empty()) {
    if (rest_.front() <= ' ') {
      rest_.remove_prefix(1);
    } else if (rest_.starts_with("//")) {
      skip_past('\n');
    } else if (rest_.starts_with("/*")) {
      rest_.remove_prefix(std::min(rest_.find("*/", 2), rest_.size() - 2) + 2);
    } else {
      return;
    }
  }
  throw Failure("the PTX ends too early", cudaErrorInvalidPtx);
}

std::string_view Lexer::next() {
  skip_blanks();
  std::size_t length = 1;
  if (is_word_character(rest_.front())) {
    const bool directive = rest_.front() == '.';
    while (length < rest_.size()) {
      if (rest_[length] == ':' && rest_.substr(length).starts_with("::")) {
        length += 2;
      } else if (is_word_character(rest_[length]) && !(directive && rest_[length] == '.')) {
        ++length;
      } else {
        break;
      }
    }
  }
  const std::string_view token = rest_.substr(0, length);
  rest_.remove_prefix(length);
  return token;
}

bool Lexer::accept(std::string_view token) {
  Lexer ahead = *this;
  if (ahead.next() != token) return false;
  *this = ahead;
  return true;
}

void Lexer::expect(std::string_view token) {
  if (!accept(token)) {
    throw Failure(text("expected '", token, "' in the PTX, found '", peek(), "'"), cudaErrorInvalidPtx);
  }
}

std::uint64_t Lexer::number() {
  const bool negative = accept("-");
  const std::string_view token = next();
  std::string_view digits = token;
  if (digits.ends_with('U')) digits.remove_suffix(1);
  int base = 10;
  if (digits.size() > 1 && digits.front() == '0') {
    const bool prefixed = !is_digit(digits[1]);
    base = !prefixed ? 8 : digits[1] == 'b' || digits[1] == 'B' ? 2 : 16;
    digits.remove_prefix(prefixed ? 2 : 1);
  }
  std::uint64_t value = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value, base);
  if (error != std::errc{} || end != digits.end()) {
    throw Failure(text("expected a number in the PTX, found '", token, "'"), cudaErrorInvalidPtx);
  }
  return negative ? -value : value;
}

std::string_view Lexer::skip_past(char mark) {
  const std::string_view skipped = rest_.substr(0, rest_.find(mark));
  rest_.remove_prefix(std::min(skipped.size() + 1, rest_.size()));
  return skipped;
}

}  // namespace shardwright::emulator
