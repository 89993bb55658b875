// SPDX-License-Identifier: MIT
// Moving rows by messages. A token goes to a rank once, however many of its experts are there, and a row
// comes back for each slot, so that its owner sums them in slot order on any mesh. links.hpp has the layout.
#pragma once

#include <algorithm>

#include "shardwright/moe/links.hpp"
#include "shardwright/ops/row_exchange.hpp"

namespace shardwright::detail::moe {

template <class BackendType>
class StagedRows {
 public:
  StagedRows(const BackendType& backend, Options options, const Geometry& geometry)
      : geometry_(geometry),
        row_bytes_(greater(geometry.max_row_bytes, sizeof(double))),
        traffic_(flows * ranks()),
        sent_(ranks()),
        received_(ranks()) {
    size_boxes();
    options.own_workspace = false;
    call_ = std::make_unique<RowCall<BackendType>>(backend, options,
                                                   make_dims(greater(geometry.max_slots, 1) * row_bytes_),
                                                   element_type<std::byte>, false);
    call_->signature.call.reserve(Transfer::signature_bytes);
    const auto lay_out = [&](BumpAllocator allocator) {
      links_.starts = allocator.take<Count>(std::ssize(traffic_));
      for (Count** blocks : {&links_.block_rows, &links_.block_positions})
        *blocks = allocator.take<Count>(geometry.local_experts() * geometry.ranks);
      for (Place** by_slot : {&places_, &links_.token_targets, &links_.slot_ends})
        *by_slot = allocator.take<Place>(geometry.max_slots);
      for (Place** by_row : {&links_.row_tokens, &links_.row_slots})
        *by_row = allocator.take<Place>(geometry.max_rows);
      return allocator.bytes();
    };
    memory_ = backend.allocate(lay_out(BumpAllocator()), 256, false);
    lay_out(BumpAllocator(memory_.data()));
  }

  Place* places() const { return places_; }
  /// In the fixed form it never changes.
  const std::vector<Count>& traffic() const { return traffic_; }

  void lay_out(BumpAllocator& workspace) {
    links_.carriers = workspace.take<Count>(geometry_.max_slots);
    links_.token_turns = workspace.take<Count>(geometry_.max_slots);
    token_counts_ = workspace.take<Count>(geometry_.ranks + 1);
    near_ = workspace.take<std::byte>(near_rows_ * row_bytes_);
    far_ = workspace.take<std::byte>(far_rows_ * row_bytes_);
    staging_ = workspace.take<std::byte>(call_->workspace_bytes);
    links_.near_numbers = reinterpret_cast<Count*>(near_);
    links_.far_numbers = reinterpret_cast<Count*>(far_);
  }

  /// The part that comes before the host sees the summary. Collective.
  template <class Id>
  void link_slots(const Worker<BackendType>& worker, const Tables& at, const Id* ids, Index slots,
                  const TaskScratch& scratch) {
    worker.each(slots, FindCarriers{at, links_});
    Count* const counts = at.fixed ? token_counts_ : at.summary.traffic + Index{tokens_out} * at.ranks;
    const CountSlots<Count> task{links_.carriers,          slots,  at.ranks, counts, links_.token_turns,
                                 token_counts_ + at.ranks, scratch};
    worker.perform(task);
    if (!at.fixed) {
      std::ranges::fill(sent_, sizeof(Count));
      std::ranges::fill(received_, sizeof(Count));
      routing_transfer.describe(call_->signature);
      exchange(worker, reinterpret_cast<std::byte*>(counts),
               reinterpret_cast<std::byte*>(at.summary.traffic + Index{tokens_in} * at.ranks));
    }
    worker.each(at.ranks, MeasureMessages{at, links_});
    worker.each(flows + geometry_.local_experts(), FindStarts{at, links_});
    const LinkSlots<Id> link{at, links_, ids};
    worker.each(slots, link);
  }

  /// The rest. Collective.
  void link_rows(const Worker<BackendType>& worker, const Tables& at, const Summary& on_host, Index rows) {
    if (!at.fixed) std::copy_n(on_host.traffic, traffic_.size(), traffic_.begin());
    send(worker, routing_transfer, near_, slots_out, far_, slots_in);
    worker.each(rows, LinkRows{at, links_});
  }

