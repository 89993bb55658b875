// SPDX-License-Identifier: MIT
// The loop that every host kernel ends in: produce dense rows, and store each to all targets.
#pragma once

#include <span>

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

/// Whether all step by `bytes` along `loop`.
inline bool dense_along(Operands operands, int loop, Index bytes) {
  for (const Operand& operand : operands)
    if (operand.stride[loop] != bytes) return false;
  return true;
}

/// The largest power of two, up to 16, that divides an element's size.
constexpr Index granule_of(Index width) { return lesser(width & -width, 16); }

template <Index Size, class Reader>
[[gnu::always_inline]] inline void write_block(const Reader& reader, Operands targets, Index row, Index& at, bool stream) {
  const Block<Size> block = reader.template read<Size>(row, at);
  for (const Operand& target : targets) {
    if (stream) {
      block.stream(row_of(target, row) + at);
    } else {
      block.store(row_of(target, row) + at);
    }
  }
  at += Size;
}

/// `reader.read<Size>(row, at)` gives bytes [at, at + Size) of a row; both are multiples of `Unit`. A block is read
/// whole before any of it is stored, so a target may be one of the reader's sources.
template <Index Unit, class Reader>
[[gnu::always_inline]] inline void write_rows(const Reader& reader, Operands targets, Index rows, Index bytes, bool stream) {
  constexpr Index small = greater(Unit, 16);
  constexpr Index large = 4 * vector_bytes;
  for (Index row = 0; row < rows; ++row) {
    Index at = 0;
    // Long rows first bring the first target to the start of a cache line.
    const auto to_line = static_cast<Index>(-reinterpret_cast<std::uintptr_t>(row_of(targets[0], row)) % line_bytes);
    if (to_line != 0 && bytes >= 4 * line_bytes && to_line % Unit == 0) {
      while (at < to_line % small) write_block<Unit>(reader, targets, row, at, false);
      while (at < to_line) write_block<small>(reader, targets, row, at, stream);
    }
    while (at + large <= bytes) write_block<large>(reader, targets, row, at, stream);
    if constexpr (large > line_bytes)
      while (at + line_bytes <= bytes) write_block<line_bytes>(reader, targets, row, at, stream);
    while (at + small <= bytes) write_block<small>(reader, targets, row, at, stream);
    while (at < bytes) write_block<Unit>(reader, targets, row, at, false);
  }
}

}  // namespace shardwright::detail::host
