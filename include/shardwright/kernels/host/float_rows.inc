// SPDX-License-Identifier: MIT
// Dense rows of any float type, to and from rows of `float`, in vectors of `vector_bytes`. See widths.hpp.

inline constexpr Index float_lanes = vector_bytes / 4;
template <class Lane>
using Lanes = typename VectorOf<Lane, float_lanes * sizeof(Lane)>::Type;

/// A vector of elements as they are stored.
template <class T>
using Stored = Lanes<std::conditional_t<std::is_class_v<T>,
                                        std::conditional_t<sizeof(T) == 1, std::uint8_t, std::uint16_t>, T>>;

template <class Fp8>
inline constexpr unsigned fraction_bits = std::same_as<Fp8, Float8E4M3> ? 3 : 2;

// Every processor with wide vectors converts halves. For the integers, g++ 12 finds no single instruction.

template <class T>
[[gnu::always_inline]] inline Lanes<float> load_floats(const std::byte* from) {
  using Words = Lanes<std::uint32_t>;
  Stored<T> stored;
  std::memcpy(&stored, from, sizeof(stored));
  if constexpr (!std::is_class_v<T>) {
    return __builtin_convertvector(stored, Lanes<float>);
  } else {
    Words bits;
    if constexpr (vector_bytes == 16) {
      bits = __builtin_convertvector(stored, Words);
    } else if constexpr (std::same_as<T, Half>) {
      asm("vcvtph2ps %1, %0" : "=x"(bits) : "x"(stored));
      return bits_as<Lanes<float>>(bits);
    } else if constexpr (sizeof(T) == 2) {
      asm("vpmovzxwd %1, %0" : "=x"(bits) : "x"(stored));
    } else {
      asm("vpmovzxbd %1, %0" : "=x"(bits) : "m"(*reinterpret_cast<const std::byte(*)[float_lanes]>(from)));
    }
    if constexpr (sizeof(T) == 1) return fp8_to_float<Lanes<float>, fraction_bits<T>>(bits);
    if constexpr (std::same_as<T, BFloat16>) return bfloat_to_float<Lanes<float>>(bits);
    // The instruction makes a NaN quiet.
    return half_to_float<Lanes<float>>((bits & 0x7fffU) > 0x7c00U ? bits | 0x200U : bits);
  }
}

/// The low halves of the lanes of two vectors.
template <class Lane, std::size_t... I>
[[gnu::always_inline]] inline Lanes<std::uint32_t> low_halves(Lanes<std::uint32_t> a, Lanes<std::uint32_t> b,
                                                              std::index_sequence<I...>) {
#if defined(__NVCC__)  // it drops the `...` from a shuffle
  using Whole = typename VectorOf<std::conditional_t<sizeof(Lane) == 1, std::uint16_t, std::uint32_t>,
                                  vector_bytes>::Type;
  using Halves = typename VectorOf<Lane, vector_bytes / 2>::Type;
  const Halves both[] = {__builtin_convertvector(bits_as<Whole>(a), Halves),
                         __builtin_convertvector(bits_as<Whole>(b), Halves)};
  return load_vector<Lanes<std::uint32_t>>(both);
#else
  using Halves = typename VectorOf<Lane, vector_bytes>::Type;
  return bits_as<Lanes<std::uint32_t>>(
      __builtin_shufflevector(bits_as<Halves>(a), bits_as<Halves>(b), (2 * I)...));
#endif
}

// These four are for vectors of 32 bytes or more.

template <class Floats>
[[gnu::always_inline]] inline bool either_has_nan([[maybe_unused]] Floats a, [[maybe_unused]] Floats b) {
  int found = 0;
#if defined(SHARDWRIGHT_WIDE_VECTORS)  // clang checks the registers even where the function is not used
  if constexpr (sizeof(Floats) == 32) {
    Floats lanes;
    asm("vcmpunordps %3, %2, %0; vmovmskps %0, %1" : "=x"(lanes), "=r"(found) : "x"(a), "x"(b));
  } else {
    std::uint16_t lanes = 0;
    asm("vcmpunordps %3, %2, %0; kmovw %0, %1" : "=k"(lanes), "=r"(found) : "x"(a), "x"(b));
  }
#endif
  return found != 0;
}

/// Packing `Vectors` into one interleaves them in each 16 bytes. This puts them one after another.
template <std::uint32_t Vectors, class Words>
[[gnu::always_inline]] inline Words in_order(Words packed) {
  if constexpr (Vectors == 2 && sizeof(Words) == 32) {
    asm("vpermq $0xd8, %0, %0" : "+x"(packed));
  } else {
    static constexpr auto order = [] {
      constexpr std::uint32_t each = float_lanes / Vectors;  // words from one vector
      constexpr std::uint32_t run = 4 / Vectors;             // of them in 16 bytes
      std::array<std::uint32_t, float_lanes> from{};
      for (std::uint32_t i = 0; i < float_lanes; ++i) from[i] = i % each / run * 4 + i / each * run + i % run;
      return from;
    }();
    asm("vpermd %0, %1, %0" : "+x"(packed) : "x"(load_vector<Words>(order.data())));
  }
  return packed;
}

