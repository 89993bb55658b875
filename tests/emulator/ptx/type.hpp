// SPDX-License-Identifier: MIT
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>

#include "ptx/float_format.hpp"

namespace shardwright::emulator {

/// A PTX type. The untyped `.b` types count as unsigned, and a predicate as an unsigned integer of one bit.
struct Type {
  std::uint8_t bits = 0;
  bool is_signed = false;
  /// Of each lane; empty for an integer.
  FloatFormat format{};

  [[nodiscard]] bool is_float() const { return format.exponent_bits != 0; }
  /// 2 for `.f16x2` and `.bf16x2`, otherwise 1.
  [[nodiscard]] int lanes() const { return is_float() ? bits / format.bits() : 1; }
  [[nodiscard]] unsigned bytes() const { return bits / 8U; }

  /// The low `bits` of `value`, extended as the type's sign says.
  [[nodiscard]] std::uint64_t extend(std::uint64_t value) const {
    const int unused = 64 - bits;
    return is_signed ? static_cast<std::uint64_t>(static_cast<std::int64_t>(value << unused) >> unused)
                     : value << unused >> unused;
  }
};

/// Reads a type's name, given without its dot.
inline std::optional<Type> parse_type(std::string_view name) {
  static constexpr std::array<std::pair<std::string_view, Type>, 19> types{{
      {"pred", {1}},
      {"b8", {8}},
      {"b16", {16}},
      {"b32", {32}},
      {"b64", {64}},
      {"u8", {8}},
      {"u16", {16}},
      {"u32", {32}},
      {"u64", {64}},
      {"s8", {8, true}},
      {"s16", {16, true}},
      {"s32", {32, true}},
      {"s64", {64, true}},
      {"f16", {16, false, float16}},
      {"f16x2", {32, false, float16}},
      {"bf16", {16, false, bfloat16}},
      {"bf16x2", {32, false, bfloat16}},
      {"f32", {32, false, float32}},
      {"f64", {64, false, float64}},
  }};
  for (const auto& [type_name, type] : types) {
    if (type_name == name) return type;
  }
  return std::nullopt;
}

}  // namespace shardwright::emulator
