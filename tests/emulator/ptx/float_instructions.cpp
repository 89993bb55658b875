// SPDX-License-Identifier: MIT
// Floating-point arithmetic. Plain f32 and f64 run natively. All else is computed in double and rounded once
// more, which cannot change a sum, product, quotient or root: double has over twice the precision of the
// other formats.
#include <array>
#include <cfenv>
#include <cmath>
#include <limits>

#include "ptx/float_operands.hpp"
#include "ptx/handler.hpp"
#include "ptx/statement.hpp"

namespace shardwright::emulator {
namespace {

enum class Function : std::uint8_t {
  add,
  subtract,
  multiply,
  divide,
  fused_multiply_add,
  reciprocal,
  square_root,
  // The rest do not depend on the rounding mode.
  reciprocal_square_root,
  exponential,
  logarithm,
  sine,
  cosine,
  hyperbolic_tangent,
  minimum,
  maximum,
  minimum_or_nan,
  maximum_or_nan,
};

constexpr std::size_t source_count(Function function) {
  if (function == Function::fused_multiply_add) return 3;
  return function <= Function::divide || function >= Function::minimum ? 2 : 1;
}

/// A NaN loses to a number, and -0 is below +0.
double extreme(double first, double second, bool maximum) {
  if (std::isnan(first)) return second;
  if (std::isnan(second)) return first;
  const bool first_is_lower = first == second ? std::signbit(first) : first < second;
  return first_is_lower == maximum ? second : first;
}

template <class T>
inline T evaluate(Function function, T first, T second, T third) {
  switch (function) {
    case Function::add: return first + second;
    case Function::subtract: return first - second;
    case Function::multiply: return first * second;
    case Function::divide: return first / second;
    case Function::fused_multiply_add: return std::fma(first, second, third);
    case Function::reciprocal: return 1 / first;
    case Function::square_root: return std::sqrt(first);
    case Function::reciprocal_square_root: return 1 / std::sqrt(first);
    case Function::exponential: return std::exp2(first);
    case Function::logarithm: return std::log2(first);
    case Function::sine: return std::sin(first);
    case Function::cosine: return std::cos(first);
    case Function::hyperbolic_tangent: return std::tanh(first);
    default: break;
  }
  if (function >= Function::minimum_or_nan && std::isunordered(first, second)) {
    return std::numeric_limits<T>::quiet_NaN();
  }
  return static_cast<T>(
      extreme(first, second, function == Function::maximum || function == Function::maximum_or_nan));
}

/// `first * second + third`, made odd if it is inexact, so that rounding it to a narrower format is rounding
/// once.
/// @pre The product is exact in double.
double fused_to_odd(double first, double second, double third) {
  const double product = first * second;
  const double sum = product + third;
  if (!std::isfinite(sum)) return sum;
  const double share_of_third = sum - product;
  const double error = (product - (sum - share_of_third)) + (third - share_of_third);
  if (error == 0 || std::bit_cast<std::uint64_t>(sum) % 2 == 1) return sum;
  return std::nextafter(sum, std::copysign(std::numeric_limits<double>::infinity(), error));
}

double evaluate_directed(Function function, const std::array<double, 3>& sources, Rounding rounding) {
  constexpr std::array modes{FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  // Volatile, to hold the arithmetic between the two changes of mode.
  const volatile double first = sources[0];
  std::fesetround(modes.at(static_cast<std::size_t>(rounding)));
  const volatile auto result = evaluate<double>(function, first, sources[1], sources[2]);
  std::fesetround(FE_TONEAREST);
  return result;
}

std::uint64_t compute_in_double(const Operands& operands) {
  const Instruction& instruction = operands.instruction;
  const auto function = static_cast<Function>(instruction.variant);
  const FloatFormat format = instruction.type.format;
  std::uint64_t result = 0;
  for (int lane = 0; lane < instruction.type.lanes(); ++lane) {
    std::array<double, 3> sources{};
    for (std::size_t index = 0; index < source_count(function); ++index) {
      sources[index] = read_float(instruction, format, operands[1 + index], lane);
    }
    double value = 0;
    if (instruction.rounding != Rounding::nearest_even) {
      value = evaluate_directed(function, sources, instruction.rounding);
    } else if (function == Function::fused_multiply_add && format != float64) {
      value = fused_to_odd(sources[0], sources[1], sources[2]);
    } else {
      value = evaluate(function, sources[0], sources[1], sources[2]);
    }
    result |= write_float(instruction, format, value) << lane * format.bits();
  }
  return result;
}

template <class T, Function function>
Handler native_handler() {
  return computes([](Operands in) -> std::uint64_t {
    const T value = evaluate(function, in.as<T>(1), in.as<T>(2), in.as<T>(3));
    if constexpr (std::is_same_v<T, double>) {
      return std::bit_cast<std::uint64_t>(value);
    } else {
      return std::isnan(value) ? float32.sign_bit() - 1 : std::bit_cast<std::uint32_t>(value);
    }
  });
}

template <Function function>
Handler decode_function(Statement& statement) {
  Instruction& instruction = statement.instruction;
  const Type type = statement.take_signature(1 + source_count(function));
  instruction.variant = static_cast<std::uint8_t>(function);
  instruction.flush_subnormals = statement.take("ftz");
  if constexpr (function == Function::minimum || function == Function::maximum) {
    constexpr Function or_nan =
        function == Function::minimum ? Function::minimum_or_nan : Function::maximum_or_nan;
    if (statement.take("NaN")) instruction.variant = static_cast<std::uint8_t>(or_nan);
  } else {
    // The approximate forms get the exact result, which is within their stated error.
    statement.ignore({"approx", "full"});
  }
  if constexpr (function <= Function::square_root) {
    instruction.rounding = static_cast<Rounding>(statement.take_one_of({"rn", "rz", "rm", "rp"}).value_or(0));
    instruction.saturate = statement.take("sat");
    instruction.clamp_negative = statement.take("relu");
    if (instruction.rounding == Rounding::nearest_even && !instruction.flush_subnormals &&
        !instruction.saturate) {
      if (type.format == float32) return native_handler<float, function>();
      if (type.format == float64) return native_handler<double, function>();
    }
  }
  return computes([](Operands in) { return compute_in_double(in); });
}

template <bool negate>
Handler decode_sign_change(Statement& statement) {
  statement.take_signature(2);
  statement.instruction.flush_subnormals = statement.take("ftz");
  return computes([](Operands in) {
    const FloatFormat format = in.instruction.type.format;
    const auto change = [&](std::uint64_t bits) {
      bits &= low_bits(format.bits());
      if (in.instruction.flush_subnormals) bits = flush_subnormal(format, bits);
      return negate ? bits ^ format.sign_bit() : bits & ~format.sign_bit();
    };
    return in.instruction.type.lanes() == 2 ? change(in[1] >> 16) << 16 | change(in[1]) : change(in[1]);
  });
}

Handler decode_copy_sign(Statement& statement) {
  statement.take_signature(3);
  return computes([](Operands in) {
    const std::uint64_t sign = in.instruction.type.format.sign_bit();
    return (in[1] & sign) | (in[2] & ~sign);
  });
}

Handler decode_classify(Statement& statement) {
  statement.take_signature(2);
  statement.instruction.variant =
      statement.require_one_of({"finite", "infinite", "number", "notanumber", "normal", "subnormal"});
  return computes([](Operands in) {
    const FloatFormat format = in.instruction.type.format;
    const double value = decode(format, in[1]);
    const bool subnormal = value != 0 && (in[1] & format.infinity()) == 0;
    // PTX counts zero as normal.
    const std::array<bool, 6> answers{std::isfinite(value),
                                      std::isinf(value),
                                      !std::isnan(value),
                                      std::isnan(value),
                                      std::isfinite(value) && !subnormal,
                                      subnormal};
    return answers.at(in.instruction.variant);
  });
}

}  // namespace

DecoderTable float_decoders() {
  using enum Function;
  return {{"add", decode_function<add>},
          {"sub", decode_function<subtract>},
          {"mul", decode_function<multiply>},
          {"div", decode_function<divide>},
          {"fma", decode_function<fused_multiply_add>},
          {"mad", decode_function<fused_multiply_add>},
          {"rcp", decode_function<reciprocal>},
          {"sqrt", decode_function<square_root>},
          {"rsqrt", decode_function<reciprocal_square_root>},
          {"ex2", decode_function<exponential>},
          {"lg2", decode_function<logarithm>},
          {"sin", decode_function<sine>},
          {"cos", decode_function<cosine>},
          {"tanh", decode_function<hyperbolic_tangent>},
          {"min", decode_function<minimum>},
          {"max", decode_function<maximum>},
          {"neg", decode_sign_change<true>},
          {"abs", decode_sign_change<false>},
          {"copysign", decode_copy_sign},
          {"testp", decode_classify}};
}

}  // namespace shardwright::emulator
