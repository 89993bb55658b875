// SPDX-License-Identifier: MIT
// Reductions of one plane: the sources are folded in order, in registers, and narrowed once.
#pragma once

#include "shardwright/core/reduction.hpp"
#include "shardwright/kernels/host/copy.hpp"

namespace shardwright::detail::host {

template <class T, Op Fold, bool Divides>
struct FoldReader {
  Operands sources;
  int divisor;

  /// Loops of constant length over local arrays, which compilers vectorise even at -O2.
  template <Index Size>
  [[gnu::always_inline]] Block<Size> read(Index row, Index at) const {
    using A = Accumulator<T>;
    constexpr Index lanes = Size / static_cast<Index>(sizeof(T));
    A total[lanes];
    const std::byte* first = row_of(sources[0], row) + at;
    for (Index i = 0; i < lanes; ++i) total[i] = static_cast<A>(reinterpret_cast<const T*>(first)[i]);
    for (const Operand& source : sources.subspan(1)) {
      const T* terms = reinterpret_cast<const T*>(row_of(source, row) + at);
      for (Index i = 0; i < lanes; ++i) total[i] = fold<Fold>(total[i], static_cast<A>(terms[i]));
    }
    if constexpr (Divides)
      if (divisor != 1)
        for (Index i = 0; i < lanes; ++i) total[i] = divide(total[i], divisor);
    T result[lanes];
    for (Index i = 0; i < lanes; ++i) result[i] = static_cast<T>(total[i]);
    return Block<Size>::load(result);
  }
};

template <class T, Op Fold, bool Divides>
[[gnu::noinline]] void fold_rows(Operands sources, Operands targets, const Plane& plane, int divisor) {
  constexpr Index width = sizeof(T);
  write_rows<width>(FoldReader<T, Fold, Divides>{sources, divisor}, targets, plane.rows, plane.columns * width,
                    plane.stream && plane.columns * width >= 4 * line_bytes);
}

/// Moves operands within their plane, for as long as it lives.
class Shifted {
 public:
  Shifted(std::span<Operand> operands, Index column, Index row) : operands_(operands), column_(column), row_(row) { shift(1); }
  Shifted(const Shifted&) = delete;
  Shifted& operator=(const Shifted&) = delete;
  ~Shifted() { shift(-1); }

 private:
  void shift(Index sign) {
    for (Operand& operand : operands_) operand.data += sign * (column_ * operand.stride[0] + row_ * operand.stride[1]);
  }

  std::span<Operand> operands_;
  Index column_;
  Index row_;
};

/// For operands that are not all dense along the columns: folds a tile into a buffer, and copies it out.
template <class T, Op Fold, bool Divides>
[[gnu::noinline]] void fold_tiles(std::span<Operand> operands, std::size_t source_count, const Plane& plane, int divisor) {
  constexpr Index width = sizeof(T);
  constexpr Index side = tile_side(width);
  const Operands sources = operands.first(source_count);
  const bool dense = dense_along(sources, 0, width);
  alignas(line_bytes) std::byte tile[side * side * width];
  const Operand buffer{tile, nullptr, {width, side * width}};
  for (Index row = 0; row < plane.rows; row += side) {
    for (Index column = 0; column < plane.columns; column += side) {
      const Plane part{lesser(side, plane.columns - column), lesser(side, plane.rows - row)};
      const Shifted corner(operands, column, row);
      if (dense) {
        fold_rows<T, Fold, Divides>(sources, {&buffer, 1}, part, divisor);
      } else {
        for (Index i = 0; i < part.columns; ++i) {
          const Shifted one_column(operands.first(source_count), i, 0);
          for (Index j = 0; j < part.rows; ++j)
            FoldReader<T, Fold, Divides>{sources, divisor}.template read<width>(j, 0).store(row_of(buffer, j) + i * width);
        }
      }
      copy_plane<width>(buffer, operands.subspan(source_count), {part.columns, part.rows, plane.stream});
    }
  }
}

template <class T, Op Fold, bool Divides>
void fold_plane(std::span<Operand> operands, std::size_t source_count, const Plane& plane, int divisor) {
  if (dense_along(operands, 0, sizeof(T)))
    return fold_rows<T, Fold, Divides>(operands.first(source_count), operands.subspan(source_count), plane, divisor);
  const bool turned = dense_along(operands.first(source_count), 1, sizeof(T));
  const auto turn = [&] {
    if (turned)
      for (Operand& operand : operands) std::swap(operand.stride[0], operand.stride[1]);
  };
  turn();
  fold_tiles<T, Fold, Divides>(operands, source_count, turned ? Plane{plane.rows, plane.columns, plane.stream} : plane, divisor);
  turn();
}

}  // namespace shardwright::detail::host
