// SPDX-License-Identifier: MIT
// The loops over whole cache lines, in vectors of `vector_bytes`. See widths.hpp.

#include "shardwright/core/arithmetic.inc"
#include "shardwright/kernels/host/total.inc"

/// `Size` bytes on their way through registers. Below 16 bytes, one integer.
template <Index Size>
struct Block {
  static constexpr Index part_bytes = lesser(Size, vector_bytes);
  static constexpr Index parts = Size / part_bytes;
  using Part = typename VectorOf<std::conditional_t<(Size < 16), char, long long>, part_bytes>::Type;

  Part part[parts];

  [[gnu::always_inline]] static Block load(const void* from) {
    Block block;
    SHARDWRIGHT_UNROLL
    for (Index i = 0; i < parts; ++i)
      block.part[i] = load_vector<Part>(static_cast<const std::byte*>(from) + i * part_bytes);
    return block;
  }

  [[gnu::always_inline]] void store(std::byte* to) const {
    SHARDWRIGHT_UNROLL
    for (Index i = 0; i < parts; ++i) store_vector(to + i * part_bytes, part[i]);
  }

  /// Stores past the caches. @pre `to` is aligned to a part.
  [[gnu::always_inline]] void stream_aligned(std::byte* to) const {
#if defined(SHARDWRIGHT_STREAMING_STORES)
    struct Target {
      char bytes[part_bytes];
    };
    SHARDWRIGHT_UNROLL
    for (Index i = 0; i < parts; ++i) {
      const Part value = part[i];
      if constexpr (part_bytes > 16 || compiled_for_avx)
        asm("vmovntdq %1, %0" : "=m"(reinterpret_cast<Target*>(to)[i]) : "x"(value));
      else
        asm("movntdq %1, %0" : "=m"(reinterpret_cast<Target*>(to)[i]) : "x"(value));
    }
#else
    store(to);
#endif
  }

  /// Past the caches if it `streams` and `to` is aligned to a part.
  [[gnu::always_inline]] void store(std::byte* to, [[maybe_unused]] bool streams) const {
#if defined(SHARDWRIGHT_STREAMING_STORES)
    if (streams && is_aligned(to, part_bytes)) return stream_aligned(to);
#endif
    store(to);
  }
};

// `read<Size>(source, row, at)` gives bytes [at, at + Size) of a row; both are multiples of an element.

template <Index Size>
[[gnu::always_inline]] inline Block<Size> read(const Copied& source, Index row, Index at) {
  return Block<Size>::load(source.data + row * source.stride + at);
}

template <Index Size, class T, Op Reduction, bool Divides>
[[gnu::always_inline]] inline Block<Size> read(const Reduced<T, Reduction, Divides>& source, Index row,
                                               Index at) {
  constexpr Index part_bytes = greater(Block<Size>::part_bytes, sizeof(T));
  constexpr Index parts = Size / part_bytes;
  using Running = Total<T, Reduction, part_bytes>;
  Running total[parts];
  const std::byte* from = row_of(source.terms[0], row) + at;
  SHARDWRIGHT_UNROLL
  for (Index i = 0; i < parts; ++i) total[i] = Running::load(from + i * part_bytes);
  for (std::size_t term = 1; term < source.terms.size(); ++term) {
    from = row_of(source.terms[term], row) + at;
    SHARDWRIGHT_UNROLL
    for (Index i = 0; i < parts; ++i) total[i].add(Running::load(from + i * part_bytes));
  }
  Block<Size> block;
  SHARDWRIGHT_UNROLL
  for (Index i = 0; i < parts; ++i) {
    if constexpr (Divides)
      if (source.divisor != 1) total[i].divide_by(source.divisor);
    total[i].store(&block.part[i * part_bytes / block.part_bytes]);
  }
  return block;
}

template <Index Size, class T>
[[gnu::always_inline]] inline Block<Size> read(const WeightedSum<T>& source, Index, Index at) {
  constexpr Index part_bytes = greater(Block<Size>::part_bytes, sizeof(T));
  constexpr Index parts = Size / part_bytes;
  using Running = Total<T, Op::sum, part_bytes, true>;
  Running total[parts] = {};
  for (int term = 0; term < source.terms; ++term) {
    SHARDWRIGHT_UNROLL
    for (Index i = 0; i < parts; ++i) {
      Running product = Running::load(source.rows[term] + at + i * part_bytes);
      product.scale_by(source.weights[term]);
      total[i].add(product);
    }
  }
  Block<Size> block;
  SHARDWRIGHT_UNROLL
  for (Index i = 0; i < parts; ++i) total[i].store(&block.part[i * part_bytes / block.part_bytes]);
  return block;
}

/// Blocks of `Size` bytes from `at` on, for as long as they end by `end`. Each is read whole before any of it
/// is stored, so a target may be one of the terms.
template <Index Size, class Source>
[[gnu::always_inline]] inline void write_blocks(const Source& source, Operands targets, Index row, Index& at,
                                                Index end, [[maybe_unused]] Stores stores = Stores::cached) {
  for (; at + Size <= end; at += Size) {
    if constexpr (Size >= line_bytes)
      if (stores != Stores::cached) source.template prefetch<Size>(row, at);
    Block<Size> block = read<Size>(source, row, at);  // g++ 12 would keep a const one in memory
    for (const Operand& target : targets) {
      std::byte* const to = row_of(target, row) + at;
      if constexpr (Size >= line_bytes) {
        const bool streams =
            stores == Stores::streamed || (stores == Stores::first_streamed && &target == targets.data());
        block.store(to, streams);
      } else {
        block.store(to);
      }
    }
  }
}

/// `count` rows of `bytes`, which are at least `Size`. The last piece of a row may overlap the one before it.
template <Index Size>
[[gnu::always_inline]] inline void copy_overlapping(std::byte* to, Index to_stride, const std::byte* from,
                                                    Index from_stride, Index count, Index bytes) {
  for (; count > 0; --count, to += to_stride, from += from_stride) {
    for (Index at = 0; at < bytes - Size; at += Size) Block<Size>::load(from + at).store(to + at);
    Block<Size>::load(from + bytes - Size).store(to + bytes - Size);
  }
}

struct Lines {
  /// Bytes [first, end) of some rows, which are a whole number of lines.
  template <class Source>
  [[gnu::noinline]] static void write(const Source& shared, Operands targets, Rows rows, Index first,
                                      Index end, Stores stores) {
    const Source source = shared;  // which no store can then change
    for (Index row = rows.first; row < rows.end; ++row) {
      Index at = first;
      if constexpr (4 * vector_bytes > line_bytes)
        write_blocks<4 * vector_bytes>(source, targets, row, at, end, stores);
      write_blocks<line_bytes>(source, targets, row, at, end, stores);
    }
  }

  /// Rows of a line or more, through the cache.
  [[gnu::noinline]] static void copy(const Operand& source, const Operand& target, Index rows, Index bytes) {
    copy_overlapping<line_bytes>(target.data, target.stride[1], source.data, source.stride[1], rows, bytes);
  }
};

/// Whole lines that have just been made, to one more target.
[[gnu::noinline]] inline void copy_burst(Lines, std::byte* to, const std::byte* burst, Index bytes,
                                         bool streams) {
  for (Index at = 0; at < bytes; at += line_bytes)
    Block<line_bytes>::load(burst + at).store(to + at, streams);
}