/// Signed lanes as bytes, which saturate. Groups of four are left out of order.
template <class Vector>
[[gnu::always_inline]] inline Lanes<std::uint32_t> packed_bytes(Vector a, Vector b, Vector c, Vector d) {
  Lanes<std::uint32_t> low;
  Lanes<std::uint32_t> high;
  asm("vpackssdw %3, %2, %0; vpackssdw %5, %4, %1; vpacksswb %1, %0, %0"
      : "=&x"(low), "=x"(high)
      : "x"(a), "x"(b), "x"(c), "x"(d));
  return low;
}

/// @pre None is NaN.
template <unsigned Fraction, class Floats>
[[gnu::always_inline]] inline Lanes<std::uint32_t> packed_fp8(const Floats (&values)[4]) {
  using Words = typename VectorOf<std::uint32_t, sizeof(Floats)>::Type;
  Words sizes[4];
  SHARDWRIGHT_UNROLL
  for (int i = 0; i < 4; ++i) sizes[i] = fp8_size_of<Floats, Fraction>(bits_as<Words>(values[i]));
  return in_order<4>(packed_bytes(sizes[0], sizes[1], sizes[2], sizes[3]) |
                     (packed_bytes(values[0], values[1], values[2], values[3]) & 0x80808080U));
}

/// The floats that `read(vector)` gives, from vector `First` on, with `Bytes` for each in one vector.
template <class To, std::size_t Bytes, Index First = 0, class Read>
[[gnu::always_inline]] inline Lanes<std::uint32_t> convert_vectors(const Read& read) {
  using Words = Lanes<std::uint32_t>;
  if constexpr (std::same_as<To, Half> && vector_bytes > 16) {
    Words bits;
    Stored<Half> high;
    asm("vcvtps2ph $0, %1, %0" : "=x"(high) : "x"(read(1)));
    if constexpr (vector_bytes == 32) {
      asm("vcvtps2ph $0, %1, %x0; vinserti128 $1, %2, %0, %0" : "=&x"(bits) : "x"(read(0)), "x"(high));
    } else {
      asm("vcvtps2ph $0, %1, %t0; vinserti64x4 $1, %2, %0, %0" : "=&x"(bits) : "x"(read(0)), "x"(high));
    }
    return bits;
  } else if constexpr (std::same_as<To, BFloat16> && vector_bytes > 16) {
    // Keeping each NaN would take as long as the rounding, so that is done only where there is one.
    const Lanes<float> a = read(0);
    const Lanes<float> b = read(1);
    Words bits;
    constexpr std::make_index_sequence<vector_bytes / 2> lanes;
    if (either_has_nan(a, b)) [[unlikely]]
      return low_halves<std::uint16_t>(float_to_bfloat<Words>(a), float_to_bfloat<Words>(b), lanes);
    asm("vpackusdw %2, %1, %0"
        : "=x"(bits)
        : "x"(float_to_bfloat<Words, false>(a)), "x"(float_to_bfloat<Words, false>(b)));
    return in_order<2>(bits);
  } else if constexpr (Bytes < 4) {
    if constexpr (Bytes == 1 && vector_bytes > 16) {
      const Lanes<float> values[] = {read(0), read(1), read(2), read(3)};
      if (!either_has_nan(values[0], values[1]) && !either_has_nan(values[2], values[3])) [[likely]]
        return packed_fp8<fraction_bits<To>>(values);
    }
    return low_halves<std::conditional_t<Bytes == 1, std::uint8_t, std::uint16_t>>(
        convert_vectors<To, 2 * Bytes, First>(read), convert_vectors<To, 2 * Bytes, First + 2 / Bytes>(read),
        std::make_index_sequence<vector_bytes / Bytes>());
  } else if constexpr (std::same_as<To, Half>) {
    return float_to_half<Words>(read(First));
  } else if constexpr (std::same_as<To, BFloat16>) {
    return float_to_bfloat<Words>(read(First));
  } else {
    return float_to_fp8<Words, fraction_bits<To>>(read(First));
  }
}

/// Reads the floats of a row, plus those at `earlier` if it `adds`.
template <class From, class Earlier>
struct FloatReader {
  const std::byte* from;
  const std::byte* earlier;
  bool adds;

  [[gnu::always_inline]] FloatReader from_element(Index first) const {
    return {from + first * Index{sizeof(From)}, earlier + (adds ? first * Index{sizeof(Earlier)} : 0), adds};
  }
  [[gnu::always_inline]] Lanes<float> operator()(Index vector) const {
    const FloatReader part = from_element(vector * float_lanes);
    const Lanes<float> term = load_floats<From>(part.from);
    return !adds ? term : reduce_pair<Op::sum>(load_floats<Earlier>(part.earlier), term);
  }
};

