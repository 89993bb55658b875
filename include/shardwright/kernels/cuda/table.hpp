// SPDX-License-Identifier: MIT
// Jobs in the form that the GPU kernels read. A table travels as a kernel's argument, so a launch needs no
// device memory and can be captured in a graph.
#pragma once

#include <cstring>

#include <bit>

#include "shardwright/core/job.hpp"

namespace shardwright::detail::cuda {

/// A thread issues so many loads before it uses one.
inline constexpr int items_in_flight = 4;
/// A tile is what a block does after finding its record. In a large batch each thread has up to so many turns
/// of those items in it, and in a small one fewer, so that there are tiles for all multiprocessors.
inline constexpr int most_turns = 4;
/// So many threads share a segment of a row; see Segment.
inline constexpr int segment_threads = 8;
/// A kernel counts along a row in 32 bits, so longer rows are cut.
inline constexpr Index longest_row_bytes = Index{1} << 30;

/// A turn of a transposition. Its columns are neighbours in the target, and its rows in the source.
inline constexpr int transposed_tile_bytes = 16 << 10;
SHARDWRIGHT_HOST_DEVICE constexpr int transposed_columns(Index width) { return width == 1 ? 128 : 64; }
SHARDWRIGHT_HOST_DEVICE constexpr int transposed_rows(Index width) {
  return static_cast<int>(transposed_tile_bytes / width / transposed_columns(width));
}

/// A dense row, and the threads that share it.
struct SegmentedRow {
  unsigned elements = 0;
  unsigned threads = 0;
  bool aligned = false;  ///< it is whole vectors, in every operand

  /// A vector has `lanes` elements.
  static SegmentedRow of(Index elements, Index lanes, bool aligned) {
    const Index body = aligned ? elements : greater(elements - lanes, 1);
    const Index segments = ceil_div(body, lanes * items_in_flight * segment_threads);
    return {static_cast<unsigned>(elements), static_cast<unsigned>(segments * segment_threads), aligned};
  }
};

enum class JobKind { copy, transpose, reduce };

/// What loop 0 of a record counts.
enum class Columns {
  elements,  ///< or, in a copy, the widest units that the alignment allows
  vectors,   ///< in a transposition: elements, in rows that begin on a vector
  segments,  ///< elements of a misaligned row
};

/// A job's record is these words, then its extents, and then for each operand its address and its strides.
/// For a converting kernel its Conversion follows. A plane is its two innermost loops.
struct Record {
  Index tile_end;  ///< the first tile of the next record
  Index plane_tiles;
  int next;  ///< the first word of the next record
  Combine combine;
  int divisor, sources, targets, depth;
  Columns counts;
  int unit_bytes, turns;
  /// The places along a row that threads take, or a transposition's tiles. A number below 2^31 is divided by
  /// it with a product and a shift.
  unsigned places, reciprocal, shift;
};
inline constexpr int record_words = sizeof(Record) / sizeof(Index);
inline constexpr int conversion_words = sizeof(Conversion) / sizeof(Index);

/// Kernel arguments cost by their size, so most launches use the small table.
inline constexpr int small_table_words = 250;
inline constexpr int large_table_words = 4000;

template <int Words>
struct Table {
  Index tiles;
  Index word[Words];
};

/// The widest unit, up to 16 bytes, that divides an operand's address and its strides but that of one loop.
inline Index alignment_of(const Job& job, const Operand& operand, int but_loop = -1) {
  Index bits = address_of(operand.data) | 16;
  for (int loop = 0; loop < job.depth; ++loop) bits |= loop == but_loop ? 0 : operand.stride[loop];
  return bits & -bits;
}

/// Whether each element has the same place in a vector in both.
inline bool are_aligned_alike(const Job& job, const Operand& one, const Operand& other) {
  Index bits = address_of(one.data) ^ address_of(other.data);
  for (int loop = 0; loop < job.depth; ++loop) bits |= one.stride[loop] ^ other.stride[loop];
  return bits % 16 == 0;
}

inline JobKind kind_of(const Job& job, const Operand* operands) {
  if (job.combine != Combine::copy) return job.combine == Combine::zero ? JobKind::copy : JobKind::reduce;
  bool transposes =
      job.width <= 8 && lesser(job.extent[0], job.extent[1]) >= 16 && operands[0].stride[0] != job.width;
  for (int i = 0; i <= job.targets; ++i)
    transposes = transposes && operands[i].stride[i == 0 ? 1 : 0] == job.width &&
                 alignment_of(job, operands[i]) == job.width;
  return transposes ? JobKind::transpose : JobKind::copy;
}

/// Chooses the accesses that suit jobs of one kind, and writes their records.
class TableWriter {
 public:
  Table<large_table_words> table;
  int used = 0;

  /// `conversion_lanes` are the elements in a vector of a converting kernel, and 0 for any other.
  TableWriter(JobKind kind, Index conversion_lanes, int threads, int turns)
      : kind_(kind), conversion_lanes_(conversion_lanes), threads_(threads), turns_(turns) {
    table.tiles = 0;
  }

  bool has_room_for(const Job& job) const {
    const Index depth = job.depth + (kind_ == JobKind::copy ? 1 : 0);
    return used + record_words + (conversion_lanes_ > 0 ? conversion_words : 0) + depth +
               (job.sources + job.targets) * (1 + depth) <=
           large_table_words;
  }
  void clear() { table.tiles = used = 0; }

