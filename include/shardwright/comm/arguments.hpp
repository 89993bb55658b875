// SPDX-License-Identifier: MIT
// What an executor is given for one call, and how a schedule's transfers become jobs and tasks in it.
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
  PaddingRows padding = {};  ///< of the output, for a fused transfer that copies
  RowArray added = {};       ///< see SumRows
};

/// One rank's memory for one call. The arrays are in host memory, and stay as they are until it is complete.
struct Arguments {
  const Buffer* buffers = nullptr;
  std::byte* workspace = nullptr;
  const RowRange* ranges = nullptr;
  const RowArguments* rows = nullptr;
  std::uint64_t version = 0;  ///< changes whenever anything here does, or the schedule or the signature
  Index shift = 0;            ///< for another process's arguments: what to add to their addresses
  /// For peer kernels: the extents of every rank's buffers, by rank. If null, they differ from this rank's in
  /// their first dimension at most.
  const Dims* all_extents = nullptr;
  Index workspace_bytes = 0;  ///< that the call uses; the direct executor fills it in for the rank's peers

  template <class T>
  T* address(T* data) const {
    return reinterpret_cast<T*>(address_of(data) + shift);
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
  if (buffer.table != nullptr) buffer.table = arguments.address(buffer.table);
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

/// The loops of a transfer over `box`, from elements of one type to those of another. A reduction is that of
/// the `round`.
[[gnu::noinline]] inline Job job_between(const Box& box, const ElementType& from, const ElementType& to,
                                         Combine combine = Combine::copy, const Round* round = nullptr) {
  Job job = job_of(box, to.bytes, combine == Combine::copy && from != to ? Combine::convert : combine);
  if (round != nullptr && combine != Combine::copy) {
    job.divisor = round->divisor;
    job.conversion = round->conversion;
  }
  job.conversion.from = format_of(from);
  job.conversion.to = format_of(to);
  return job;
}

inline RowArray rows_in(const Schedule& schedule, int buffer, const Arguments& arguments) {
  const Buffer rows = buffer_in(schedule, buffer, arguments);
  return {rows.data, rows.strides[0]};
}

/// The side whose table names other ranks.
inline const IndexedRows& remote_side(const RowTransfer& transfer) {
  return transfer.into.others != IndexedRows::none ? transfer.into : transfer.from;
}

/// `A` is a RowArithmetic. If `by_rank` is set, it says where the remote side has each rank's rows.
template <class A, class Perform>
void run_row_transfer(const Schedule& schedule, int number, const Arguments& arguments,
                      const RowArray* by_rank, const Perform& perform) {
  const RowTransfer& transfer = schedule.row_transfers[number];
  const RowArguments& call = *arguments.rows;
  const RowRange items = arguments.ranges[transfer.range];
  if (items.count + call.padding.count == 0 || call.row_bytes == 0) return;
  const auto finder = [&](const IndexedRows& side) {
    const RowArray own = rows_in(schedule, side.buffer, arguments);
    if (side.table == IndexedRows::none)
      return RowFinder{{own.row(items.first / call.group), own.pitch}, nullptr, call.group};
    RowFinder found{own, call.tables[side.table] + items.first, 1, schedule.rank};
    found.staged = side.others >= 0;
    if (found.staged) found.other = rows_in(schedule, side.others, arguments);
    if (found.staged) found.group = call.group;
    if (side.others != IndexedRows::none) found.all = by_rank;
    return found;
  };
  if (transfer.combine == Combine::copy) {
    perform(MoveRows{items.count, call.row_bytes, finder(transfer.from), finder(transfer.into),
                     call.written_bytes, call.padding});
  } else if constexpr (!std::is_void_v<typename A::Summed>) {
    using T = typename A::Summed;
    const auto* const weights = static_cast<const Accumulator<T>*>(call.weights);
    perform(SumRows<T>{
        items.count / call.group,
        call.group,
        call.row_bytes / Index{sizeof(T)},
        finder(transfer.from),
        weights == nullptr ? nullptr : weights + items.first,
        finder(transfer.into).own,
        call.written_bytes,
        {call.added.data == nullptr ? nullptr : call.added.row(items.first / call.group), call.added.pitch}});
  }
}

}  // namespace shardwright::detail
