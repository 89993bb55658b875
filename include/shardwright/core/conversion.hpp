// SPDX-License-Identifier: MIT
// Conversions between float types that are known only at run time, as those of a reshard's list are.
#pragma once

#include "shardwright/core/element.hpp"

namespace shardwright::detail {

enum class Format : std::uint8_t { none, float64, float32, float16, bfloat16, e4m3, e5m2 };

constexpr Format format_of(const ElementType& type) {
  if (type.family == Family::ieee)
    return type.bytes == 8   ? Format::float64
           : type.bytes == 4 ? Format::float32
           : type.bytes == 2 ? Format::float16
                             : Format::none;
  return type.family == Family::bfloat ? Format::bfloat16
         : type.family == Family::e4m3 ? Format::e4m3
         : type.family == Family::e5m2 ? Format::e5m2
                                       : Format::none;
}

SHARDWRIGHT_HOST_DEVICE constexpr int width_of(Format format) {
  return format == Format::float64 ? 8 : format == Format::float32 ? 4 : format < Format::e4m3 ? 2 : 1;
}
constexpr bool is_fp8(const ElementType& type) { return format_of(type) >= Format::e4m3; }

/// Calls `visit` with a value of the format's type. @pre It is not float64, unless `Doubles`.
#if defined(__NVCC__)
#pragma nv_exec_check_disable  // `visit` may be for one side alone
#endif
template <bool Doubles = true, class Visit>
[[gnu::always_inline]] SHARDWRIGHT_HOST_DEVICE inline auto with_format(Format format, const Visit& visit) {
  if constexpr (Doubles)
    if (format == Format::float64) return visit(0.0);
  if (format == Format::float32) return visit(0.0F);
  if (format == Format::bfloat16) return visit(BFloat16());
  if (format == Format::float16) return visit(Half());
  return format == Format::e4m3 ? visit(Float8E4M3()) : visit(Float8E5M2());
}

/// What a converting kernel does with a job. Terms are reduced and divided; the total is multiplied by the
/// `factor`, and added to the first target's value if it `accumulates`. Each step is rounded to double if
/// either format is that, and else to float. The result is then rounded to its format once.
struct Conversion {
  double factor = 1;
  Op reduction = Op::sum;
  bool accumulates = false;
  Format from = Format::none;
  Format to = Format::none;

  SHARDWRIGHT_HOST_DEVICE constexpr bool scales() const { return factor != 1 || accumulates; }
  SHARDWRIGHT_HOST_DEVICE constexpr bool has_doubles() const {
    return from == Format::float64 || to == Format::float64;
  }
};

/// The float next to `value` whose last bit is set, unless `value` is a float. Rounding that to a narrower
/// format gives the same as rounding `value` to it.
SHARDWRIGHT_HOST_DEVICE inline float round_to_odd(double value) {
  const float nearest = opaque(static_cast<float>(value));
  const Index size = bits_as<Index>(value) & INT64_MAX;
  const Index rounded = bits_as<Index>(static_cast<double>(nearest)) & INT64_MAX;
  if (rounded == size || size > Index{0x7ff} << 52) return nearest;
  return bits_as<float>((bits_as<std::uint32_t>(nearest) - (rounded > size ? 1U : 0U)) | 1U);
}

template <class T>
SHARDWRIGHT_HOST_DEVICE T rounded_to(double value) {
  if constexpr (std::is_class_v<T>) {
    return T(round_to_odd(value));
  } else {
    return static_cast<T>(value);
  }
}

/// One element's result by the rule of Conversion, for the cases that have no vectors. `read(i, format)`
/// gives that of operand i.
#if defined(__NVCC__)
#pragma nv_exec_check_disable
#endif
template <class Read>
SHARDWRIGHT_HOST_DEVICE double converted_total(const Conversion& rule, int sources, int divisor,
                                               const Read& read) {
  // A double has so many more bits that rounding to it first changes no operation on floats.
  const auto rounded = [&](double value) -> double {
    return rule.has_doubles() ? value : opaque(static_cast<float>(value));
  };
  double total = read(0, rule.from);
  for (int term = 1; term < sources; ++term) {
    const double next = read(term, rule.from);
    total = rounded(rule.reduction == Op::sum   ? reduce_pair<Op::sum>(total, next)
                    : rule.reduction == Op::max ? reduce_pair<Op::max>(total, next)
                    : rule.reduction == Op::min ? reduce_pair<Op::min>(total, next)
                                                : reduce_pair<Op::product>(total, next));
  }
  if (divisor != 1) total = rounded(quotient(total, static_cast<double>(divisor)));
  if (rule.factor != 1) {
#if defined(__CUDA_ARCH__)
    const double product = __dmul_rn(total, rounded(rule.factor));
#else
    const volatile double product = total * rounded(rule.factor);  // so that it is not fused with the sum
#endif
    total = rounded(product);
  }
  return rule.accumulates ? rounded(reduce_pair<Op::sum>(read(sources, rule.to), total)) : total;
}

}  // namespace shardwright::detail
