// SPDX-License-Identifier: MIT
// Moving rows between ranks that share memory. Tokens are pushed straight to their rows, and sums read the
// rows where they lie. If the caller's rows are private, tokens and rows pass through a small shared ring, a
// chunk of tokens at a time: while ranks fill one half of it, they empty the other.
#pragma once

#include <algorithm>

#include "shardwright/moe/routing.hpp"

namespace shardwright::detail::moe {

template <class BackendType>
concept CanReach =
    requires(typename BackendType::Execution execution, Signature signature, Arguments arguments,
             void (*visit)(const Arguments* const*)) { execution.reach(signature, arguments, visit); };

template <class BackendType>
concept AlwaysReaches = BackendType::one_address_space;

template <class BackendType>
class ReachedRows {
  using Peers = const Arguments* const*;

 public:
  ReachedRows(const BackendType& backend, const Options& options, const Geometry& geometry)
      : call_(backend, options, {"prepare_router (" + geometry.description() + ")", {}},
              no_rounds(geometry.me, nullptr), {}),
        me_(geometry.me),
        config_digest_(digest_of(geometry.description())),
        all_(static_cast<std::size_t>(geometry.ranks)),
        places_bytes_(round_up(geometry.max_slots * Index{sizeof(Place)} + 1, 256)),
        half_bytes_(AlwaysReaches<BackendType>
                        ? 0
                        : round_up(greater(chunk_bytes, geometry.top_k * geometry.max_row_bytes), 256)),
        block_(backend.allocate(places_bytes_ + 2 * half_bytes_, 256, false)) {
    call_.signature.call.reserve(Transfer::signature_bytes);
    next_.call.reserve(Transfer::signature_bytes);
    reload();
  }

  /// Collective: whether the ranks can reach one another's rings, and the router's own `numbers`.
  bool works(std::byte* numbers, Index bytes) {
    if constexpr (AlwaysReaches<BackendType>) return true;
    const Transfer probe{"", {}, bytes, {}, 0, 1, {numbers}, 1};
    return reach_block([](Peers) {}) && reach_rows(probe, [](const RowFinder&) {});
  }

  /// Peers read them too.
  Place* places() const { return reinterpret_cast<Place*>(block_.data()); }

  void spread(const Worker<BackendType>& worker, const Transfer& transfer, const Summary& summary) {
    call_.execution.set_timeout(worker.timeout);
    const Index written = name_call(transfer, summary) * transfer.bytes();
    const auto push = [&](RowArray sources, Index slots, const RowFinder& to) {
      const MoveRows task{slots, transfer.bytes(), {sources, nullptr, transfer.group}, to, written};
      worker.perform(task);
    };
    if (reach_rows(transfer, [&](const RowFinder& rows) { push(transfer.sources, transfer.slots, rows); }))
      return;

    const auto fill = [&](Peers peers, const Chunk& chunk) {
      const MoveRows task{chunk.sources(me_),
                          transfer.bytes(),
                          {from_row(transfer.sources, chunk.first)},
                          {ring(peers, me_, chunk)}};
      worker.perform(task);
      push(task.from.own, task.items * transfer.group, own_rows(peers, me_, chunk));
    };
    relay(transfer, summary, transfer.bytes() * greater(transfer.group / 2, 1), fill,
          [&](Peers peers, const Chunk& chunk) {
            for (int peer = 0; peer < ranks(); ++peer)
              if (peer != me_)
                push(ring(peers, peer, chunk), chunk.sources(peer) * transfer.group,
                     own_rows(peers, peer, chunk));
          });
  }

  template <class T>
  void collect(const Worker<BackendType>& worker, const Transfer& transfer, const Summary& summary,
               const Accumulator<T>* weights) {
    call_.execution.set_timeout(worker.timeout);
    name_call(transfer, summary);
    const auto sum = [&](Index first, Index count, const RowFinder& from) {
      const SumRows<T> task{count,
                            transfer.group,
                            transfer.columns,
                            from,
                            weights == nullptr ? nullptr : weights + first * transfer.group,
                            from_row(transfer.sources, first),
                            transfer.source_count() * transfer.bytes()};
      worker.perform(task);
    };
    if (reach_rows(transfer, [&](const RowFinder& rows) { sum(0, transfer.source_count(), rows); })) return;

    const auto fill = [&](Peers peers, const Chunk& chunk) {
      for (int peer = 0; peer < ranks(); ++peer) {
        const MoveRows task{chunk.sources(peer) * transfer.group,
                            transfer.bytes(),
                            own_rows(peers, peer, chunk),
                            {ring(peers, peer, chunk)}};
        if (peer != me_) worker.perform(task);
      }
    };
    relay(transfer, summary, transfer.bytes() * transfer.group, fill, [&](Peers peers, const Chunk& chunk) {
      RowFinder from = own_rows(peers, me_, chunk);
      from.other = ring(peers, me_, chunk);
      from.other_by_item = true;
      if (chunk.sources(me_) > 0) sum(chunk.first, chunk.sources(me_), from);
    });
  }

