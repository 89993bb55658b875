// SPDX-License-Identifier: MIT
// Arithmetic on a number, or on each lane of a vector. A function that takes a vector must be compiled for
// the processors that have it, so this file is included once for numbers, and again for each width of vector.

template <class To, class From>
SHARDWRIGHT_HOST_DEVICE constexpr To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

/// A number or a vector, of which the compiler then knows nothing, so that it cannot rearrange what follows.
template <class Value>
SHARDWRIGHT_HOST_DEVICE constexpr Value opaque(Value value) {
#if defined(SHARDWRIGHT_FAST_MATH)
  if (std::is_constant_evaluated()) return value;
#if defined(__SSE2__)
  if constexpr (!std::is_class_v<Value> && !std::is_same_v<Value, long double> && sizeof(Value) >= 4)
    asm volatile("" : "+x"(value));
  else
#endif
    asm volatile("" : "+m"(value));
#endif
  return value;
}

/// Whether a float is NaN, or which lanes of a vector of floats are, by its bits.
template <class Real>
SHARDWRIGHT_HOST_DEVICE constexpr auto has_nan_bits(Real value) {
  if constexpr (std::is_same_v<Real, float>) {
    return (opaque(bits_as<std::int32_t>(value)) & INT32_MAX) > 0x7f800000;
  } else if constexpr (std::is_floating_point_v<Real>) {
    return (opaque(bits_as<Index>(static_cast<double>(value))) & INT64_MAX) > Index{0x7ff} << 52;
  } else if constexpr (sizeof(value[0]) == 4) {
    return (opaque(bits_as<decltype(value < Real{})>(value)) & INT32_MAX) > 0x7f800000;
  } else {
    return (opaque(bits_as<decltype(value < Real{})>(value)) & INT64_MAX) > Index{0x7ff} << 52;
  }
}

/// A true division of a float or a vector of them, and never a product with the reciprocal.
template <class Real, class Lane>
SHARDWRIGHT_HOST_DEVICE constexpr Real quotient(Real value, Lane divisor) {
  SHARDWRIGHT_PRECISE
#if defined(__CUDA_ARCH__)
  if constexpr (std::is_same_v<Real, float>) value = __fdiv_rn(value, divisor);
  if (std::is_same_v<Real, float>) return value;
#elif defined(SHARDWRIGHT_FAST_MATH) && defined(__SSE2__)
  if constexpr (sizeof(Real) > 4 && sizeof(Lane) == 4) {  // g++ would estimate it
    if constexpr (sizeof(Real) > 16 || compiled_for_avx)
      asm("vdivps %1, %0, %0" : "+x"(value) : "x"(divisor - Real{}));
    else
      asm("divps %1, %0" : "+x"(value) : "x"(divisor - Real{}));
    return value;
  }
#endif
  return opaque(value) / opaque(divisor);
}

/// `A` may also be a vector; of unsigned lanes, if it is to wrap.
template <Op Reduction, class A>
SHARDWRIGHT_HOST_DEVICE constexpr A reduce_pair(A total, A term) {
  SHARDWRIGHT_PRECISE
  if constexpr (Reduction == Op::max || Reduction == Op::min) {
#if defined(SHARDWRIGHT_FAST_MATH)
    if constexpr (!requires { total % term; }) {
      const A a = opaque(total);
      const A b = opaque(term);
      const A winner = (Reduction == Op::max ? a < b : b < a) ? term : total;
      return has_nan_bits(term) ? term : has_nan_bits(total) ? total : winner;
    }
#endif
    const A winner = (Reduction == Op::max ? total < term : term < total) ? term : total;
    return term != term ? term : winner;  // NOLINT(misc-redundant-expression): true of NaN
  } else if constexpr (std::integral<A>) {
    using Wrapping = std::common_type_t<std::make_unsigned_t<A>, unsigned>;
    const Wrapping a = static_cast<std::make_unsigned_t<A>>(total);
    const Wrapping b = static_cast<std::make_unsigned_t<A>>(term);
    return static_cast<A>(Reduction == Op::sum ? a + b : a * b);
  } else if constexpr (Reduction == Op::sum) {
    return opaque(total) + opaque(term);
  } else {
    return opaque(total) * opaque(term);
  }
}

// Conversions between the bits of a 16-bit float and of a float. `Word` is a 32-bit unsigned integer and
// `Real` a float, or both are vectors of those. Floats in [0.5, 1) are 2^-24 apart, as subnormal halves are.

