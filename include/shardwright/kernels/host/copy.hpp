// SPDX-License-Identifier: MIT
// Copies and fills of one plane. They depend on an element's width, not on its type.
#pragma once

#include "shardwright/kernels/host/rows.hpp"
#include "shardwright/kernels/host/transpose.hpp"

namespace shardwright::detail::host {

struct RowReader {
  const std::byte* data;
  Index stride;
  Index ahead;

  static bool is_usual() { return true; }
  RowReader usual(Index row) const { return {data + row * stride, 0, ahead}; }

  template <Index Size>
  [[gnu::always_inline]] void prefetch(Index row, Index at) const {
    host::prefetch<Size>(data + row * stride + at, ahead);
  }
  template <Index Size>
  [[gnu::always_inline]] Block<Size> read(Index row, Index at) const {
    return Block<Size>::load(data + row * stride + at);
  }
};

/// Reads rows of `RowBytes` as one long row, so that a dense target gets whole cache lines.
template <Index RowBytes>
struct NarrowReader {
  const std::byte* data;
  Index stride;

  static bool is_usual() { return true; }
  NarrowReader usual(Index) const { return *this; }

  template <Index Size>
  [[gnu::always_inline]] void prefetch(Index, Index at) const {
    if (stride <= 0 || stride >= line_bytes)
      return;  // rows with lines of their own are left to the processor
    for (Index line = 0; line < Size / RowBytes * stride; line += line_bytes)
      host::prefetch<line_bytes>(data + at / RowBytes * stride, line + Lookahead::ahead_bytes);
  }

  template <Index Size>
  [[gnu::always_inline]] Block<Size> read(Index, Index at) const {
    const std::byte* from = data + at / RowBytes * stride;
    Block<Size> block;
    SHARDWRIGHT_UNROLL
    for (Index i = 0; i < block.parts; ++i)
      block.part[i] = join<Block<Size>::part_bytes>(from + i * block.part_bytes / RowBytes * stride).part[0];
    return block;
  }

 private:
  template <class Whole, class Half, std::size_t... I>
  [[gnu::always_inline]] static Whole concatenate(Half low, Half high, std::index_sequence<I...>) {
    return Whole{low[I]..., high[I]...};
  }

  template <Index Size>
  [[gnu::always_inline]] Block<Size> join(const std::byte* from) const {
    if constexpr (Size == RowBytes) {
      return Block<Size>::load(from);
    } else {
      const auto low = join<Size / 2>(from).part[0];
      const auto high = join<Size / 2>(from + Size / 2 / RowBytes * stride).part[0];
      return {{concatenate<typename Block<Size>::Part>(low, high, std::make_index_sequence<Size / 16>{})}};
    }
  }
};

/// The general case: `Size` bytes at a time, wherever they lie.
template <Index Size>
inline void copy_pieces(std::byte* to, Index to_stride, const std::byte* from, Index from_stride,
                        Index count) {
  SHARDWRIGHT_LOOP("GCC unroll 8")
  for (Index i = 0; i < count; ++i) std::memcpy(to + i * to_stride, from + i * from_stride, Size);
}

/// Rows of `Size` bytes or more. A row's last piece may overlap the one before it, which leaves no tail.
template <Index Size>
inline void copy_short_rows(const Operand& source, Operands targets, Index rows, Index bytes) {
  if constexpr (Size > 1)
    if (bytes < Size) return copy_short_rows<Size / 2>(source, targets, rows, bytes);
  for (const Operand& target : targets) {
    std::byte* const to = target.data;
    const std::byte* const from = source.data;
    const Index to_stride = target.stride[1];
    const Index from_stride = source.stride[1];
    if (bytes <= Size) {
      copy_pieces<Size>(to, to_stride, from, from_stride, rows);
    } else if constexpr (Size > 1) {
      for (Index row = 0; row < rows; ++row) {
        // A narrower piece than a vector is more than half of its row.
        for (Index at = 0; Size == vector_bytes ? at < bytes - Size : at == 0; at += Size)
          Block<Size>::load(from + row * from_stride + at).store(to + row * to_stride + at);
        Block<Size>::load(from + row * from_stride + bytes - Size).store(to + row * to_stride + bytes - Size);
      }
    }
  }
}

[[gnu::noinline]] inline void copy_rows(const Operand& source, Operands targets, const Plane& plane,
                                        Index bytes) {
  if (bytes == 16 && dense_along(targets, 1, 16))
    return write_rows<16>(NarrowReader<16>{source.data, source.stride[1]}, targets, 1, plane.rows * 16,
                          plane.stream);
  if (bytes < short_row_bytes) return copy_short_rows<vector_bytes>(source, targets, plane.rows, bytes);
  const RowReader reader{source.data, source.stride[1], plane.stream ? Lookahead(bytes).distance(source) : 0};
  write_rows<1>(reader, targets, plane.rows, bytes, plane.stream);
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
  for (Index column = 0; column < plane.columns; column += side) {
    for (Index row = 0; row < plane.rows; row += side) {
      const Plane part{lesser(side, plane.columns - column), lesser(side, plane.rows - row), plane.stream};
      const std::byte* corner = source.data + column * source.stride[0] + row * Width;
      // A tile reads more rows at once than the processor can follow.
      for (Index i = 0; plane.stream && i < part.columns; ++i)
        prefetch<side * Width, true>(corner + i * source.stride[0], side * Width);
      transpose_tile<Width>(tile, side * Width, corner, source.stride[0], part.columns, part.rows);
      place.data = row_of(target, row) + column * Width;
      copy_rows(buffer, {&place, 1}, part, part.columns * Width);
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
