// SPDX-License-Identifier: MIT
// cvt, between any two of the integer and floating-point types.
#include <algorithm>
#include <cmath>

#include "ptx/float_operands.hpp"
#include "ptx/handler.hpp"
#include "ptx/statement.hpp"

namespace shardwright::emulator {
namespace {

std::uint64_t highest(Type type) { return low_bits(type.is_signed ? type.bits - 1 : type.bits); }
std::uint64_t lowest(Type type) { return type.is_signed ? ~highest(type) : 0; }

bool is_negative(Type type, std::uint64_t extended) {
  return type.is_signed && static_cast<std::int64_t>(extended) < 0;
}

double round_to_integer(double value, Rounding rounding) {
  switch (rounding) {
    case Rounding::toward_zero: return std::trunc(value);
    case Rounding::down: return std::floor(value);
    case Rounding::up: return std::ceil(value);
    default: return std::nearbyint(value);
  }
}

/// In a conversion, `.ftz` touches f32 alone.
double read_source(const Operands& operands, std::size_t index) {
  const FloatFormat format = operands.instruction.source_type.format;
  return format == float32 ? read_float(operands.instruction, format, operands[index])
                           : decode(format, operands[index]);
}

std::uint64_t write_result(const Instruction& instruction, double value) {
  if (!instruction.flush_subnormals || instruction.type.format == float32) {
    return write_float(instruction, instruction.type.format, value);
  }
  Instruction unflushed = instruction;
  unflushed.flush_subnormals = false;
  return write_float(unflushed, instruction.type.format, value);
}

std::uint64_t saturate_integer(const Operands& operands) {
  const Type source = operands.instruction.source_type;
  const Type target = operands.instruction.type;
  const std::uint64_t value = source.extend(operands[1]);
  if (!is_negative(source, value)) return std::min(value, highest(target));
  return target.is_signed ? std::max(value, lowest(target)) : 0;
}

std::uint64_t integer_to_float(const Operands& operands) {
  const Instruction& instruction = operands.instruction;
  const std::uint64_t value = instruction.source_type.extend(operands[1]);
  const bool negative = is_negative(instruction.source_type, value);
  return encode_scaled(instruction.type.format, negative, negative ? -value : value, 0, instruction.rounding);
}

std::uint64_t float_to_integer(const Operands& operands) {
  const Instruction& instruction = operands.instruction;
  const Type target = instruction.type;
  const double value = round_to_integer(read_source(operands, 1), instruction.rounding);
  if (std::isnan(value)) {
    const bool gives_top_bit = target.bits == 64 || instruction.source_type.format == float64;
    return gives_top_bit ? target.extend(std::uint64_t{1} << (target.bits - 1)) : 0;
  }
  // The highest 64-bit value rounds up to the first that is out of range, which serves as well.
  if (value >= static_cast<double>(highest(target))) return highest(target);
  if (value <= static_cast<double>(static_cast<std::int64_t>(lowest(target)))) return lowest(target);
  return value < 0 ? static_cast<std::uint64_t>(static_cast<std::int64_t>(value))
                   : static_cast<std::uint64_t>(value);
}

/// E4M3 has no infinity: its top exponent holds numbers too, and only all ones is NaN. It is rounded here as
/// a format with one more exponent bit, scaled so that the two have the same subnormals and so the same bits.
struct Float8 {
  FloatFormat format;
  int scale;
  double largest;

  static Float8 of(const Instruction& instruction) {
    return instruction.variant == 0 ? Float8{{5, 3}, -8, 448} : Float8{{5, 2}, 0, 57'344};
  }
  [[nodiscard]] std::uint64_t from(float value) const {
    if (std::isnan(value)) return 0x7f;
    return encode(format, std::ldexp(std::min<double>(std::abs(value), largest), scale)) |
           (std::signbit(value) ? 0x80 : 0);
  }
  [[nodiscard]] std::uint64_t to_half(std::uint64_t bits) const {
    const double size = (bits & 0x7f) == 0x7f ? NAN : std::ldexp(decode(format, bits & 0x7f), -scale);
    return encode(float16, (bits & 0x80) != 0 ? -size : size);
  }
};

/// Two 8-bit floats from two f32, or to two f16.
Handler decode_float8_pair(Statement& statement) {
  statement.require(statement.take("rn"));
  if (statement.take("f16x2")) {
    statement.require_operands(2);
    return computes([](Operands in) {
      const Float8 type = Float8::of(in.instruction);
      return type.to_half(in[1] >> 8) << 16 | type.to_half(in[1]);
    });
  }
  statement.require(statement.take("satfinite") && statement.take("f32"));
  statement.require_operands(3);
  return computes([](Operands in) {
    const Float8 type = Float8::of(in.instruction);
    return type.from(in.as<float>(1)) << 8 | type.from(in.as<float>(2));
  });
}

Handler decode_convert(Statement& statement) {
  Instruction& instruction = statement.instruction;
  if (const auto float8 = statement.take_one_of({"e4m3x2", "e5m2x2"})) {
    instruction.variant = *float8;
    return decode_float8_pair(statement);
  }
  const Type target = instruction.type = statement.take_type();
  const Type source = instruction.source_type = statement.take_type();
  statement.require_operands(1 + static_cast<std::size_t>(target.lanes()));
  statement.require(source.lanes() == 1);

  if (!source.is_float() && !target.is_float()) {
    if (statement.take("sat")) return computes([](Operands in) { return saturate_integer(in); });
    return computes(
        [](Operands in) { return in.instruction.type.extend(in.instruction.source_type.extend(in[1])); });
  }
  if (!source.is_float()) {
    instruction.rounding = static_cast<Rounding>(statement.require_one_of({"rn", "rz", "rm", "rp"}));
    statement.ignore({"ftz"});
    return computes([](Operands in) { return integer_to_float(in); });
  }

  instruction.flush_subnormals = statement.take("ftz");
  instruction.saturate = statement.take("sat");
  if (const auto rounding = statement.take_one_of({"rni", "rzi", "rmi", "rpi"})) {
    instruction.rounding = static_cast<Rounding>(*rounding);
    if (!target.is_float()) return computes([](Operands in) { return float_to_integer(in); });
    return computes([](Operands in) {
      return write_result(in.instruction, round_to_integer(read_source(in, 1), in.instruction.rounding));
    });
  }
  statement.require(target.is_float());
  instruction.rounding = static_cast<Rounding>(statement.take_one_of({"rn", "rz", "rm", "rp"}).value_or(0));
  instruction.clamp_negative = statement.take("relu");
  if (target.lanes() == 1)
    return computes([](Operands in) { return write_result(in.instruction, read_source(in, 1)); });
  return computes([](Operands in) {
    return write_result(in.instruction, read_source(in, 1)) << 16 |
           write_result(in.instruction, read_source(in, 2));
  });
}

}  // namespace

DecoderTable conversion_decoders() { return {{"cvt", decode_convert}}; }

}  // namespace shardwright::emulator
