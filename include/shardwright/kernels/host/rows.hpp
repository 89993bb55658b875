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

/// Has the processor look up the page at which a row begins. One line of the page table serves 32 KiB, so in
/// rows that lie further apart, each would otherwise begin with a wait for memory. g++ would drop a call that
/// only prefetches.
[[gnu::always_inline]] inline void look_up_pages(Operands operands, Index row) {
  for (const Operand& operand : operands)
    if (magnitude(operand.stride[1]) > (32 << 10)) prefetch<line_bytes>(row_of(operand, row), 0);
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

/// Bytes [first, end) of some rows, which are a whole number of lines.
template <class Source>
[[gnu::noinline]] void write_lines(const Source& source, Operands targets, Rows rows, Index first, Index end,
                                   Stores stores) {
  with_lines<Source::is_wide>(
      [&]<class Lines>(Lines) { Lines::write(source, targets, rows, first, end, stores); });
}

/// The same, streamed. Each burst goes to the first target and to a buffer, and from there to the others.
template <class Source>
[[gnu::noinline]] void write_bursts(const Source& source, Operands targets, Rows rows, Index first,
                                    Index end) {
  alignas(line_bytes) std::byte burst[burst_bytes];
  Operand both[] = {targets[0], {}};
  for (Index row = rows.first; row < rows.end; ++row) {
    for (Index at = first; at < end; at += burst_bytes) {
      const Index bytes = lesser(burst_bytes, end - at);
      both[1].data = reinterpret_cast<std::byte*>(address_of(burst) - at);
      write_lines(source, both, {row, row + 1}, at, at + bytes, Stores::first_streamed);
      for (const Operand& target : targets.subspan(1))
        with_lines([&](auto lines) { copy_burst(lines, row_of(target, row) + at, burst, bytes, true); });
    }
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
    if (!begin_alike && stores == Stores::streamed && rows.end < count) look_up_pages(targets, rows.end);
    // Long rows first bring the first target to the start of a cache line.
    const Index to_line = -address_of(row_of(targets[0], rows.first)) & (line_bytes - 1);
    const Index first = bytes >= short_row_bytes && to_line % Unit == 0 ? to_line : 0;
    const Index end = bytes - (bytes - first) % line_bytes;
    if (first > 0) write_edge<Unit>(source, targets, rows, 0, first);
    if (stores == Stores::streamed && targets.size() > 1 && end - first >= burst_bytes) {
      write_bursts(source, targets, rows, first, end);
    } else if (first < end) {
      write_lines(source, targets, rows, first, end, stores);
    }
    if (end < bytes) write_edge<Unit>(source, targets, rows, end, bytes);
  }
}

}  // namespace shardwright::detail::host
