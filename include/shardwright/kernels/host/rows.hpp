// SPDX-License-Identifier: MIT
// The loop that every host kernel ends in: produce dense rows, and store each to all targets.
#pragma once

#include "shardwright/kernels/host/widths.hpp"

namespace shardwright::detail::host {

/// Streaming a shorter row would write parts of cache lines, which costs more than it saves.
inline constexpr Index short_row_bytes = 4 * line_bytes;
/// In a longer row, its two partial lines and a call for it alone cost little.
inline constexpr Index long_row_bytes = 2048;

/// Whether all step by `bytes` along `loop`.
inline bool dense_along(Operands operands, int loop, Index bytes) {
  for (const Operand& operand : operands)
    if (operand.stride[loop] != bytes) return false;
  return true;
}

/// Bytes [first, end) of some rows, before or after their whole lines.
template <Index Unit, class Source>
[[gnu::noinline]] void write_edge(const Source& source, Operands targets, Rows rows, Index first, Index end) {
  for (Index row = rows.first; row < rows.end; ++row) {
    Index at = first;
    baseline::write_blocks<greater(Unit, 16)>(source, targets, row, at, end);
    if constexpr (Unit == 1) baseline::write_blocks<4>(source, targets, row, at, end);
    if constexpr (Unit < 16) baseline::write_blocks<Unit>(source, targets, row, at, end);
  }
}

/// `count` rows of `bytes` from one of the sources of sources.hpp, whose elements have `Unit` bytes.
template <Index Unit, class Source>
[[gnu::noinline]] void write_rows(const Source& source, Operands targets, Index count, Index bytes,
                                  Stores stores) {
  const KeepSubnormals subnormals(Unit > 1);
  const bool begin_alike =
      bytes < short_row_bytes || (bytes < long_row_bytes && targets[0].stride[1] % line_bytes == 0);
  for (Rows rows{0, 0}; rows.end < count;) {
    rows = {rows.end, lesser(rows.end + (begin_alike ? 32 : 1), count)};
    // Long rows first bring the first target to the start of a cache line.
    const Index to_line = -address_of(row_of(targets[0], rows.first)) & (line_bytes - 1);
    const Index first = bytes >= short_row_bytes && to_line % Unit == 0 ? to_line : 0;
    const Index end = bytes - (bytes - first) % line_bytes;
    if (first > 0) write_edge<Unit>(source, targets, rows, 0, first);
    if (first < end)
      with_lines<Source::is_wide>(
          [&]<class Lines>(Lines) { Lines::write(source, targets, rows, first, end, stores); });
    if (end < bytes) write_edge<Unit>(source, targets, rows, end, bytes);
  }
}

}  // namespace shardwright::detail::host
