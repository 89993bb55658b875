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

template <class T, Op Reduction, bool Divides>
[[gnu::noinline]] void reduce_rows(Operands sources, Operands targets, const Plane& plane, int divisor) {
  constexpr Index width = sizeof(T);
  write_rows<width>(ReduceReader<T, Reduction, Divides>{{sources, Lookahead(plane.columns * width)}, divisor},
                    targets, plane.rows, plane.columns * width,
                    plane.stream && plane.columns * width >= short_row_bytes);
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
template <class T, Op Reduction, bool Divides>
[[gnu::noinline]] void reduce_tiles(std::span<Operand> operands, std::size_t source_count, const Plane& plane,
                                    int divisor) {
  constexpr Index width = sizeof(T);
  constexpr Index side = tile_side(width);
  const Operands sources = operands.first(source_count);
  const KeepSubnormals subnormals(true);
  const bool dense = dense_along(sources, 0, width);
  alignas(line_bytes) std::byte tile[side * side * width];
  const Operand buffer{tile, {width, side * width}};
  for (Index row = 0; row < plane.rows; row += side) {
    const Shifted down(operands, 1, row);
    for (Index column = 0; column < plane.columns; column += side) {
      const Plane part{lesser(side, plane.columns - column), lesser(side, plane.rows - row)};
      const Shifted across(operands, 0, column);
      if (dense) {
        reduce_rows<T, Reduction, Divides>(sources, {&buffer, 1}, part, divisor);
      } else {
        for (Index i = 0; i < part.columns; ++i) {
          const Shifted one_column(operands.first(source_count), 0, i);
          for (Index j = 0; j < part.rows; ++j)
            ReduceReader<T, Reduction, Divides>{{sources}, divisor}.template read<width>(j, 0).store(
                row_of(buffer, j) + i * width);
        }
      }
      copy_plane<width>(buffer, operands.subspan(source_count), {part.columns, part.rows, plane.stream});
    }
  }
}

template <class T, Op Reduction, bool Divides>
void reduce_plane(std::span<Operand> operands, std::size_t source_count, const Plane& plane, int divisor) {
  if (dense_along(operands, 0, sizeof(T)))
    return reduce_rows<T, Reduction, Divides>(operands.first(source_count), operands.subspan(source_count),
                                              plane, divisor);
  const bool turned = dense_along(operands.first(source_count), 1, sizeof(T));
  const auto turn = [&] {
    if (turned)
      for (Operand& operand : operands) std::swap(operand.stride[0], operand.stride[1]);
  };
  turn();
  reduce_tiles<T, Reduction, Divides>(
      operands, source_count, turned ? Plane{plane.rows, plane.columns, plane.stream} : plane, divisor);
  turn();
}

}  // namespace shardwright::detail::host