  void spread(const Worker<BackendType>& worker, const Transfer& transfer) {
    const bool by_token = transfer.group == geometry_.top_k;
    const RowFinder sources{transfer.sources, nullptr, transfer.group};
    move(worker, transfer, transfer.slots, sources,
         boxed(transfer, by_token ? links_.token_targets : links_.slot_ends, near_));
    send(worker, transfer, near_, by_token ? tokens_out : slots_out, far_, by_token ? tokens_in : slots_in);
    move(worker, transfer, transfer.row_count,
         boxed(transfer, by_token ? links_.row_tokens : links_.row_slots, far_), RowFinder{transfer.rows});
  }

  template <class T>
  void collect(const Worker<BackendType>& worker, const Transfer& transfer, const Accumulator<T>* weights) {
    move(worker, transfer, transfer.row_count, RowFinder{transfer.rows},
         boxed(transfer, links_.row_slots, far_));
    send(worker, transfer, far_, slots_in, near_, slots_out);
    const SumRows<T> task{transfer.source_count(),
                          transfer.group,
                          transfer.columns,
                          boxed(transfer, links_.slot_ends, near_),
                          weights,
                          transfer.sources,
                          transfer.source_count() * transfer.bytes()};
    worker.perform(task);
  }

 private:
  static constexpr Transfer routing_transfer{"moe route", element_type<Count>, 1};

  std::size_t ranks() const { return static_cast<std::size_t>(geometry_.ranks); }
  Count& traffic(Flow flow, std::size_t peer) { return traffic_[flow * ranks() + peer]; }

  void size_boxes() {
    for (int rank = 0; rank < geometry_.ranks; ++rank) {
      if (rank == geometry_.me) continue;
      const auto peer = static_cast<std::size_t>(rank);
      near_rows_ += traffic(slots_out, peer) = static_cast<Count>(geometry_.most_slots_to(rank));
      far_rows_ += traffic(slots_in, peer) = static_cast<Count>(geometry_.most_slots_to(geometry_.me));
      traffic(tokens_out, peer) = static_cast<Count>(lesser(traffic(slots_out, peer), geometry_.max_tokens));
      traffic(tokens_in, peer) = static_cast<Count>(lesser(traffic(slots_in, peer), geometry_.max_tokens));
    }
    if (!geometry_.fixed) {
      near_rows_ = lesser(near_rows_, geometry_.max_slots);
      far_rows_ = lesser(far_rows_, geometry_.max_rows);
    }
    if (greater(near_rows_, far_rows_) > INT32_MAX)
      fail<LimitError>({"moe::Config: a rank's messages would have ", greater(near_rows_, far_rows_),
                        " rows, and the limit is 2^31 - 1. Lower the fixed capacity."});
  }

  RowFinder boxed(const Transfer& transfer, const Place* places, std::byte* box) const {
    return {transfer.rows, places, 1, geometry_.me, {box, transfer.bytes()}};
  }

  static void move(const Worker<BackendType>& worker, const Transfer& transfer, Index items,
                   const RowFinder& from, const RowFinder& to) {
    const MoveRows task{items, transfer.bytes(), from, to, items * transfer.bytes()};
    worker.perform(task);
  }

  void send(const Worker<BackendType>& worker, const Transfer& transfer, std::byte* from, Flow out,
            std::byte* to, Flow in) {
    for (std::size_t peer = 0; peer < ranks(); ++peer) {
      sent_[peer] = traffic(out, peer) * transfer.bytes();
      received_[peer] = traffic(in, peer) * transfer.bytes();
    }
    transfer.describe(call_->signature);
    if (ranks() > 1) exchange(worker, from, to);
  }

  void exchange(const Worker<BackendType>& worker, std::byte* from, std::byte* to) {
    const std::span<std::byte> staging(staging_, static_cast<std::size_t>(call_->workspace_bytes));
    call_->template run<Arithmetic<std::byte>>(call_->check_dense(from, sent_, to, received_, staging),
                                               worker.resources());
  }

  const Geometry& geometry_;
  Index row_bytes_;
  std::vector<Count> traffic_;
  std::vector<Index> sent_;
  std::vector<Index> received_;
  Index near_rows_ = 0;
  Index far_rows_ = 0;
  Links links_;
  Place* places_ = nullptr;
  Count* token_counts_ = nullptr;
  std::byte* near_ = nullptr;
  std::byte* far_ = nullptr;
  std::byte* staging_ = nullptr;
  typename BackendType::Memory memory_;
  std::unique_ptr<RowCall<BackendType>> call_;
};

}  // namespace shardwright::detail::moe