template <class Real, class Word>
SHARDWRIGHT_HOST_DEVICE constexpr Real half_to_float(Word bits) {
  const Word size = bits & 0x7fffU;
  const Word normal = size >= 0x7c00U ? (size << 13) + (224U << 23) : (size << 13) + (112U << 23);
  const auto subnormal = bits_as<Word>(bits_as<Real>(size | 0x3f000000U) - 0.5F);
  return bits_as<Real>((size < 0x400U ? subnormal : normal) | (bits & 0x8000U) << 16);
}

template <class Word, class Real>
SHARDWRIGHT_HOST_DEVICE constexpr Word float_to_half(Real value) {
  const auto wide = opaque(bits_as<Word>(value));
  const Word size = wide & 0x7fffffffU;
  const Word subnormal = bits_as<Word>(bits_as<Real>(size < 113U << 23 ? size : Word{}) + 0.5F) & 0x7ffU;
  const Word normal = (size - (112U << 23) + 0xfffU + (size >> 13 & 1U)) >> 13;
  const Word beyond = size > 0x7f800000U ? 0x7e00U | (size >> 13 & 0x3ffU) : Word{} + 0x7c00U;
  return (size >= 143U << 23 ? beyond : size < 113U << 23 ? subnormal : normal) | (wide >> 16 & 0x8000U);
}

template <class Real, class Word>
SHARDWRIGHT_HOST_DEVICE constexpr Real bfloat_to_float(Word bits) {
  return bits_as<Real>(bits << 16);
}

/// `AnyNan` may be false if the low half of a NaN is 0, as it is in any result of bfloats alone.
template <class Word, bool AnyNan = true, class Real>
SHARDWRIGHT_HOST_DEVICE constexpr Word float_to_bfloat(Real value) {
  const auto wide = opaque(bits_as<Word>(value));
  const Word rounded = wide + 0x7fffU + (wide >> 16 & 1U);
  if constexpr (AnyNan)
    return ((wide & 0x7fffffffU) > 0x7f800000U ? wide | 0x400000U : rounded) >> 16;
  else
    return rounded >> 16;
}

// The same for 8-bit floats with 2 or 3 `Fraction` bits. As on a GPU, what is too large becomes the largest.

template <class Real, unsigned Fraction, class Word>
SHARDWRIGHT_HOST_DEVICE constexpr Real fp8_to_float(Word bits) {
  if constexpr (Fraction == 2) return half_to_float<Real>(bits << 8);
  const Word size = bits & 0x7fU;
  const Word normal = size == 0x7fU ? Word{} + 0x7fc00000U : (size << 20) + (120U << 23);
  const auto subnormal = bits_as<Word>(bits_as<Real>(size | 141U << 23) - 16384.0F);
  return bits_as<Real>((size < 8U ? subnormal : normal) | (bits & 0x80U) << 24);
}

/// The 7 bits of the magnitude, given the bits of a float that is not NaN. One addition rounds it: to a float
/// so large that its neighbours are as far apart as the 8-bit floats around the value.
template <class Real, unsigned Fraction, class Word>
SHARDWRIGHT_HOST_DEVICE constexpr Word fp8_size_of(Word wide) {
  constexpr unsigned dropped = 23 - Fraction;
  constexpr unsigned least_normal = (Fraction == 2 ? 113U : 121U) << 23;
  const Word least = Word{} + least_normal;
  const Word largest = Word{} + (Fraction == 2 ? 0x47600000U : 0x43e00000U);
  const Word given = wide & 0x7fffffffU;
  const Word size = given < largest ? given : largest;
  const Word exponent = size & 0x7f800000U;
  const Word power = exponent > least ? exponent : least;
  const Word large = power + (power >> dropped) + ((dropped << 23) - (least_normal >> dropped));
  return bits_as<Word>(bits_as<Real>(size) + bits_as<Real>(large)) & 0x7fU;
}

template <class Word, unsigned Fraction, class Real>
SHARDWRIGHT_HOST_DEVICE constexpr Word float_to_fp8(Real value) {
  const auto wide = opaque(bits_as<Word>(value));
  return ((wide & 0x7fffffffU) > 0x7f800000U ? Word{} + 0x7fU : fp8_size_of<Real, Fraction>(wide)) |
         (wide >> 24 & 0x80U);
}
