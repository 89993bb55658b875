// SPDX-License-Identifier: MIT
// The float types as values, with a plain rounding that shares nothing with the library's.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <shardwright/reshard.hpp>

namespace testing {

struct FloatType {
  std::string name;
  shardwright::DynElement element;
  int digits;
  int least_exponent;  ///< of a normal number
  double largest;
  double (*load)(const std::byte*);
  void (*store)(std::byte*, double);  ///< of a value that it has

  template <class T>
  static FloatType of(int digits, int least_exponent, double largest) {
    using Wide = shardwright::detail::Accumulator<T>;
    return {to_text(shardwright::detail::element_type<T>),
            shardwright::DynElement::of<T>(),
            digits,
            least_exponent,
            largest,
            [](const std::byte* from) -> double {
              T value;
              std::memcpy(&value, from, sizeof(T));
              return static_cast<Wide>(value);
            },
            [](std::byte* to, double exact) {
              const auto value = static_cast<T>(static_cast<Wide>(exact));
              std::memcpy(to, &value, sizeof(T));
            }};
  }

  std::size_t size() const { return static_cast<std::size_t>(element.size()); }

  /// To nearest even. 8-bit floats saturate.
  double round(double value) const {
    if (std::isnan(value) || value == 0) return value;
    const int spacing = std::isinf(value) ? 0 : std::max(std::ilogb(value), least_exponent) - (digits - 1);
    const double near = std::ldexp(std::nearbyint(std::ldexp(value, -spacing)), spacing);
    return std::abs(near) <= largest ? near : std::copysign(size() == 1 ? largest : INFINITY, value);
  }

  std::vector<std::byte> bytes_of(const std::vector<double>& values) const {
    std::vector<std::byte> bytes(values.size() * size());
    for (std::size_t i = 0; i < values.size(); ++i) store(bytes.data() + i * size(), round(values[i]));
    return bytes;
  }

  /// The first place where `bytes` are not the `values`, rounded; empty if there is none. All NaNs are alike.
  std::string difference(const std::vector<std::byte>& bytes, const std::vector<double>& values) const {
    if (bytes.size() != values.size() * size()) return "the size";
    for (std::size_t i = 0; i < values.size(); ++i) {
      const double found = load(bytes.data() + i * size());
      const double expected = round(values[i]);
      if (std::isnan(expected) ? !std::isnan(found)
                               : found != expected || std::signbit(found) != std::signbit(expected))
        return "element " + std::to_string(i) + " is " + std::to_string(found) + ", not " +
               std::to_string(expected);
    }
    return {};
  }
};

inline const FloatType float64 = FloatType::of<double>(53, -1022, 0x1.fffffffffffffp1023);
inline const FloatType float32 = FloatType::of<float>(24, -126, 0x1.fffffep127);
inline const FloatType float16 = FloatType::of<shardwright::Half>(11, -14, 65504);
inline const FloatType bfloat16 = FloatType::of<shardwright::BFloat16>(8, -126, 0x1.fep127);
inline const FloatType e4m3 = FloatType::of<shardwright::Float8E4M3>(4, -6, 448);
inline const FloatType e5m2 = FloatType::of<shardwright::Float8E5M2>(3, -14, 57344);
inline const FloatType* const float_types[] = {&float64, &float32, &float16, &bfloat16, &e4m3, &e5m2};

/// The scale of a block of `type` whose largest magnitude is given.
inline double scale_of(const FloatType& type, double largest) {
  return std::max(float32.round(largest / type.largest), 0x1p-126);
}

}  // namespace testing
