// SPDX-License-Identifier: MIT
// The kernels of schedules that mix element types: copies of any width, and conversions.
#pragma once

#include "shardwright/kernels/host/reduce.hpp"

namespace shardwright::detail::host {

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

/// Floats to 16-bit floats, rounding to nearest even.
template <class From, class To>
void convert_row(std::byte* to, const std::byte* from, Index count) {
  using Bits = decltype(To::bits);
  using Reals = typename VectorOf<From, vector_bytes>::Type;
  using Words = typename VectorOf<std::make_unsigned_t<decltype(+Bits())>, vector_bytes>::Type;
  using Halves = typename VectorOf<Bits, vector_bytes / 2>::Type;
  constexpr Index lanes = vector_bytes / 4;
  Index i = 0;
  for (; i + lanes <= count; i += lanes) {
    Reals values;
    std::memcpy(&values, from + 4 * i, sizeof(values));
    const Words words =
        std::same_as<To, Half> ? float_to_half<Words>(values) : float_to_bfloat<Words>(values);
    const Halves halves = __builtin_convertvector(words, Halves);
    std::memcpy(to + 2 * i, &halves, sizeof(halves));
  }
  for (; i < count; ++i) {
    From value = 0;
    std::memcpy(&value, from + 4 * i, 4);
    const Bits bits = To(value).bits;
    std::memcpy(to + 2 * i, &bits, 2);
  }
}

/// Reduces and converts a tile at a time, in the first-level cache, and stores it to every target.
template <class A>
[[gnu::noinline]] void convert_plane(std::span<Operand> operands, std::size_t source_count,
                                     const Plane& plane, int divisor) {
  using From = typename A::Element;
  constexpr Index wide = sizeof(From);
  constexpr Index width = sizeof(typename A::Target);
  constexpr Index tile_elements = 2048;
  alignas(line_bytes) std::byte totals[tile_elements * wide];
  alignas(line_bytes) std::byte results[tile_elements * width];
  const bool dense = dense_along(operands.first(source_count), 0, wide);
  const Index columns = lesser(
      plane.columns, dense && dense_along(operands.subspan(source_count), 0, width) ? tile_elements : 64);
  const Index rows = tile_elements / columns;
  for (Index row = 0; row < plane.rows; row += rows) {
    const Shifted down(operands, 1, row);
    for (Index column = 0; column < plane.columns; column += columns) {
      const Plane part{lesser(columns, plane.columns - column), lesser(rows, plane.rows - row)};
      const Shifted across(operands, 0, column);
      Operand from{totals, {wide, columns * wide}};
      if constexpr (A::reduction != Op::none) {
        std::swap(from, operands[source_count]);
        reduce_plane<From, A::reduction, A::averages>(operands.first(source_count + 1), source_count, part,
                                                      divisor);
        std::swap(from, operands[source_count]);
      } else if (dense) {
        from = operands[0];
      } else {
        copy_any(operands[0], {&from, 1}, part, wide);
      }
      const Operand converted{results, {width, columns * width}};
      for (Index i = 0; i < part.rows; ++i)
        convert_row<From, typename A::Target>(row_of(converted, i), row_of(from, i), part.columns);
      copy_any(converted, operands.subspan(source_count), {part.columns, part.rows, plane.stream}, width);
    }
  }
}

}  // namespace shardwright::detail::host
