// SPDX-License-Identifier: MIT
// The loop that every host kernel ends in: produce dense rows, and store each to all targets.
#pragma once

#include <span>

#include "shardwright/core/floats.hpp"
#include "shardwright/core/job.hpp"
#include "shardwright/kernels/host/vector.hpp"

namespace shardwright::detail::host {

/// The two innermost loops of a job. Operands' strides 0 and 1 go with them.
struct Plane {
  Index columns = 0;
  Index rows = 0;
  bool stream = false;  ///< the targets are too large to stay in cache
};

using Operands = std::span<const Operand>;

[[gnu::always_inline]] inline std::byte* row_of(const Operand& operand, Index row) {
  return operand.data + row * operand.stride[1];
}

/// How far ahead of its reads a streaming kernel prefetches: along a long row, or else into a later row. Data
/// that is in cache is read faster without.
class Lookahead {
 public:
  static constexpr Index ahead_bytes = 4096;

  explicit Lookahead(Index row_bytes)
      : rows_(row_bytes > long_row_bytes ? 0 : ceil_div(ahead_bytes, row_bytes)),
        bytes_(rows_ == 0 ? ahead_bytes : 0) {}
  Index distance(const Operand& source) const { return rows_ * source.stride[1] + bytes_; }

 private:
  static constexpr Index long_row_bytes = 16384;

  Index rows_;
  Index bytes_;
};

inline constexpr Index large_block_bytes = 4 * vector_bytes;

/// Streaming a shorter row would write parts of cache lines, which costs more than it saves.
inline constexpr Index short_row_bytes = 4 * line_bytes;

/// Whether all step by `bytes` along `loop`.
inline bool dense_along(Operands operands, int loop, Index bytes) {
  for (const Operand& operand : operands)
    if (operand.stride[loop] != bytes) return false;
  return true;
}

template <Index Size, class Reader>
[[gnu::always_inline]] inline void write_block(const Reader& reader, Operands targets, Index row, Index& at,
                                               [[maybe_unused]] bool stream = false) {
  constexpr bool whole_lines = Size >= line_bytes;
  if constexpr (whole_lines)
    if (stream) reader.template prefetch<Size>(row, at);
  const Block<Size> block = reader.template read<Size>(row, at);
  for (const Operand& target : targets) {
    std::byte* const to = row_of(target, row) + at;
    if constexpr (whole_lines)
      stream&& is_aligned(to, vector_bytes) ? block.stream_aligned(to) : block.store(to);
    else
      block.store(to);
  }
  at += Size;
}

/// Less than 16 bytes, so there are none if an element has that many.
template <Index Unit, class Reader>
[[gnu::always_inline]] inline void write_tail(const Reader& reader, Operands targets, Index row, Index& at,
                                              Index end) {
  if constexpr (Unit < 4)
    while (at + 4 <= end) write_block<4>(reader, targets, row, at);
  if constexpr (Unit < 16)
    while (at < end) write_block<Unit>(reader, targets, row, at);
}

/// The bulk of a row, with every pointer in a register. How many cache misses the processor overlaps depends
/// on how few instructions lie between them, so the usual cases get this loop of their own.
template <bool Stream, bool Twice, class RowOf>
[[gnu::always_inline]] inline void write_bulk(const RowOf row, std::byte* first, std::byte* second, Index& at,
                                              Index end) {
  for (; at + large_block_bytes <= end; at += large_block_bytes) {
    if constexpr (Stream) row.template prefetch<large_block_bytes>(0, at);
    const Block<large_block_bytes> block = row.template read<large_block_bytes>(0, at);
    Stream ? block.stream_aligned(first + at) : block.store(first + at);
    if constexpr (Twice) Stream ? block.stream_aligned(second + at) : block.store(second + at);
  }
}

template <class Reader>
[[gnu::always_inline]] inline void try_bulk(const Reader& reader, Operands targets, Index row, Index& at,
                                            Index end, bool stream) {
  if (targets.size() > 2 || !reader.is_usual()) return;
  std::byte* const first = row_of(targets.front(), row);
  std::byte* const second = row_of(targets.back(), row);
  if (!stream) {
    return first == second ? write_bulk<false, false>(reader.usual(row), first, second, at, end)
                           : write_bulk<false, true>(reader.usual(row), first, second, at, end);
  }
  if (!is_aligned(first + at, vector_bytes) || !is_aligned(second + at, vector_bytes)) return;
  return first == second ? write_bulk<true, false>(reader.usual(row), first, second, at, end)
                         : write_bulk<true, true>(reader.usual(row), first, second, at, end);
}

/// `reader.read<Size>(row, at)` gives bytes [at, at + Size) of a row; both are multiples of `Unit`. A block
/// is read whole before any of it is stored, so a target may be one of the reader's sources. If
/// `reader.is_usual()`, `reader.usual(row)` is a reader of that one row that holds nothing but pointers.
template <Index Unit, class Reader>
[[gnu::always_inline]] inline void write_rows(const Reader& reader, Operands targets, Index rows, Index bytes,
                                              bool stream) {
  const KeepSubnormals subnormals(Unit > 1);
  constexpr Index small = greater(Unit, 16);
  constexpr Index large = large_block_bytes;
  for (Index row = 0; row < rows; ++row) {
    Index at = 0;
    // Long rows first bring the first target to the start of a cache line.
    const Index to_line = -address_of(row_of(targets[0], row)) & (line_bytes - 1);
    if (to_line != 0 && bytes >= short_row_bytes && to_line % Unit == 0) {
      write_tail<Unit>(reader, targets, row, at, to_line % small);
      while (at < to_line) write_block<small>(reader, targets, row, at);
    }
    if (at + large <= bytes) try_bulk(reader, targets, row, at, bytes, stream);
    while (at + large <= bytes) write_block<large>(reader, targets, row, at, stream);
    if constexpr (large > line_bytes)
      while (at + line_bytes <= bytes) write_block<line_bytes>(reader, targets, row, at, stream);
    while (at + small <= bytes) write_block<small>(reader, targets, row, at);
    write_tail<Unit>(reader, targets, row, at, bytes);
  }
}

}  // namespace shardwright::detail::host