 private:
  static constexpr Index chunk_bytes = 512 << 10;

  /// A range of every rank's tokens.
  struct Chunk {
    const Transfer& transfer;
    const Summary& summary;
    Index first;
    Index most;
    Index half;

    Index sources(int rank) const { return greater(lesser(summary.tokens[rank] - first, most), 0); }
  };

  static Schedule no_rounds(int rank, Arena* arena) {
    return {{rank, make_dims(0, 0), make_dims(0, 0)}, arena};
  }
  static RowArray from_row(const RowArray& rows, Index first) {
    return {rows.data == nullptr ? nullptr : rows.row(first), rows.pitch};
  }
  static Buffer as_bytes(const RowArray& rows, Index count, Index bytes) {
    return {rows.data, make_dims(count, bytes), make_dims(rows.pitch, 1)};
  }
  int ranks() const { return static_cast<int>(all_.size()); }

  void reload() {
    call_.execution.unload();
    call_.schedule = {};
    call_.arena.reset();
    call_.schedule = no_rounds(me_, &call_.arena);
    call_.execution.load(call_.schedule);
  }

  /// The name tells routings of different sizes apart, so that ranks that mix up two routers write no stray
  /// row. Returns a rank's mean number of rows.
  Index name_call(const Transfer& transfer, const Summary& summary) {
    auto routing = static_cast<std::uint32_t>(config_digest_);
    Index rows = 0;
    for (int rank = 0; rank < ranks(); ++rank) {
      for (const Count size : {summary.rows[rank], summary.tokens[rank]})
        routing = (routing ^ routing >> 15 ^ static_cast<std::uint32_t>(size)) * 0x9e3779b1U;
      rows += summary.rows[rank];
    }
    transfer.describe(next_);
    next_.call += " on routing ";
    Word(routing).append_to(next_.call);
    if (!(next_ == call_.signature)) {
      call_.signature = next_;
      reload();
    }
    return rows / ranks();
  }

  template <class Visit>
  bool reach_rows(const Transfer& transfer, const Visit& visit) {
    const Arguments arguments{{as_bytes(transfer.sources, transfer.source_count(), transfer.bytes()),
                               as_bytes(transfer.rows, transfer.row_count, transfer.bytes())}};
    return call_.execution.reach(call_.signature, arguments, [&](Peers peers) {
      for (std::size_t rank = 0; rank < all_.size(); ++rank)
        all_[rank] = {peers[rank]->buffer[output_buffer].data, peers[rank]->buffer[output_buffer].strides[0]};
      RowFinder rows{{}, places()};
      rows.all = all_.data();
      visit(rows);
    });
  }

  template <class Visit>
  bool reach_block(const Visit& visit) {
    const Arguments arguments{
        {as_bytes({}, 0, 0), as_bytes({block_.data()}, 1, places_bytes_ + 2 * half_bytes_)}};
    return call_.execution.reach(call_.signature, arguments, visit);
  }

  RowArray ring(Peers peers, int rank, const Chunk& chunk) const {
    return {peers[rank]->buffer[output_buffer].data + places_bytes_ + chunk.half * half_bytes_,
            chunk.transfer.bytes()};
  }

  /// Those of `sender`'s slots in the chunk that have a row here.
  RowFinder own_rows(Peers peers, int sender, const Chunk& chunk) const {
    const auto* const theirs = reinterpret_cast<const Place*>(peers[sender]->buffer[output_buffer].data);
    return {chunk.transfer.rows, theirs + chunk.first * chunk.transfer.group, 1, me_};
  }

  /// Only tokens come this way: the router's own arrays, which have a row for each slot, can be reached.
  template <class Fill, class Empty>
  void relay(const Transfer& transfer, const Summary& summary, Index bytes_a_token, const Fill& fill,
             const Empty& empty) {
    if constexpr (!AlwaysReaches<BackendType>) {
      const Index most = half_bytes_ / greater(bytes_a_token, 1);
      const Index chunks = ceil_div(*std::max_element(summary.tokens, summary.tokens + ranks()), most);
      const auto chunk = [&](Index number) {
        return Chunk{transfer, summary, number * most, most, number % 2};
      };
      for (Index number = 0; number <= chunks; ++number) {
        reach_block([&](Peers peers) {
          if (number > 0) empty(peers, chunk(number - 1));
          if (number < chunks) fill(peers, chunk(number));
        });
      }
    }
  }

  Call<BackendType> call_;
  Signature next_;
  int me_;
  std::uint64_t config_digest_;
  std::vector<RowArray> all_;
  Index places_bytes_;
  Index half_bytes_;
  typename BackendType::Memory block_;
};

}  // namespace shardwright::detail::moe
