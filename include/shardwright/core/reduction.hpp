// SPDX-License-Identifier: MIT
// The reductions, and the arithmetic that a call may need.
#pragma once

#include "shardwright/core/element.hpp"

namespace shardwright {

struct Sum {};      ///< Integers wrap.
struct Avg {};      ///< The sum, divided once; for integers, towards zero.
struct Max {};      ///< NaN wins.
struct Min {};      ///< NaN wins.
struct Product {};  ///< Integers wrap.

namespace detail {

template <class Reduction>
inline constexpr Op op_of = std::same_as<Reduction, Sum>       ? Op::sum
                            : std::same_as<Reduction, Avg>     ? Op::avg
                            : std::same_as<Reduction, Max>     ? Op::max
                            : std::same_as<Reduction, Min>     ? Op::min
                            : std::same_as<Reduction, Product> ? Op::product
                                                               : Op::none;

/// The op that reduces the terms. Two reductions commute if they share it.
constexpr Op combining_op(Op op) { return op == Op::avg ? Op::sum : op; }

/// Whether a value becomes terms of `op` by one rank keeping it and the others holding the identity.
constexpr bool has_one_keeper(Op op) { return op == Op::sum || op == Op::product; }

constexpr bool can_reduce(Family family, Op op) {
  const bool compares = op == Op::max || op == Op::min;
  return op == Op::none ||
         (family != Family::opaque && family != (compares ? Family::complex : Family::boolean));
}

template <class A>
SHARDWRIGHT_HOST_DEVICE constexpr A divide(A total, int divisor) {
  if constexpr (std::integral<A>) {
    return static_cast<A>(total / static_cast<std::common_type_t<A, int>>(divisor));
  } else if constexpr (ComplexLike<A>) {
    return A(divide(total.real(), divisor), divide(total.imag(), divisor));
  } else {
    return quotient(total, static_cast<A>(divisor));
  }
}

/// The arithmetic that a plan can ask for. Kernels are instantiated from this and from nothing else.
struct Needs {
  Op reduction = Op::none;  ///< never avg: that is a sum that averages
  bool averages = false;    ///< a reduction may end in a division
  bool splits = false;      ///< a value may be divided into equal terms
  bool fills = false;       ///< a region may be filled with an identity

  constexpr bool any() const { return reduction != Op::none || splits || fills; }
};

template <std::size_t Width, std::size_t Alignment = 1>
struct alignas(Alignment) Bytes {
  std::byte at[Width];
};

/// A complex number that kernels can use on any device. Its product says where it rounds, so that every
/// compiler and processor gives the same bits.
template <class Real>
struct Complex {
  using value_type = Real;
  Real re;
  Real im;

  Complex() = default;
  SHARDWRIGHT_HOST_DEVICE constexpr explicit Complex(Real real_part, Real imaginary_part = 0)
      : re(real_part), im(imaginary_part) {}
  SHARDWRIGHT_HOST_DEVICE constexpr Real real() const { return re; }
  SHARDWRIGHT_HOST_DEVICE constexpr Real imag() const { return im; }

  SHARDWRIGHT_HOST_DEVICE Complex operator+(Complex other) const {
    return Complex(reduce_pair<Op::sum>(re, other.re), reduce_pair<Op::sum>(im, other.im));
  }
  SHARDWRIGHT_HOST_DEVICE Complex operator*(Complex other) const {
    SHARDWRIGHT_PRECISE
    return Complex(fused(re, other.re, opaque(-opaque(im * other.im))),
                   fused(re, other.im, opaque(im * other.re)));
  }

 private:
  SHARDWRIGHT_HOST_DEVICE static Real fused(Real a, Real b, Real c) {
    SHARDWRIGHT_PRECISE
    if constexpr (std::same_as<Real, float>)
      return __builtin_fmaf(a, b, c);
    else if constexpr (std::same_as<Real, double>)
      return __builtin_fma(a, b, c);
    else
      return a * b + c;
  }
};

/// The type that stands for all those with the same bits and arithmetic.
template <class T>
struct Standing {
  using Type = std::conditional_t<small_float<T> == Family::ieee, Half,
                                  std::conditional_t<small_float<T> == Family::bfloat, BFloat16, T>>;
};
template <>
struct Standing<bool> {
  using Type = std::uint8_t;
};
template <ComplexLike T>
struct Standing<T> {
  using Type = Complex<typename T::value_type>;
};

/// The identity of a product, or else of a sum: -0, since -0 + 0 is not -0.
template <class A>
SHARDWRIGHT_HOST_DEVICE constexpr A identity(bool of_product) {
  if constexpr (ComplexLike<A>) {
    return of_product ? A(1) : A(-0.0, -0.0);
  } else {
    return static_cast<A>(of_product ? 1.0F : -0.0F);
  }
}

/// What kernels are instantiated for.
template <class T, Op Reduction = Op::none, bool Averages = false, bool Splits = false, bool Fills = false>
struct ArithmeticOf {
  using Element = T;
  static constexpr Op reduction = Reduction;
  static constexpr bool averages = Averages;
  static constexpr bool splits = Splits;
  static constexpr bool fills = Fills;
  static constexpr bool converts = false;
  static constexpr bool any_width = false;  ///< copies have the width that their job says
  static constexpr bool has_row_transfers = false;

  /// Calls `launch` with the arithmetic of a round's kernel.
  template <class Launch>
  static void with_kernel(int, const Launch& launch) {
    launch(ArithmeticOf());
  }
};

/// Calls that only move elements share their kernels with all other types of that width.
template <class T, Op Reduction = Op::none, bool Averages = false, bool Splits = false, bool Fills = false>
using Arithmetic = ArithmeticOf<std::conditional_t<Reduction != Op::none || Splits || Fills,
                                                   typename Standing<T>::Type, Bytes<sizeof(T)>>,
                                Reduction, Averages, Splits, Fills>;

struct AnyWidth : Arithmetic<std::byte> {
  static constexpr bool any_width = true;
};

/// Does all that a job's Conversion says. Its kernels come with reshard.hpp.
struct Converting : AnyWidth {
  static constexpr bool converts = true;
};

/// For a schedule with several element types. Kernel 0 copies any of them, and `Kernel...` follow.
template <class... Kernel>
struct KernelSet : AnyWidth {
  template <class Launch>
  static void with_kernel(int number, const Launch& launch) {
    if (number == 0) launch(AnyWidth());
    ((--number == 0 ? launch(Kernel()) : void()), ...);
  }
};

/// For a schedule with row transfers, whose sums are of `T`; void if it has none.
template <class T>
struct RowArithmetic : Arithmetic<std::byte> {
  using Summed = T;
  static constexpr bool has_row_transfers = true;
};

}  // namespace detail
}  // namespace shardwright
