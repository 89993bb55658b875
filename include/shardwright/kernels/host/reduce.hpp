// SPDX-License-Identifier: MIT
// Reductions of one plane: the sources are reduced in order, in registers, and converted once.
#pragma once

#include "shardwright/kernels/host/copy.hpp"
#include "shardwright/kernels/host/total.hpp"

namespace shardwright::detail::host {

/// Any number of terms.
struct AllTerms {
  Operands sources;
  Lookahead ahead = Lookahead(INT64_MAX);

  std::size_t count() const { return sources.size(); }
  const std::byte* row(std::size_t term, Index row) const { return row_of(sources[term], row); }
  Index distance(std::size_t term) const { return ahead.distance(sources[term]); }
};

/// One row of two terms.
struct TwoTerms {
  const std::byte* data[2];
  Index ahead[2];

  static constexpr std::size_t count() { return 2; }
  const std::byte* row(std::size_t term, Index) const { return term == 0 ? data[0] : data[1]; }
  Index distance(std::size_t term) const { return term == 0 ? ahead[0] : ahead[1]; }
};

template <class T, Op Reduction, bool Divides, class Terms = AllTerms>
struct ReduceReader {
  Terms terms;
  int divisor;

  bool is_usual() const { return terms.count() == 2; }
  ReduceReader<T, Reduction, Divides, TwoTerms> usual(Index row) const {
    return {{{terms.row(0, row), terms.row(1, row)}, {terms.distance(0), terms.distance(1)}}, divisor};
  }

  template <Index Size>
  [[gnu::always_inline]] void prefetch(Index row, Index at) const {
    host::prefetch<Size>(terms.row(0, row) + at, terms.distance(0));
    for (std::size_t term = 1; term < terms.count(); ++term)
      host::prefetch<Size>(terms.row(term, row) + at, terms.distance(term));
  }

  template <Index Size>
  [[gnu::always_inline]] Block<Size> read(Index row, Index at) const {
    constexpr Index part_bytes = greater(Block<Size>::part_bytes, sizeof(T));
    constexpr Index parts = Size / part_bytes;
    using Running = Total<T, Reduction, part_bytes>;
    Running total[parts];
    SHARDWRIGHT_UNROLL
    for (Index i = 0; i < parts; ++i) total[i] = Running::load(terms.row(0, row) + at + i * part_bytes);
    for (std::size_t term = 1; term < terms.count(); ++term) {
      SHARDWRIGHT_UNROLL
      for (Index i = 0; i < parts; ++i)
        total[i].add(Running::load(terms.row(term, row) + at + i * part_bytes));
    }
    Block<Size> block;
    SHARDWRIGHT_UNROLL
    for (Index i = 0; i < parts; ++i) {
      if constexpr (Divides)
        if (divisor != 1) total[i].divide_by(divisor);
      total[i].store(&block.part[i * part_bytes / block.part_bytes]);
    }
    return block;
  }
};

/// Rounds the floats of another reader to `To`, a 16-bit float.
template <class To, class Floats>
struct ConvertReader {
  Floats floats;

  static bool is_usual() { return false; }
  ConvertReader usual(Index) const { return *this; }

