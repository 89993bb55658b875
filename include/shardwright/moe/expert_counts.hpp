// SPDX-License-Identifier: MIT
// The first half of every routing: each rank counts its slots by expert, and all ranks learn all counts.
#pragma once

#include "shardwright/moe/tasks.hpp"
#include "shardwright/ops/line_gather.hpp"

namespace shardwright::detail::moe {

template <class Id>
constexpr bool is_id() {
  constexpr bool valid = std::signed_integral<Id> && (sizeof(Id) == 4 || sizeof(Id) == 8);
  static_assert(valid, "expert ids are signed integers of 32 or 64 bits, with -1 for a dropped slot.");
  return valid;
}

/// One line for each rank: its count for each expert, and then these words.
struct CountTable {
  enum Word { tokens, room, bad_slot, bad_id_low, bad_id_high, words };

  Count* data = nullptr;
  Count experts = 0;

  SHARDWRIGHT_HOST_DEVICE Index line_words() const { return Index{experts} + words; }
  SHARDWRIGHT_HOST_DEVICE Count* line(Index rank) const { return data + rank * line_words(); }
  SHARDWRIGHT_HOST_DEVICE Count& word(Index rank, Word which) const { return line(rank)[experts + which]; }

  static constexpr const char* bad_id_message =
      "slot {} of rank {} has the expert id {}, but ids are from 0 to {}, or -1 for a dropped slot.";

  SHARDWRIGHT_HOST_DEVICE void report_bad_id(Index rank, Fault* fault, const char* message) const {
    if (word(rank, bad_slot) == no_bad_slot) return;
    const Index id = Index{word(rank, bad_id_high)} * (Index{1} << 32) +
                     static_cast<std::uint32_t>(word(rank, bad_id_low));
    report(fault, message, word(rank, bad_slot), rank, id, experts - 1);
  }
};

template <class Id>
struct FinishLine {
  CountTable table;
  const Id* ids;
  int me;
  Count tokens;
  Count room;

  SHARDWRIGHT_HOST_DEVICE void operator()(Index, Fault*) const {
    const Count bad = table.word(me, CountTable::bad_slot);
    const Index id = bad == no_bad_slot ? 0 : ids[bad];
    table.word(me, CountTable::tokens) = tokens;
    table.word(me, CountTable::room) = room;
    table.word(me, CountTable::bad_id_low) = static_cast<Count>(id);
    table.word(me, CountTable::bad_id_high) = static_cast<Count>(id >> 32);
  }
};

/// A bad id travels with the counts, so that every rank can raise the same error and none is left waiting.
template <class Device>
class ExpertCounts {
 public:
  CountTable table;
  Count* turns = nullptr;  ///< each slot's place among this rank's slots for its expert; -1 if it has none
  Progress* progress = nullptr;

  /// `name` is what the ranks compare.
  ExpertCounts(const Device& mesh, const Signature& name, Count experts, Index max_slots)
      : table{nullptr, experts}, me_(mesh.rank()), gather_(mesh, name, table.line_words()) {
    const auto lay_out = [&](BumpAllocator allocator) {
      table.data = allocator.take<Count>(table.line_words() * mesh.size());
      progress = allocator.take<Progress>(1);
      turns = allocator.take<Count>(max_slots);
      return allocator.bytes();
    };
    memory_ = mesh.backend().allocate(lay_out(BumpAllocator()), 256, Device::Backend::stream_ordered);
    lay_out(BumpAllocator(memory_.data()));
  }

  /// This rank's line, after the `earlier` tasks. If it `shares`, it is collective, and gets every rank's.
  template <class Id>
  void count(const Worker<typename Device::Backend>& worker, bool shares, const Id* ids, Index slots,
             std::byte* scratch, Index tokens, Index room, const auto&... earlier) {
    Count* const bad_slot = &table.word(me_, CountTable::bad_slot);
    const FinishLine<Id> finish{table, ids, me_, static_cast<Count>(tokens), static_cast<Count>(room)};
    gather_(worker, shares, table.data, progress, earlier...,
            CountSlots<Id>{ids, slots, table.experts, table.line(me_), turns, bad_slot, scratch},
            EachItem{1, finish});
  }

  /// After a `count` that did not share, on a host.
  auto start_sharing(const Worker<typename Device::Backend>& worker) {
    return gather_.start(worker, table.data);
  }

 private:
  int me_;
  typename Device::Backend::Memory memory_;
  FusedLineGather<Count, Device> gather_;
};

}  // namespace shardwright::detail::moe
