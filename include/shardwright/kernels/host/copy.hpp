// SPDX-License-Identifier: MIT
// Copies and fills of one plane. They depend on an element's width, not on its type.
#pragma once

#include "shardwright/kernels/host/rows.hpp"
#include "shardwright/kernels/host/transpose.hpp"

namespace shardwright::detail::host {

struct RowReader {
  const std::byte* data;
  Index stride;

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

  template <Index Size>
  [[gnu::always_inline]] Block<Size> read(Index, Index at) const {
    const std::byte* from = data + at / RowBytes * stride;
    Block<Size> block;
#pragma GCC unroll 4
    for (Index i = 0; i < block.parts; ++i)
      block.part[i] = join<Block<Size>::part_bytes>(from + i * block.part_bytes / RowBytes * stride).part[0];
    return block;
  }

 private:
  template <Index Size>
  [[gnu::always_inline]] Block<Size> join(const std::byte* from) const {
    if constexpr (Size == RowBytes) {
      return Block<Size>::load(from);
    } else {
      const auto low = join<Size / 2>(from).part[0];
      const auto high = join<Size / 2>(from + Size / 2 / RowBytes * stride).part[0];
      if constexpr (Size == 32) {
        return {{{low[0], low[1], high[0], high[1]}}};
      } else {
        return {{{low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]}}};
      }
    }
  }
};

/// The general case: `Size` bytes at a time, wherever they lie.
template <Index Size>
inline void copy_pieces(std::byte* to, Index to_stride, const std::byte* from, Index from_stride, Index count) {
#pragma GCC unroll 4
  for (Index i = 0; i < count; ++i) std::memcpy(to + i * to_stride, from + i * from_stride, Size);
}

template <Index RowBytes>
inline void copy_narrow_rows(const Operand& source, Operands targets, const Plane& plane) {
  if constexpr (RowBytes == 16)
    if (dense_along(targets, 1, RowBytes))
      return write_rows<RowBytes>(NarrowReader<RowBytes>{source.data, source.stride[1]}, targets, 1, plane.rows * RowBytes, plane.stream);
  for (const Operand& target : targets)
    copy_pieces<RowBytes>(target.data, target.stride[1], source.data, source.stride[1], plane.rows);
}

template <Index Unit>
[[gnu::noinline]] void copy_rows(const Operand& source, Operands targets, const Plane& plane, Index bytes) {
  switch (bytes) {
    case 4: return copy_narrow_rows<4>(source, targets, plane);
    case 8: return copy_narrow_rows<8>(source, targets, plane);
    case 16: return copy_narrow_rows<16>(source, targets, plane);
    case 32: return copy_narrow_rows<32>(source, targets, plane);
    default:
      // Streaming a short row would write parts of cache lines, which costs more than it saves.
      write_rows<Unit>(RowReader{source.data, source.stride[1]}, targets, plane.rows, bytes, plane.stream && bytes >= 4 * line_bytes);
  }
}

inline constexpr Index tile_bytes = 16384;

/// The side of a square tile that fits `tile_bytes`, in whole cache lines where it can be.
constexpr Index tile_side(Index width) {
  Index side = 128;
  while (side > 1 && side * side * width > tile_bytes) side /= 2;
  return side;
}

/// The source is dense along the rows and the target along the columns. Tiles go through a buffer, so that both
/// are touched in whole cache lines whatever their strides.
template <Index Width>
[[gnu::noinline]] void copy_transposed(const Operand& source, const Operand& target, const Plane& plane) {
  constexpr Index side = tile_side(Width);
  alignas(line_bytes) std::byte tile[side * side * Width];
  const Operand buffer{tile, nullptr, {Width, side * Width}};
  Operand place = target;
  for (Index column = 0; column < plane.columns; column += side) {
    for (Index row = 0; row < plane.rows; row += side) {
      const Plane part{lesser(side, plane.columns - column), lesser(side, plane.rows - row), plane.stream};
      transpose_tile<Width>(tile, side * Width, source.data + column * source.stride[0] + row * Width, source.stride[0],
                            part.columns, part.rows);
      place.data = row_of(target, row) + column * Width;
      copy_rows<granule_of(Width)>(buffer, {&place, 1}, part, part.columns * Width);
    }
  }
}

template <Index Width>
[[gnu::noinline]] void copy_plane(const Operand& source, Operands targets, const Plane& plane) {
  if (source.stride[0] == Width && dense_along(targets, 0, Width))
    return copy_rows<granule_of(Width)>(source, targets, plane, plane.columns * Width);
  for (const Operand& target : targets) {
    if (source.stride[0] == Width && target.stride[0] == Width) {
      copy_rows<granule_of(Width)>(source, {&target, 1}, plane, plane.columns * Width);
      continue;
    }
    if constexpr (Width <= line_bytes) {
      if (source.stride[1] == Width && target.stride[0] == Width) {
        copy_transposed<Width>(source, target, plane);
        continue;
      }
      if (source.stride[0] == Width && target.stride[1] == Width) {
        copy_transposed<Width>({source.data, nullptr, {source.stride[1], Width}},
                               {target.data, nullptr, {Width, target.stride[0]}}, {plane.rows, plane.columns, plane.stream});
        continue;
      }
    }
    for (Index row = 0; row < plane.rows; ++row)
      copy_pieces<Width>(row_of(target, row), target.stride[0], row_of(source, row), source.stride[0], plane.columns);
  }
}

template <Index Width>
[[gnu::noinline]] void zero_plane(Operands targets, const Plane& plane) {
  for (const Operand& target : targets) {
    for (Index row = 0; row < plane.rows; ++row) {
      if (target.stride[0] == Width) {
        std::memset(row_of(target, row), 0, static_cast<std::size_t>(plane.columns * Width));
      } else {
        for (Index i = 0; i < plane.columns; ++i) std::memset(row_of(target, row) + i * target.stride[0], 0, Width);
      }
    }
  }
}

template <class T>
void fill_plane(const T& value, Operands targets, const Plane& plane) {
  for (const Operand& target : targets)
    for (Index row = 0; row < plane.rows; ++row)
      copy_pieces<sizeof(T)>(row_of(target, row), target.stride[0], reinterpret_cast<const std::byte*>(&value), 0, plane.columns);
}

}  // namespace shardwright::detail::host
