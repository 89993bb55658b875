// SPDX-License-Identifier: MIT
// The running total of one vector's worth of elements. See widths.hpp.

template <class Vector>
[[gnu::always_inline]] inline Vector load_vector(const void* from) {
  Vector value;
  std::memcpy(&value, from, sizeof(value));
  return value;
}
template <class Vector>
[[gnu::always_inline]] inline void store_vector(void* to, Vector value) {
#if defined(__aarch64__)  // g++ would take a memcpy through integer registers
  if constexpr (sizeof(value) == 16) {
    using Unaligned [[gnu::vector_size(16), gnu::aligned(1), gnu::may_alias]] = char;
    *static_cast<Unaligned*>(to) = bits_as<typename VectorOf<char, 16>::Type>(value);
    return;
  }
#endif
  std::memcpy(to, &value, sizeof(value));
}

/// Keeps a product from being fused with the sum that follows, which only some processors could do.
template <class Value>
[[gnu::always_inline]] inline void keep_rounded(Value& value) {
#if defined(__SSE2__)
  if constexpr (!std::is_array_v<Value>)
    asm("" : "+x"(value));
  else
#endif
    asm("" : "+m"(value));
}

/// Element by element: the form that serves every type. `Weighted`: floats other than its terms go into it.
template <class T, Op Reduction, Index Size, bool Weighted = false>
struct Total {
  static constexpr Index lanes = Size / static_cast<Index>(sizeof(T));
  Accumulator<T> lane[lanes];

  [[gnu::always_inline]] static Total load(const std::byte* from) {
    Total total;
    T terms[lanes];
    std::memcpy(static_cast<void*>(terms), from, Size);
    for (Index i = 0; i < lanes; ++i) total.lane[i] = static_cast<Accumulator<T>>(terms[i]);
    return total;
  }
  [[gnu::always_inline]] void add(const Total& term) {
    for (Index i = 0; i < lanes; ++i) lane[i] = detail::reduce_pair<Reduction>(lane[i], term.lane[i]);
  }
  [[gnu::always_inline]] void scale_by(Accumulator<T> weight) {
    for (auto& value : lane) keep_rounded(value *= weight);
  }
  void divide_by(int divisor) {
    for (auto& value : lane) value = divide(value, divisor);
  }
  [[gnu::always_inline]] void store(void* to) const {
    T converted[lanes];
    for (Index i = 0; i < lanes; ++i) converted[i] = static_cast<T>(lane[i]);
    std::memcpy(to, static_cast<const void*>(converted), Size);
  }
};

/// Numbers that the processor has vectors of.
template <class T, Op Reduction, Index Size, bool Weighted>
  requires(Size >= 16 && std::is_arithmetic_v<T> && sizeof(T) <= 8)
struct Total<T, Reduction, Size, Weighted> {
  static constexpr bool wraps = std::integral<T> && (Reduction == Op::sum || Reduction == Op::product);
  using Lane = typename std::conditional_t<wraps, std::make_unsigned<T>, std::type_identity<T>>::type;
  typename VectorOf<Lane, Size>::Type lanes;

  [[gnu::always_inline]] static Total load(const std::byte* from) {
    return {load_vector<decltype(lanes)>(from)};
  }
  [[gnu::always_inline]] void add(const Total& term) { lanes = reduce_pair<Reduction>(lanes, term.lanes); }
  [[gnu::always_inline]] void scale_by(Lane weight) { keep_rounded(lanes *= weight); }
  [[gnu::always_inline]] void divide_by(int divisor) {
    if constexpr (std::integral<T>) {
      T each[Size / sizeof(T)];
      store(each);
      for (T& value : each) value = divide(value, divisor);
      std::memcpy(&lanes, each, Size);
    } else {
      lanes = quotient(lanes, static_cast<T>(divisor));
    }
  }
  [[gnu::always_inline]] void store(void* to) const { store_vector(to, lanes); }
};

/// Complex numbers are summed part by part.
template <ComplexLike T, Index Size>
  requires(Size >= 16)
struct Total<T, Op::sum, Size> : Total<typename T::value_type, Op::sum, Size> {
  [[gnu::always_inline]] static Total load(const std::byte* from) {
    return {Total<typename T::value_type, Op::sum, Size>::load(from)};
  }
};

/// 16-bit floats, as the low and the high halves of 32-bit lanes; that takes no shuffles.
template <class T, Op Reduction, Index Size, bool Weighted>
  requires(Size >= 16 && (small_float<T> == Family::ieee || small_float<T> == Family::bfloat))
struct Total<T, Reduction, Size, Weighted> {
  using Words = typename VectorOf<std::uint32_t, Size>::Type;
  using Reals = typename VectorOf<float, Size>::Type;
  Reals low;
  Reals high;

  [[gnu::always_inline]] static Total load(const std::byte* from) {
    const auto pairs = load_vector<Words>(from);
    return {widen(pairs & 0xffffU), widen(pairs >> 16)};
  }
  [[gnu::always_inline]] void add(const Total& term) {
    low = reduce_pair<Reduction>(low, term.low);
    high = reduce_pair<Reduction>(high, term.high);
  }
  [[gnu::always_inline]] void scale_by(float weight) {
    keep_rounded(low *= weight);
    keep_rounded(high *= weight);
  }
  [[gnu::always_inline]] void divide_by(int divisor) {
    low = quotient(low, static_cast<float>(divisor));
    high = quotient(high, static_cast<float>(divisor));
  }
  [[gnu::always_inline]] void store(void* to) const {
    store_vector<Words>(to, narrow(low) | narrow(high) << 16);
  }

  static constexpr bool is_half = small_float<T> == Family::ieee;
  [[gnu::always_inline]] static Reals widen(Words bits) {
    if constexpr (is_half)
      return half_to_float<Reals>(bits);
    else
      return bfloat_to_float<Reals>(bits);
  }
  [[gnu::always_inline]] static Words narrow(Reals value) {
    if constexpr (is_half)
      return float_to_half<Words>(value);
    else
      return float_to_bfloat < Words, Weighted || Reduction != Op::sum > (value);
  }
};
