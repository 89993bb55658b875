// SPDX-License-Identifier: MIT
// What an executor is given for one call, and how a schedule's regions become addresses in it.
#pragma once

#include "shardwright/core/job.hpp"
#include "shardwright/core/row_tasks.hpp"

namespace shardwright::detail {

/// For a schedule with row transfers. Its buffers have rows of bytes.
struct RowArguments {
  Index row_bytes = 0;
  int group = 1;  ///< the items that share a row where there is no table
  const Place* tables[4] = {};
  const void* weights = nullptr;  ///< by item; if null, all are 1
  Index written_bytes = 0;        ///< by a rank in the whole call, roughly
  int repeats = 1;                ///< messages go in so many turns, each with `range_count` ranges
  int range_count = 0;
};

/// One rank's memory for one call. The arrays are in host memory, and stay as they are until it is complete.
struct Arguments {
  const Buffer* buffers = nullptr;
  std::byte* workspace = nullptr;
  const RowRange* ranges = nullptr;
  const RowArguments* rows = nullptr;
  std::uint64_t version = 0;  ///< changes whenever anything here does, or the schedule or the signature
  std::uintptr_t shift = 0;   ///< for another process's arguments: what to add to their addresses

  template <class T>
  T* address(T* data) const {
    return reinterpret_cast<T*>(reinterpret_cast<std::uintptr_t>(data) + shift);
  }
  int repeats() const { return rows == nullptr ? 1 : rows->repeats; }
};

/// A region's box in a call that has `arguments`.
[[gnu::noinline]] inline Box box_in(const Schedule& schedule, const Region& region,
                                    const Arguments& arguments) {
  Box box = schedule.box(region);
  if (region.range < 0) return box;
  box.at[0] = interval(arguments.ranges[region.range].first, arguments.ranges[region.range].count);
  if (arguments.rows != nullptr) box.at[1] = interval(0, arguments.rows->row_bytes);
  return box;
}

inline Buffer buffer_in(const Schedule& schedule, int number, const Arguments& arguments) {
  const BufferSpec& spec = schedule.buffers[number];
  Buffer buffer{arguments.workspace, spec.extents, {}};
  if (spec.role != BufferRole::scratch) {
    buffer = arguments.buffers[number];
  } else {
    if (arguments.rows != nullptr) buffer.extents[1] = arguments.rows->row_bytes;
    buffer.data += spec.offset * spec.type.bytes;
    buffer.strides = buffer.extents.dense_strides();
  }
  buffer.data = arguments.address(buffer.data);
  return buffer;
}

/// `box` is a part of the region's.
[[gnu::noinline]] inline Operand operand_in(const Schedule& schedule, const Region& region, const Box& box,
                                            const Arguments& arguments) {
  return operand_of(buffer_in(schedule, region.buffer, arguments), box, schedule.type_of(region).bytes);
}

inline Operand operand_in(const Schedule& schedule, const Region& region, const Arguments& arguments) {
  return operand_in(schedule, region, box_in(schedule, region, arguments), arguments);
}

/// The loops of a transfer over `box`, from elements of one type to those of another.
[[gnu::noinline]] inline Job job_between(const Box& box, const ElementType& from, const ElementType& to,
                                         Combine combine = Combine::copy, int divisor = 1) {
  return job_of(box, to.bytes, combine == Combine::copy && from != to ? Combine::convert : combine, divisor);
}

}  // namespace shardwright::detail
