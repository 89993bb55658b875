// SPDX-License-Identifier: MIT
// Paddle's exchange of rows between the order of a rank's slots and the order of its experts. Counts are
// those of `count_by_gate`. Each operation is the other's inverse and backward pass.
#pragma once

#include "shardwright/moe/gate.hpp"
#include "shardwright/ops/row_exchange.hpp"

namespace shardwright::detail::moe {

/// Every rank sees all counts and all buffers' lengths, so all raise the same error or none does.
template <class Device>
class GlobalCounts {
 public:
  std::vector<Index> by_slot;  ///< the rows to each rank, in the order of the slots
  std::vector<Index> by_row;   ///< the rows from each rank
  std::vector<Index> rows;     ///< where each of those lies in the order of the experts

  GlobalCounts(const Device& mesh, const Piece<Device>& piece, const char* name, CountsIn local_count,
               CountsIn global_count, Index slot_room, Index row_room)
      : experts_(local_count.size()), own_(experts_ / mesh.size()), line_(2 * experts_ + 2) {
    Refusal refusal(mesh.backend());
    piece.check("global counts", global_count, dims_of(local_count));
    piece.check_experts(experts_, mesh.size());
    std::vector<Index> line = piece.read_counts("local counts", local_count);
    for (const Index count : piece.read_counts("global counts", global_count)) line.push_back(count);
    line.insert(line.end(), {slot_room, row_room});
    refusal.dismiss();
    all_ = gather_lines(mesh, name, line);
    for (int rank = 0; rank < mesh.size(); ++rank) check(piece, rank);
    lay_out(mesh.rank(), mesh.size());
  }

 private:
  Index at(Index rank, Index word) const { return all_[static_cast<std::size_t>(rank * line_ + word)]; }

  void check(const Piece<Device>& piece, int rank) const {
    for (Index i = 0; i < experts_; ++i)
      if (at(rank, experts_ + i) != at(i / own_, rank * own_ + i % own_))
        piece.template refuse<UsageError>({"rank ", i / own_, " has ", at(i / own_, rank * own_ + i % own_),
                                           " rows for expert ", i % own_, " of rank ", rank,
                                           ", which expects ", at(rank, experts_ + i),
                                           ". Take both counts from count_by_gate."});
    for (const Index side : {0, 1}) {
      const Index room = at(rank, 2 * experts_ + side);
      Index left = room;
      for (Index i = 0; i < experts_ && left >= 0; ++i) left -= at(rank, side * experts_ + i);
      if (left < 0)
        piece.template refuse<ShapeError>({"the ", side == 0 ? "local" : "global", " counts of rank ", rank,
                                           " add up to more than the ", room, " rows of its buffer."});
    }
  }

  void lay_out(int me, int ranks) {
    std::vector<Index> first_row(static_cast<std::size_t>(experts_));
    Index next = 0;
    for (Index expert = 0; expert < own_; ++expert)
      for (Index i = expert; i < experts_; i += own_)
        first_row[static_cast<std::size_t>(i)] = std::exchange(next, next + at(me, experts_ + i));
    by_slot = by_row = std::vector<Index>(static_cast<std::size_t>(ranks));
    for (Index i = 0; i < experts_; ++i) {
      by_slot[static_cast<std::size_t>(i / own_)] += at(me, i);
      by_row[static_cast<std::size_t>(i / own_)] += at(me, experts_ + i);
      for (Index row = 0; row < at(me, experts_ + i); ++row)
        rows.push_back(first_row[static_cast<std::size_t>(i)] + row);
    }
  }

  Index experts_;
  Index own_;
  Index line_;
  std::vector<Index> all_;
};

template <class Device, class T, int DimCount>
void global_exchange(const Device& mesh, bool scatters, View<const T, DimCount> in, CountsIn local_count,
                     CountsIn global_count, View<T, DimCount> out) {
  static_assert(DimCount >= 1, "global_scatter and global_gather need a dimension of rows.");
  is_element<T>();
  const char* const name = scatters ? "global_scatter" : "global_gather";
  const Piece<Device> piece(mesh, name);
  const GlobalCounts<Device> counts(mesh, piece, name, local_count, global_count,
                                    scatters ? in.extent(0) : out.extent(0),
                                    scatters ? out.extent(0) : in.extent(0));
  Refusal refusal(mesh.backend());
  const auto memory = mesh.backend().allocate(std::ssize(counts.rows) * Index{sizeof(Index)}, 16, false);
  auto* const rows = reinterpret_cast<Index*>(memory.data());
  upload_all(mesh.backend(), rows, counts.rows);
  const auto call = std::make_shared<RowCall<typename Device::Backend>>(
      mesh.backend(), with_own_workspace(mesh).options(),
      dims_of(in).with(0, greater(in.extent(0), out.extent(0))), element_type<T>, true);
  call->signature.call = text({name, " of ", to_text(element_type<T>)});
  refusal.dismiss();
  const Arguments arguments =
      call->check(buffer_of(in), scatters ? counts.by_slot : counts.by_row, buffer_of(out),
                  scatters ? counts.by_row : counts.by_slot, std::span<std::byte>(),
                  scatters ? nullptr : rows, scatters ? rows : nullptr);
  call->template start<Arithmetic<T>>(arguments, piece.worker.resources());
  Request<typename Device::Backend, Arithmetic<T>>(call).wait();
}

}  // namespace shardwright::detail::moe

namespace shardwright::moe {

/// From rows ordered by global expert to rows ordered by local expert, then sender. Rows of `out` past those
/// are left alone. Collective, and complete on return.
/// @throws UsageError, ShapeError on every rank if any rank's counts disagree with another's or with its
/// buffers.
template <class Device, class T, int Dims>
void global_scatter(const Device& mesh, detail::Input<T, Dims> in, View<const std::int64_t, 1> local_count,
                    View<const std::int64_t, 1> global_count, View<T, Dims> out) {
  detail::moe::global_exchange(mesh, true, in, local_count, global_count, out);
}

/// The way back, with the same counts.
template <class Device, class T, int Dims>
void global_gather(const Device& mesh, detail::Input<T, Dims> in, View<const std::int64_t, 1> local_count,
                   View<const std::int64_t, 1> global_count, View<T, Dims> out) {
  detail::moe::global_exchange(mesh, false, in, local_count, global_count, out);
}

}  // namespace shardwright::moe
