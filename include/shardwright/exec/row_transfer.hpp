// SPDX-License-Identifier: MIT
// Turns a schedule's row transfer into the task that carries it out. Both executors use it.
#pragma once

#include "shardwright/comm/arguments.hpp"

namespace shardwright::detail {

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
  if (items.count == 0 || call.row_bytes == 0) return;
  const auto finder = [&](const IndexedRows& side) {
    const RowArray own = rows_in(schedule, side.buffer, arguments);
    if (side.table == IndexedRows::none)
      return RowFinder{{own.row(items.first / call.group), own.pitch}, nullptr, call.group};
    const bool staged = side.others >= 0;
    return RowFinder{own,
                     call.tables[side.table] + items.first,
                     1,
                     schedule.rank,
                     staged ? rows_in(schedule, side.others, arguments) : RowArray(),
                     staged,
                     side.others != IndexedRows::none ? by_rank : nullptr};
  };
  if (transfer.combine == Combine::copy) {
    perform(MoveRows{items.count, call.row_bytes, finder(transfer.from), finder(transfer.into),
                     call.written_bytes});
  } else if constexpr (!std::is_void_v<typename A::Summed>) {
    using T = typename A::Summed;
    const auto* const weights = static_cast<const Accumulator<T>*>(call.weights);
    perform(SumRows<T>{items.count / call.group, call.group, call.row_bytes / Index{sizeof(T)},
                       finder(transfer.from), weights == nullptr ? nullptr : weights + items.first,
                       finder(transfer.into).own, call.written_bytes});
  }
}

}  // namespace shardwright::detail