  template <Index Size>
  [[gnu::always_inline]] void prefetch(Index row, Index at) const {
    floats.template prefetch<2 * Size>(row, 2 * at);
  }
  template <Index Size>
  [[gnu::always_inline]] Block<Size> read(Index row, Index at) const {
    const Block<2 * Size> wide = floats.template read<2 * Size>(row, 2 * at);
    if constexpr (Size < 16) {
      float values[Size / 2];
      wide.store(reinterpret_cast<std::byte*>(values));
      To results[Size / 2];
      for (Index i = 0; i < Size / 2; ++i) results[i] = To(values[i]);
      return Block<Size>::load(results);
    } else {
      using Running = Total<To, Op::sum, wide.part_bytes>;
      using Halves = typename VectorOf<std::uint16_t, wide.part_bytes / 2>::Type;
      Halves results[wide.parts];
      SHARDWRIGHT_UNROLL
      for (Index i = 0; i < wide.parts; ++i)
        results[i] =
            __builtin_convertvector(Running::narrow(bits_as<typename Running::Reals>(wide.part[i])), Halves);
      return Block<Size>::load(results);
    }
  }
};

template <class T, Op Reduction, bool Divides, class To>
using Reducing = std::conditional_t<std::same_as<T, To>, ReduceReader<T, Reduction, Divides>,
                                    ConvertReader<To, ReduceReader<T, Reduction, Divides>>>;

template <class T, Op Reduction, bool Divides, class To = T>
[[gnu::noinline]] void reduce_rows(Operands sources, Operands targets, const Plane& plane, int divisor) {
  const ReduceReader<T, Reduction, Divides> reader{{sources, Lookahead(plane.columns * Index{sizeof(T)})},
                                                   divisor};
  const Index bytes = plane.columns * Index{sizeof(To)};
  write_rows<sizeof(To)>(Reducing<T, Reduction, Divides, To>{reader}, targets, plane.rows, bytes,
                         plane.stream && bytes >= short_row_bytes);
}

/// Moves operands by some trips of a loop, for as long as it lives.
class Shifted : Pinned {
 public:
  Shifted(std::span<Operand> operands, int loop, Index trips)
      : operands_(operands), loop_(loop), trips_(trips) {
    shift(trips);
  }
  ~Shifted() { shift(-trips_); }

 private:
  void shift(Index trips) {
    for (Operand& operand : operands_) operand.data += trips * operand.stride[loop_];
  }

  std::span<Operand> operands_;
  int loop_;
  Index trips_;
};

/// For operands that are not all dense along the columns: reduces a tile into a buffer, and copies it out.
template <class T, Op Reduction, bool Divides, class To>
[[gnu::noinline]] void reduce_tiles(std::span<Operand> operands, std::size_t source_count, const Plane& plane,
                                    int divisor) {
  constexpr Index width = sizeof(To);
  constexpr Index side = tile_side(width);
  const Operands sources = operands.first(source_count);
  const KeepSubnormals subnormals(true);
  const bool dense = dense_along(sources, 0, sizeof(T));
  const Reducing<T, Reduction, Divides, To> reader{ReduceReader<T, Reduction, Divides>{{sources}, divisor}};
  alignas(line_bytes) std::byte tile[side * side * width];
  const Operand buffer{tile, {width, side * width}};
  for (Index row = 0; row < plane.rows; row += side) {
    const Shifted down(operands, 1, row);
    for (Index column = 0; column < plane.columns; column += side) {
      const Plane part{lesser(side, plane.columns - column), lesser(side, plane.rows - row)};
      const Shifted across(operands, 0, column);
      if (dense) {
        reduce_rows<T, Reduction, Divides, To>(sources, {&buffer, 1}, part, divisor);
      } else {
        for (Index i = 0; i < part.columns; ++i) {
          const Shifted one_column(operands.first(source_count), 0, i);
          for (Index j = 0; j < part.rows; ++j)
            reader.template read<width>(j, 0).store(row_of(buffer, j) + i * width);
        }
      }
      copy_plane<width>(buffer, operands.subspan(source_count), {part.columns, part.rows, plane.stream});
    }
  }
}

template <class T, Op Reduction, bool Divides, class To = T>
void reduce_plane(std::span<Operand> operands, std::size_t source_count, const Plane& plane, int divisor) {
  const Operands sources = operands.first(source_count);
  const Operands targets = operands.subspan(source_count);
  if (dense_along(sources, 0, sizeof(T)) && dense_along(targets, 0, sizeof(To)))
    return reduce_rows<T, Reduction, Divides, To>(sources, targets, plane, divisor);
  // Sources that are dense along neither loop are read down the columns of a tile, so those should be near.
  const bool turned = dense_along(sources, 1, sizeof(T)) ||
                      (!dense_along(sources, 0, sizeof(T)) &&
                       magnitude(sources[0].stride[0]) < magnitude(sources[0].stride[1]));
  if (!turned) return reduce_tiles<T, Reduction, Divides, To>(operands, source_count, plane, divisor);
  for (Operand& operand : operands) std::swap(operand.stride[0], operand.stride[1]);
  reduce_tiles<T, Reduction, Divides, To>(operands, source_count, {plane.rows, plane.columns, plane.stream},
                                          divisor);
  for (Operand& operand : operands) std::swap(operand.stride[0], operand.stride[1]);
}

}  // namespace shardwright::detail::host
