// SPDX-License-Identifier: MIT
// Jobs in the form that the GPU kernels read. A table travels as a kernel's argument, so a launch needs no
// device memory and can be captured in a graph.
#pragma once

#include <cstring>

#include <bit>

#include "shardwright/core/job.hpp"

namespace shardwright::detail::cuda {

/// A job's record is these words, then its extents, and then for each operand its address
/// and its strides. Loop 0 counts units: the widest accesses that the operands' alignment allows.
struct Record {
  Index tile_end, next;  ///< the first tile and the first word of the next record
  Index combine, divisor, sources, targets, depth;
  Index unit_bytes, turned;
  Index column_shift, row_shift;  ///< the sides of a tile, as powers of two
};
inline constexpr int record_words = sizeof(Record) / sizeof(Index);

/// Kernel arguments cost by their size, so most launches use the small table.
inline constexpr int small_table_words = 250;
inline constexpr int large_table_words = 4000;

template <int Words>
struct Table {
  Index tiles;
  Index word[Words];
};

/// A tile is what a block does at once. Each thread has this many units of it in flight.
inline constexpr int copy_items = 8;
inline constexpr int reduce_items = 4;
inline constexpr int turned_side = 32;

/// Cuts jobs to the units that suit them, and writes their records.
class TableWriter {
 public:
  Table<large_table_words> table;
  int used = 0;

  /// `reduced_width`: units are whole elements of so many bytes; or, if it is 0, just bytes.
  TableWriter(Index reduced_width, int threads)
      : width_(reduced_width), reduces_(reduced_width > 0), threads_(threads) {
    table.tiles = 0;
  }

  bool has_room_for(const Job& job) const {
    return used + words_for(job) * (may_split(job) ? 3 : 1) <= large_table_words;
  }
  void clear() { table.tiles = used = 0; }

  void add(const Job& job, const Operand* first) {
    const std::span<const Operand> operands(first, static_cast<std::size_t>(job.sources + job.targets));
    if (!reduces_) width_ = job.width;
    bool dense = job.width == width_;  // a conversion goes element by element
    for (const Operand& operand : operands) dense = dense && operand.stride[0] == width_;
    if (dense) return add_dense(job, operands);
    const Index unit = reduces_ ? width_ : alignment(job, operands, 0, width_, 0);
    write(job, operands,
          {0, job.extent[0], unit, false, unit != width_, is_transposition(job, operands, unit)});
  }

 private:
  struct Part {
    Index offset;  // in bytes, from the start of each row
    Index units;   // along loop 0
    Index unit;
    bool dense;
    bool splits_elements = false;  // a new innermost loop runs over the units of one element
    bool turned = false;
  };

  Index words_for(const Job& job) const {
    const Index depth = job.depth + (reduces_ ? 0 : 1);
    return record_words + depth + (job.sources + job.targets) * (1 + depth);
  }
  /// Into a head, a body and a tail.
  bool may_split(const Job& job) const { return 3 * words_for(job) <= large_table_words; }
  static int log2_up(Index value) {
    return static_cast<int>(std::bit_width(static_cast<std::uint64_t>(value - 1)));
  }

  /// The widest unit that divides `bytes`, the addresses after `offset`, and the strides from `first_loop`.
  static Index alignment(const Job& job, std::span<const Operand> operands, Index offset, Index bytes,
                         int first_loop) {
    Index bits = bytes | 16;
    for (const Operand& operand : operands) {
      bits |= address_of(operand.data) + offset;
      for (int loop = first_loop; loop < job.depth; ++loop) bits |= operand.stride[loop];
    }
    return bits & -bits;
  }

  bool is_transposition(const Job& job, std::span<const Operand> operands, Index unit) const {
    bool turned = job.combine == Combine::copy && unit == width_ && unit <= 8 &&
                  operands[0].stride[1] == unit && lesser(job.extent[0], job.extent[1]) >= 8;
    for (const Operand& target : operands.subspan(1)) turned = turned && target.stride[0] == unit;
    return turned;
  }

  /// If all operands are off a 16-byte boundary alike, only the ends of the rows need narrow accesses.
  void add_dense(const Job& job, std::span<const Operand> operands) {
    const Index bytes = job.extent[0] * width_;
    const Index head = -address_of(operands[0].data) & 15;
    const Index body = bytes < head + 64 ? 0 : (bytes - head) / 16 * 16;
    const auto add_part = [&](Index offset, Index length) {
      Index unit = alignment(job, operands, offset, length, 1);
      if (reduces_ && unit < 16) unit = width_;
      if (length > 0) write(job, operands, {offset, length / unit, unit, true});
    };
    if (body == 0 || !may_split(job) || alignment(job, operands, head, body, 1) < 16 ||
        (reduces_ && head % width_ != 0))
      return add_part(0, bytes);
    add_part(0, head);
    add_part(head, body);
    add_part(head + body, bytes - head - body);
  }

  void write(const Job& job, std::span<const Operand> operands, const Part& part) {
    const int extra = part.splits_elements ? 1 : 0;
    const int depth = job.depth + extra;
    Index* const record = table.word + used;
    Index* const extent = record + record_words;
    extent[0] = width_ / part.unit;
    for (int loop = 0; loop < job.depth; ++loop)
      extent[loop + extra] = loop == 0 ? part.units : job.extent[loop];
    Index* next = extent + depth;
    for (const Operand& operand : operands) {
      *next++ = address_of(operand.data) + part.offset;
      if (part.splits_elements) *next++ = part.unit;
      for (int loop = 0; loop < job.depth; ++loop)
        *next++ = loop == 0 && part.dense ? part.unit : operand.stride[loop];
    }
    used = static_cast<int>(next - table.word);

    const int tile_shift =
        log2_up(part.turned ? turned_side * turned_side : threads_ * (reduces_ ? reduce_items : copy_items));
    const Index column_shift = part.turned ? tile_shift / 2 : lesser(log2_up(extent[0]), tile_shift);
    const Index row_shift = tile_shift - column_shift;
    Index tiles = ceil_div(extent[0], Index{1} << column_shift) * ceil_div(extent[1], Index{1} << row_shift);
    for (int loop = 2; loop < depth; ++loop) tiles *= extent[loop];
    table.tiles += tiles;
    const auto combine = static_cast<Index>(job.combine);
    const Record header{table.tiles, used,      combine,     job.divisor,  job.sources, job.targets,
                        depth,       part.unit, part.turned, column_shift, row_shift};
    std::memcpy(record, &header, sizeof(header));
  }

  Index width_;
  bool reduces_;
  int threads_;
};

}  // namespace shardwright::detail::cuda