/// `count` elements of `From` become elements of `To` in each of the targets. Those at `earlier`, unless that
/// is null, are added on the way. @pre `To` is then float, and `From` is float if `To` is double.
template <class From, class To, class Earlier = float>
[[gnu::noinline]] void convert_row(Lines, const std::byte* from, const std::byte* earlier, RowTargets targets,
                                   Index count, Stores stores) {
  constexpr Index vectors = std::is_class_v<To> ? line_bytes / vector_bytes : 4;  // of the result
  constexpr Index step = vectors * vector_bytes / Index{sizeof(To)};
  constexpr Index from_bytes = sizeof(From);
  constexpr Index to_bytes = sizeof(To);
  using Result = Block<step * to_bytes>;
  const bool adds = !std::same_as<Earlier, float> || (std::same_as<To, float> && earlier != nullptr);
  if (!adds) earlier = from;
  const bool streams = stores == Stores::streamed && is_aligned(targets[0], vector_bytes);
  // The loop stores each result twice at most. Other targets get their copies from the first of those places.
  const RowTargets later = targets.subspan(streams || targets.size() == 1 ? 1 : 2);
  std::byte* const second = streams ? targets[0] : targets.size() > 1 ? targets[1] : nullptr;
  alignas(line_bytes) std::byte burst[burst_bytes];
  const Index whole = count - count % step;
  for (Index first = 0; first < whole; first += burst_bytes / to_bytes) {
    const Index end = lesser(first + burst_bytes / to_bytes, whole);
    std::byte* const kept = streams ? burst : targets[0] + first * to_bytes;
    for (Index at = first; at < end; at += step) {
      const auto read = FloatReader<From, Earlier>{from, earlier, adds}.from_element(at);
      if (stores != Stores::cached) {
        prefetch<greater(step * from_bytes, line_bytes)>(read.from, Lookahead::ahead_bytes);
        if constexpr (!std::same_as<Earlier, float>)
          prefetch<greater(step * from_bytes, line_bytes)>(read.earlier, Lookahead::ahead_bytes);
      }
      Result result;
      SHARDWRIGHT_UNROLL
      for (Index i = 0; i < vectors; ++i) {
        const auto part = read.from_element(i * step / vectors);
        if constexpr (std::is_class_v<To>) {
          result.part[i] = bits_as<typename Result::Part>(convert_vectors<To, sizeof(To)>(part));
        } else if constexpr (std::same_as<To, float>) {
          result.part[i] = bits_as<typename Result::Part>(part(0));
        } else {
          using Floats = typename VectorOf<float, vector_bytes / 2>::Type;
          result.part[i] = bits_as<typename Result::Part>(__builtin_convertvector(
              load_vector<Floats>(part.from), typename VectorOf<double, vector_bytes>::Type));
        }
      }
      result.store(kept + (at - first) * to_bytes);
      if (second != nullptr) result.store(second + at * to_bytes, streams);
    }
    for (std::byte* const to : later)
      copy_burst(Lines(), to + first * to_bytes, kept, (end - first) * to_bytes, streams);
  }
  if (whole == count) return;
  const auto rest = static_cast<std::size_t>(count - whole);
  std::byte last[step * from_bytes] = {};
  std::byte total[4 * vector_bytes] = {};
  std::byte* const place = total;
  std::memcpy(last, from + whole * from_bytes, rest * sizeof(From));
  if (adds) std::memcpy(total, earlier + whole * Index{sizeof(Earlier)}, rest * sizeof(Earlier));
  convert_row<From, To, Earlier>(Lines(), last, adds ? total : nullptr, {&place, 1}, step, Stores::cached);
  for (std::byte* const to : targets) std::memcpy(to + whole * to_bytes, total, rest * sizeof(To));
}

// These two work on a tile, which has room for whole vectors.

/// Divides, and then multiplies.
template <std::same_as<Lines> Width>
[[gnu::noinline]] void scale_row(Width, std::byte* tile, Index count, float divisor, float factor) {
  for (Index at = 0; at < count; at += float_lanes) {
    Lanes<float> values = load_floats<float>(tile + 4 * at);
    if (divisor != 1) values = quotient(values, divisor);
    if (factor != 1) values = opaque(values) * factor;
    store_vector(tile + 4 * at, values);
  }
}

/// The bits of the largest magnitude that is not NaN.
template <std::same_as<Lines> Width>
[[gnu::noinline]] std::int32_t largest_in_row(Width, std::byte* tile, Index count) {
  std::memset(tile + 4 * count, 0, static_cast<std::size_t>(4 * (round_up(count, float_lanes) - count)));
  Lanes<std::int32_t> largest = {};
  for (Index at = 0; at < count; at += float_lanes) {
    const Lanes<std::int32_t> size = load_vector<Lanes<std::int32_t>>(tile + 4 * at) & INT32_MAX;
    const Lanes<std::int32_t> known = size > infinity_bits ? largest : size;
    largest = known > largest ? known : largest;
  }
  std::int32_t most = 0;
  for (Index lane = 0; lane < float_lanes; ++lane) most = largest[lane] > most ? largest[lane] : most;
  return most;
}
