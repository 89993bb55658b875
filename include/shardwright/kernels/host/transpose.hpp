// SPDX-License-Identifier: MIT
// Transposes a tile in registers, 16 bytes a row.
#pragma once

#include <utility>

#include "shardwright/kernels/host/vector.hpp"

namespace shardwright::detail::host {

template <Index Width>
using Lane =
    std::conditional_t<Width == 1, std::uint8_t,
                       std::conditional_t<Width == 2, std::uint16_t,
                                          std::conditional_t<Width == 4, std::uint32_t, std::uint64_t>>>;

/// Alternates the lanes of `a` and `b`, from lane `First` on.
template <std::size_t First, class Vector, std::size_t... I>
[[gnu::always_inline]] inline Vector zip(Vector a, Vector b, std::index_sequence<I...>) {
  return Vector{(I % 2 == 0 ? a : b)[First + I / 2]...};
}

/// A square of 16 / Width elements a side. As many rounds of zipping as that has bits make a transposition.
template <Index Width>
[[gnu::always_inline]] inline void transpose_square(std::byte* to, Index to_stride, const std::byte* from,
                                                    Index from_stride) {
  constexpr std::size_t side = 16 / Width;
  using Vector = typename VectorOf<Lane<Width>, 16>::Type;
  Vector rows[side];
  SHARDWRIGHT_UNROLL
  for (std::size_t i = 0; i < side; ++i)
    std::memcpy(&rows[i], from + static_cast<Index>(i) * from_stride, 16);
  SHARDWRIGHT_UNROLL
  for (std::size_t round = 1; round < side; round *= 2) {
    Vector zipped[side];
    SHARDWRIGHT_UNROLL
    for (std::size_t i = 0; i < side / 2; ++i) {
      zipped[2 * i] = zip<0>(rows[i], rows[i + side / 2], std::make_index_sequence<side>{});
      zipped[2 * i + 1] = zip<side / 2>(rows[i], rows[i + side / 2], std::make_index_sequence<side>{});
    }
    SHARDWRIGHT_UNROLL
    for (std::size_t i = 0; i < side; ++i) rows[i] = zipped[i];
  }
  SHARDWRIGHT_UNROLL
  for (std::size_t i = 0; i < side; ++i) std::memcpy(to + static_cast<Index>(i) * to_stride, &rows[i], 16);
}

/// Element `j` of `from`'s row `i` becomes element `i` of `to`'s row `j`.
template <Index Width>
inline void transpose_tile(std::byte* to, Index to_stride, const std::byte* from, Index from_stride,
                           Index rows, Index columns) {
  Index square_rows = 0;
  Index square_columns = 0;
  if constexpr (Width < 16 && 16 % Width == 0) {
    constexpr Index side = 16 / Width;
    square_rows = rows / side * side;
    square_columns = columns / side * side;
    for (Index i = 0; i < square_rows; i += side)
      for (Index j = 0; j < square_columns; j += side)
        transpose_square<Width>(to + j * to_stride + i * Width, to_stride, from + i * from_stride + j * Width,
                                from_stride);
  }
  for (Index i = square_columns == columns ? square_rows : 0; i < rows; ++i)
    for (Index j = i < square_rows ? square_columns : 0; j < columns; ++j)
      std::memcpy(to + j * to_stride + i * Width, from + i * from_stride + j * Width, Width);
}

}  // namespace shardwright::detail::host
