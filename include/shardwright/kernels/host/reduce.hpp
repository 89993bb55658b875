// SPDX-License-Identifier: MIT
// Reductions of one plane.
#pragma once

#include "shardwright/kernels/host/copy.hpp"

namespace shardwright::detail::host {

template <class T, Op Reduction, bool Divides>
void reduce_rows(Operands sources, Operands targets, const Plane& plane, int divisor) {
  const Reduced<T, Reduction, Divides> total{sources, divisor, Lookahead(plane.columns * Index{sizeof(T)})};
  const Index bytes = plane.columns * Index{sizeof(T)};
  Stores stores = plane.stream && bytes >= short_row_bytes ? Stores::streamed : Stores::cached;
  for (const Operand& source : sources)
    if (stores == Stores::streamed && source.data == targets[0].data) stores = Stores::in_place;
  write_rows<sizeof(T)>(total, targets, plane.rows, bytes, stores);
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
  const bool dense = dense_along(sources, 0, sizeof(T));
  const Reduced<T, Reduction, Divides> total{sources, divisor};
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
            baseline::read<width>(total, j, 0).store(row_of(buffer, j) + i * width);
        }
      }
      copy_plane<width>(buffer, operands.subspan(source_count), {part.columns, part.rows, plane.stream});
    }
  }
}

template <class T, Op Reduction, bool Divides>
void reduce_plane(std::span<Operand> operands, std::size_t source_count, const Plane& plane, int divisor) {
  const Operands sources = operands.first(source_count);
  const Operands targets = operands.subspan(source_count);
  if (dense_along(sources, 0, sizeof(T)) && dense_along(targets, 0, sizeof(T)))
    return reduce_rows<T, Reduction, Divides>(sources, targets, plane, divisor);
  // Sources that are dense along neither loop are read down the columns of a tile, so those should be near.
  const bool turned = dense_along(sources, 1, sizeof(T)) ||
                      (!dense_along(sources, 0, sizeof(T)) &&
                       magnitude(sources[0].stride[0]) < magnitude(sources[0].stride[1]));
  if (!turned) return reduce_tiles<T, Reduction, Divides>(operands, source_count, plane, divisor);
  for (Operand& operand : operands) std::swap(operand.stride[0], operand.stride[1]);
  reduce_tiles<T, Reduction, Divides>(operands, source_count, {plane.rows, plane.columns, plane.stream},
                                      divisor);
  for (Operand& operand : operands) std::swap(operand.stride[0], operand.stride[1]);
}

}  // namespace shardwright::detail::host
