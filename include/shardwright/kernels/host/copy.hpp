// SPDX-License-Identifier: MIT
// Copies and fills of one plane. They depend on an element's width, not on its type.
#pragma once

#include "shardwright/kernels/host/rows.hpp"
#include "shardwright/kernels/host/transpose.hpp"

namespace shardwright::detail::host {

/// The general case: `Size` bytes at a time, wherever they lie.
template <Index Size>
inline void copy_pieces(std::byte* to, Index to_stride, const std::byte* from, Index from_stride,
                        Index count) {
  SHARDWRIGHT_LOOP("GCC unroll 4")
  for (Index i = 0; i < count; ++i) std::memcpy(to + i * to_stride, from + i * from_stride, Size);
}

/// Rows of less than twice `Size`.
template <Index Size>
inline void copy_short_rows(const Operand& source, const Operand& target, Index rows, Index bytes) {
  if constexpr (Size > 1)
    if (bytes < Size) return copy_short_rows<Size / 2>(source, target, rows, bytes);
  if (bytes == Size)
    return copy_pieces<Size>(target.data, target.stride[1], source.data, source.stride[1], rows);
  if constexpr (Size > 1)
    baseline::copy_overlapping<Size>(target.data, target.stride[1], source.data, source.stride[1], rows,
                                     bytes);
}

/// Streams rows of 16 bytes to a dense target, four to a line.
inline void stream_narrow_rows(const Operand& source, std::byte* to, Index rows) {
  const std::byte* from = source.data;
  const Index stride = source.stride[1];
  // Rows with lines of their own are left to the processor's prefetcher.
  const Index ahead = stride > 0 && stride < line_bytes ? Lookahead::ahead_bytes : 0;
  for (Index row = 0; row < rows; ++row, from += stride) {
    prefetch<line_bytes>(from, ahead);
    baseline::Block<16>::load(from).stream_aligned(to + 16 * row);
  }
}

/// For rows that stay in cache. The C library's copy overwrites whole lines without first fetching them,
/// which doubles the speed of stores into another core's lines. It does so only for moderate lengths.
inline void copy_long_rows(const Operand& source, Operands targets, Index rows, Index bytes) {
  const Index piece = targets.size() == 1 ? 128 << 10 : 16 << 10;
  for (Index row = 0; row < rows; ++row)
    for (Index at = 0; at < bytes; at += piece)
      for (const Operand& target : targets)
        std::memcpy(row_of(target, row) + at, row_of(source, row) + at,
                    static_cast<std::size_t>(lesser(piece, bytes - at)));
}

[[gnu::noinline]] inline void copy_rows(const Operand& source, Operands targets, const Plane& plane,
                                        Index bytes) {
  if (plane.stream && bytes >= short_row_bytes)
    return write_rows<1>(Copied{source.data, source.stride[1], Lookahead(bytes).distance(source)}, targets,
                         plane.rows, bytes, Stores::streamed);
  if (bytes >= long_row_bytes) return copy_long_rows(source, targets, plane.rows, bytes);
  for (const Operand& target : targets) {
    if (bytes >= line_bytes) {
      with_lines([&]<class Lines>(Lines) { Lines::copy(source, target, plane.rows, bytes); });
    } else if (plane.stream && bytes == 16 && target.stride[1] == 16 && is_aligned(target.data, 16)) {
      stream_narrow_rows(source, target.data, plane.rows);
    } else {
      copy_short_rows<line_bytes / 2>(source, target, plane.rows, bytes);
    }
  }
}

/// The side of a square tile that fits 16 KiB, in whole cache lines where it can be.
constexpr Index tile_side(Index width) {
  Index side = 128;
  while (side > 1 && side * side * width > 16384) side /= 2;
  return side;
}

/// The source is dense along the rows and the target along the columns. Tiles go through a buffer, so that
/// both are touched in whole cache lines whatever their strides.
template <Index Width>
[[gnu::noinline]] void copy_transposed(const Operand& source, const Operand& target, const Plane& plane) {
  constexpr Index side = tile_side(Width);
  alignas(line_bytes) std::byte tile[side * side * Width];
  const Operand buffer{tile, {Width, side * Width}};
  Operand place = target;
  // The first tiles are narrower, so that the others begin on the target's lines.
  const Index past_line = address_of(target.data) % line_bytes;
  Index columns = side - (past_line % Width == 0 ? past_line / Width % side : 0);
  for (Index column = 0; column < plane.columns; column += std::exchange(columns, side)) {
    for (Index row = 0; row < plane.rows; row += side) {
      const Plane part{lesser(columns, plane.columns - column), lesser(side, plane.rows - row), plane.stream};
      const std::byte* corner = source.data + column * source.stride[0] + row * Width;
      transpose_tile<Width, side * Width>(tile, side * Width, corner, source.stride[0], part.columns,
                                          part.rows, plane.stream);
      place.data = row_of(target, row) + column * Width;
      if (plane.stream && target.stride[1] % line_bytes != 0) {
        // Short rows that begin and end inside lines take twice as long if they are streamed.
        for (Index i = 0; i < part.rows; ++i) {
          prefetch<side * Width + line_bytes, true>(row_of(place, i), side * target.stride[1]);
          std::memcpy(row_of(place, i), row_of(buffer, i), static_cast<std::size_t>(part.columns * Width));
        }
      } else {
        copy_rows(buffer, {&place, 1}, part, part.columns * Width);
      }
    }
  }
}

template <Index Width>
[[gnu::noinline]] void copy_plane(const Operand& source, Operands targets, const Plane& plane) {
  if (source.stride[0] == Width && dense_along(targets, 0, Width))
    return copy_rows(source, targets, plane, plane.columns * Width);
  for (const Operand& target : targets) {
    if (source.stride[0] == Width && target.stride[0] == Width) {
      copy_rows(source, {&target, 1}, plane, plane.columns * Width);
    } else if (Width <= line_bytes && source.stride[1] == Width && target.stride[0] == Width) {
      copy_transposed<Width>(source, target, plane);
    } else if (Width <= line_bytes && source.stride[0] == Width && target.stride[1] == Width) {
      copy_transposed<Width>({source.data, {source.stride[1], Width}},
                             {target.data, {Width, target.stride[0]}},
                             {plane.rows, plane.columns, plane.stream});
    } else {
      for (Index row = 0; row < plane.rows; ++row)
        copy_pieces<Width>(row_of(target, row), target.stride[0], row_of(source, row), source.stride[0],
                           plane.columns);
    }
  }
}

/// `copy_plane` for a width that is known only at run time.
inline void copy_any(const Operand& source, Operands targets, const Plane& plane, Index width) {
  if (source.stride[0] == width && dense_along(targets, 0, width))
    return copy_rows(source, targets, plane, plane.columns * width);
  for (const Operand& target : targets) {
    for (Index row = 0; row < plane.rows; ++row) {
      const Operand elements{row_of(target, row), {1, target.stride[0]}};
      copy_rows({row_of(source, row), {1, source.stride[0]}}, {&elements, 1}, {width, plane.columns}, width);
    }
  }
}

template <class T>
void fill_plane(const T& value, Operands targets, const Plane& plane) {
  for (const Operand& target : targets)
    for (Index row = 0; row < plane.rows; ++row)
      copy_pieces<sizeof(T)>(row_of(target, row), target.stride[0],
                             reinterpret_cast<const std::byte*>(&value), 0, plane.columns);
}

template <Index Width>
[[gnu::noinline]] void zero_plane(Operands targets, const Plane& plane) {
  if (!dense_along(targets, 0, Width)) return fill_plane(std::array<std::byte, Width>{}, targets, plane);
  for (const Operand& target : targets)
    for (Index row = 0; row < plane.rows; ++row)
      std::memset(row_of(target, row), 0, static_cast<std::size_t>(plane.columns * Width));
}

}  // namespace shardwright::detail::host