  /// As much of the job's rows, from element `first` on, as a record takes. Returns where that ends.
  Index add(const Job& job, const Operand* operands, Index first) {
    const Index count = lesser(job.extent[0] - first, greater(longest_row_bytes / job.width, 1));
    const Form form = kind_ == JobKind::transpose ? transposition(job, operands, count)
                      : kind_ == JobKind::copy    ? copy(job, operands, first, count)
                                                  : reduction(job, operands, count);
    write(job, operands, first, count, form);
    return first + count;
  }

 private:
  /// Shorter misaligned rows would leave most threads of a segment idle.
  static constexpr Index least_units_for_segments = 64;

  struct Form {
    Columns counts;
    Index unit_bytes;
    Index extent;                  // of loop 0
    Index lanes = 1;               // the elements of a segment's vectors
    bool dense_copy = false;       // loop 0 counts units of the rows' bytes
    bool splits_elements = false;  // a new loop 0 counts the units of one element
  };

  static Form transposition(const Job& job, const Operand* operands, Index count) {
    bool aligned = true;
    for (int i = 0; i <= job.targets; ++i)
      aligned = aligned && alignment_of(job, operands[i], i == 0 ? 1 : 0) == 16;
    return {aligned ? Columns::vectors : Columns::elements, job.width, count};
  }

  static Form copy(const Job& job, const Operand* operands, Index first, Index count) {
    const std::span<const Operand> all(operands, static_cast<std::size_t>(job.sources + job.targets));
    bool dense = true;
    for (const Operand& operand : all) dense = dense && operand.stride[0] == job.width;
    const Index bytes = dense ? count * job.width : job.width;
    Index bits = bytes | first * job.width;
    for (const Operand& operand : all) bits |= alignment_of(job, operand, dense ? 0 : -1);
    const Index unit = bits & -bits;
    if (dense && unit < 16 && bytes >= least_units_for_segments * unit)
      return {Columns::segments, 1, bytes, 16, true};
    return {Columns::elements,      unit, bytes == unit && !dense ? count : bytes / unit, 1, dense,
            !dense && bytes != unit};
  }

  Form reduction(const Job& job, const Operand* operands, Index count) const {
    const Index lanes = conversion_lanes_ > 0 ? conversion_lanes_ : 16 / job.width;
    bool dense = lanes > 1;
    bool aligned = count % lanes == 0;
    for (int i = 0; i < job.sources + job.targets; ++i) {
      const Index width =
          conversion_lanes_ > 0 && i < job.sources ? width_of(job.conversion.from) : job.width;
      dense = dense && operands[i].stride[0] == width && alignment_of(job, operands[i]) == width;
      aligned = aligned && alignment_of(job, operands[i], 0) >= lanes * width;
    }
    if (dense && aligned) return {Columns::vectors, job.width, count / lanes};
    bool shifts = dense && count >= least_units_for_segments;
    for (int i = 1; i < job.targets; ++i)
      shifts = shifts && are_aligned_alike(job, operands[job.sources], operands[job.sources + i]);
    return {shifts ? Columns::segments : Columns::elements, job.width, count, shifts ? lanes : 1};
  }

  void write(const Job& job, const Operand* operands, Index first, Index count, const Form& form) {
    const int extra = form.splits_elements ? 1 : 0;
    const int depth = job.depth + extra;
    Index* const record = table.word + used;
    Index* const extent = record + record_words;
    for (int loop = 0; loop < job.depth; ++loop) extent[loop + extra] = loop == 0 ? count : job.extent[loop];
    extent[0] = form.extent;
    Index* next = extent + depth;
    for (const Operand& operand : std::span(operands, operands + job.sources + job.targets)) {
      *next++ = address_of(operand.data) + first * operand.stride[0];
      for (int loop = 0; loop < job.depth; ++loop) next[loop + extra] = operand.stride[loop];
      if (form.dense_copy || form.splits_elements) next[0] = form.unit_bytes;
      next += depth;
    }
    if (conversion_lanes_ > 0)
      std::memcpy(std::exchange(next, next + conversion_words), &job.conversion, sizeof(Conversion));
    used = static_cast<int>(next - table.word);

    const bool segments = form.counts == Columns::segments;
    Index places = segments ? SegmentedRow::of(extent[0], form.lanes, false).threads : extent[0];
    Index plane_tiles = ceil_div(places * extent[1], threads_ * turns_ * (segments ? 1 : items_in_flight));
    if (kind_ == JobKind::transpose) {
      places = ceil_div(extent[0], Index{transposed_columns(job.width)} * turns_);
      plane_tiles = places * ceil_div(extent[1], transposed_rows(job.width));
    }
    Index tiles = plane_tiles;
    for (int loop = 2; loop < depth; ++loop) tiles *= extent[loop];
    table.tiles += tiles;
    const auto shift = 31 + static_cast<unsigned>(std::bit_width(static_cast<unsigned>(places - 1)));
    const Record header{table.tiles,
                        plane_tiles,
                        used,
                        job.combine,
                        job.divisor,
                        job.sources,
                        job.targets,
                        depth,
                        form.counts,
                        static_cast<int>(form.unit_bytes),
                        turns_,
                        static_cast<unsigned>(places),
                        static_cast<unsigned>(ceil_div(Index{1} << shift, places)),
                        shift};
    std::memcpy(record, &header, sizeof(header));
  }

  JobKind kind_;
  Index conversion_lanes_;
  Index threads_;
  int turns_;
};

}  // namespace shardwright::detail::cuda
