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
///
/// A tile reads more rows at once than the processor can follow, so the `Ahead` bytes of the next tile's rows
/// can be prefetched. That goes a few rows at a time: all at once, they would stall the work on this tile.
template <Index Width, Index Ahead>
inline void transpose_tile(std::byte* to, Index to_stride, const std::byte* from, Index from_stride,
                           Index rows, Index columns, bool prefetches) {
  constexpr Index side = 16 % Width == 0 ? 16 / Width : 1;
  for (Index first = 0; first < rows; first += side) {
    const Index end = lesser(first + side, rows);
    for (Index i = first; prefetches && i < end; ++i) prefetch<Ahead, true>(from + i * from_stride, Ahead);
    Index done = 0;
    if constexpr (side > 1)
      for (; end - first == side && done + side <= columns; done += side)
        transpose_square<Width>(to + done * to_stride + first * Width, to_stride,
                                from + first * from_stride + done * Width, from_stride);
    for (Index j = done; j < columns; ++j)
      for (Index i = first; i < end; ++i)
        std::memcpy(to + j * to_stride + i * Width, from + i * from_stride + j * Width, Width);
  }
}

}  // namespace shardwright::detail::host
