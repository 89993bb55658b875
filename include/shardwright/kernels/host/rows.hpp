// SPDX-License-Identifier: MIT
// The loop that every host kernel ends in: produce dense rows, and store each to all targets.
#pragma once

#include "shardwright/kernels/host/widths.hpp"

namespace shardwright::detail::host {

/// Streaming a shorter row would write parts of cache lines, which costs more than it saves.
inline constexpr Index short_row_bytes = 4 * line_bytes;

/// Whether all step by `bytes` along `loop`.
inline bool dense_along(Operands operands, int loop, Index bytes) {
  for (const Operand& operand : operands)
    if (operand.stride[loop] != bytes) return false;
  return true;
}

/// Bytes [at, end) of a row, before or after its whole lines.
template <Index Unit, class Source>
[[gnu::noinline]] void write_edge(const Source& source, Operands targets, Index row, Index at, Index end) {
  baseline::write_blocks<greater(Unit, 16)>(source, targets, row, at, end);
  if constexpr (Unit == 1) baseline::write_blocks<4>(source, targets, row, at, end);
  if constexpr (Unit < 16) baseline::write_blocks<Unit>(source, targets, row, at, end);
}

/// A row of `bytes` from one of the sources of sources.hpp, whose elements have `Unit` bytes.
template <Index Unit, class Source>
[[gnu::noinline]] void write_row(const Source& source, Operands targets, Index row, Index bytes,
                                 bool stream) {
  const KeepSubnormals subnormals(Unit > 1);
  // Long rows first bring the first target to the start of a cache line.
  const Index to_line = -address_of(row_of(targets[0], row)) & (line_bytes - 1);
  const Index first = bytes >= short_row_bytes && to_line % Unit == 0 ? to_line : 0;
  const Index end = bytes - (bytes - first) % line_bytes;
  if (first > 0) write_edge<Unit>(source, targets, row, 0, first);
  if (end < bytes) write_edge<Unit>(source, targets, row, end, bytes);
  if (first < end)
    with_lines<Source::is_wide>(
        [&]<class Lines>(Lines) { Lines::write(source, targets, row, first, end, stream); });
}

}  // namespace shardwright::detail::host
