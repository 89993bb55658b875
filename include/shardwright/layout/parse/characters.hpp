// SPDX-License-Identifier: MIT
// Text as people type and paste it: its characters, its numbers, and how a part of it is quoted in an error.
#pragma once

#include <algorithm>
#include <charconv>
#include <string_view>

#include "shardwright/core/error.hpp"

namespace shardwright::detail::parse {

inline constexpr Index most_bytes = 1 << 20;

[[noreturn, gnu::cold]] inline void refuse(std::initializer_list<Word> words) { fail<UsageError>(words); }

// These do not depend on the locale.
constexpr bool is_digit(char c) { return c >= '0' && c <= '9'; }
constexpr char lower(char c) { return c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c; }
constexpr bool is_alpha(char c) { return c == '_' || (lower(c) >= 'a' && lower(c) <= 'z'); }
constexpr bool continues_character(char c) { return (static_cast<unsigned char>(c) & 0xc0U) == 0x80U; }
/// 0 if `c` opens nothing.
constexpr char closer_of(char c) {
  return c == '(' ? ')' : c == '[' ? ']' : c == '<' ? '>' : c == '{' ? '}' : '\0';
}

inline std::string lowered(std::string_view typed) {
  std::string out(typed);
  for (char& c : out) c = lower(c);
  return out;
}

/// Takes the characters at the front that `belong`.
inline std::string_view take_while(std::string_view& rest, bool (*belong)(char)) {
  const std::string_view taken(rest.begin(), std::ranges::find_if_not(rest, belong));
  rest.remove_prefix(taken.size());
  return taken;
}

inline std::string_view trimmed(std::string_view part) {
  while (part.starts_with(' ')) part.remove_prefix(1);
  while (part.ends_with(' ')) part.remove_suffix(1);
  return part;
}

/// On one line, and short.
inline std::string in_quotes(std::string_view part) {
  constexpr std::size_t longest = 60;
  std::size_t length = part.size() <= longest ? part.size() : longest - 3;
  while (length > 0 && length < part.size() && continues_character(part[length])) --length;
  std::string out(part.substr(0, length));
  std::ranges::replace_if(out, [](char c) { return static_cast<unsigned char>(c) < ' ' || c == 0x7f; }, '?');
  return text({"'", out, length < part.size() ? "...'" : "'"});
}

/// Quotes and any run of spaces become one space, and what comes along when text is pasted becomes plain.
inline std::string normalized(std::string_view typed) {
  if (std::ssize(typed) > most_bytes)
    fail<LimitError>({"it has ", typed.size(), " bytes, and the limit is ", most_bytes, "."});
  // In UTF-8: a byte-order mark and a space of no width, a minus, times signs, curly quotes, and spaces.
  constexpr std::string_view same[][2] = {{"\xef\xbb\xbf", ""},  {"\xe2\x80\x8b", ""},  {"\xe2\x88\x92", "-"},
                                          {"\xc3\x97", "*"},     {"\xe2\x9c\x95", "*"}, {"\xe2\xa8\xaf", "*"},
                                          {"\xe2\x80\x98", " "}, {"\xe2\x80\x99", " "}, {"\xe2\x80\x9c", " "},
                                          {"\xe2\x80\x9d", " "}, {"\xc2\xa0", " "},     {"\xe2\x80\xaf", " "},
                                          {"\xe3\x80\x80", " "}};
  std::string out;
  while (!typed.empty()) {
    std::string_view from = typed.substr(0, 1);
    std::string_view to = from.find_first_of("'\"\t\n\v\f\r") == 0 ? " " : from;
    for (const auto& pair : same)
      if (typed.starts_with(pair[0])) from = pair[0], to = pair[1];
    if (const std::string_view next = typed.substr(0, 3); next >= "\xe2\x80\x80" && next <= "\xe2\x80\x8a")
      from = next, to = " ";  // the spaces of typography
    if (to != " " || !out.ends_with(' ')) out += to;
    typed.remove_prefix(from.size());
  }
  return out;
}

/// @pre It is digits, perhaps after a minus.
inline Index number_of(std::string_view digits) {
  if (const std::string_view size = digits.substr(digits.starts_with('-') ? 1 : 0);
      size.size() > 1 && size[0] == '0')
    refuse({in_quotes(digits),
            " has a leading zero. Write each number by itself, with no thousands separator."});
  Index number = 0;
  const auto result = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  if (result.ec != std::errc() || number > max_elements || number < -max_elements)
    fail<LimitError>({in_quotes(digits), " is past the limit of 2^62."});
  return number;
}

}  // namespace shardwright::detail::parse
