// SPDX-License-Identifier: MIT
// Where a call's buffers are. Hosts do not meet, so each takes every peer's buffer to be row-major, aligned
// to 16, and in a region. A rank whose own is otherwise puts a copy in its staging area, and peers need not
// know.
#pragma once

#include "shardwright/backend/peer/node.cuh"
#include "shardwright/exec/direct/binding.hpp"

namespace shardwright::detail::peer {

class CallBuffers {
 public:
  /// Allocates only the first time: a call's schedules all have as many buffers.
  void load(const Schedule& schedule, const DirectBinding& binding, int ranks) {
    schedule_ = &schedule;
    workspace_bytes_ = binding.workspace_bytes();
    count_ = static_cast<int>(std::ranges::count_if(
        schedule.buffers, [](const BufferSpec& spec) { return spec.role != BufferRole::scratch; }));
    if (arguments_.empty()) allocate(ranks);
    for (Use& use : uses_) use = {};
    if (!schedule.local)
      binding.for_exposed(
          [&](int buffer) { uses_[buffer < count_ ? buffer : workspace()].is_exposed = true; });
    for (int round = 0; round < schedule.rounds(); ++round)
      for (const Receive& receive : schedule.receives(round))
        if (receive.into.buffer < count_ && receive.into.range < 0 &&
            !schedule.all_rounds[round].conversion.accumulates)
          uses_[receive.into.buffer].written += receive.elements;
  }

  /// If so, the handshake tells only of the staging area, at whose start peers then list their buffers.
  bool has_directory() const { return entries() > posted_buffers; }
  /// As a handshake names them: the buffers, and last the workspace.
  std::span<const Index> handles() const { return handles_.all(); }
  /// For DirectBinding.
  const Arguments* const* by_rank() const { return by_rank_.begin(); }
  const Arguments& own() const { return arguments_[schedule_->rank]; }
  Batch copies_in() { return copies_in_.batch(0, copies_in_.size()); }
  Batch copies_out() { return copies_out_.batch(0, copies_out_.size()); }

  /// Returns the bytes of staging that it needs. If the node has fewer, it is not bound.
  Index bind(const Arguments& given, const Node& node, unsigned members) {
    const int me = schedule_->rank;
    for (int rank = 0; rank < arguments_.size(); ++rank) describe(rank, given);
    Buffer* const own = &buffers_[me * count_];
    std::copy_n(given.buffers, count_, own);
    arguments_[me] = given;
    arguments_[me].buffers = own;
    copies_in_.clear();
    copies_out_.clear();

    Index staged =
        has_directory() ? round_up(Index{arguments_.size()} * entries() * Index{sizeof(Index)}, 256) : 0;
    for (int entry = 0; entry < entries(); ++entry) {
      const bool is_workspace = entry == workspace();
      const Index bytes = is_workspace     ? workspace_bytes_
                          : entry < count_ ? own[entry].extents.product() * width(entry)
                                           : 0;
      handles_[entry] = 0;
      if (!uses_[entry].is_exposed || bytes == 0) continue;
      std::byte* const data = is_workspace ? given.workspace : own[entry].data;
      handles_[entry] = is_workspace || is_plain(own[entry]) ? node.regions.find(data, bytes, members) : -1;
      if (handles_[entry] >= 0) continue;
      std::byte* const copy = node.staging.data() + lesser(staged, std::ssize(node.staging));
      staged = lesser(staged + round_up(bytes, 256), max_elements / 2);
      handles_[entry] = node.regions.find(copy, 0, members);
      is_workspace ? void(arguments_[me].workspace = copy) : stage(entry, own[entry], copy);
    }
    return staged;
  }

  /// Of an exchange whose calls state their rows. @pre It is bound.
  cuda::AllRowCounts row_counts() const {
    const Index row_bytes = own().buffers[input_buffer].extents.with(0, 1).product() * width(input_buffer);
    cuda::AllRowCounts counts;
    for (const Send& send : schedule_->all_sends) {
      const RowRange& sent = own().ranges[send.from.range];
      counts.of[send.peer].shift = (sent.first - assumed_rows.first) * row_bytes;
      counts.of[send.peer].sent = sent.count;
    }
    for (const Receive& receive : schedule_->all_receives)
      counts.of[schedule_->sources(receive)[0].peer].expected = own().ranges[receive.into.range].count;
    return counts;
  }

 private:
  /// Where a peer's rows for this rank are taken to begin. It shifts the address that it posts to make that
  /// true. No row is worse aligned than row 1.
  static constexpr RowRange assumed_rows{1, 0};

  struct Use {
    bool is_exposed = false;
    Index written = 0;  // elements, without being read
  };

  int entries() const { return static_cast<int>(greater(count_ + 1, posted_buffers)); }
  int workspace() const { return entries() - 1; }
  Index width(int buffer) const { return schedule_->buffers[buffer].type.bytes; }

  void allocate(int ranks) {
    if (Index{ranks} * entries() > most_peer_entries)
      fail<LimitError>({"a call on ", ranks, " GPUs that address one another can have ",
                        most_peer_entries / ranks - 1, " buffers, not ", count_, "."});
    arguments_.grow_to(ranks);
    for (const Arguments& arguments : arguments_) by_rank_.push_back(&arguments);
    buffers_.grow_to(greater(ranks * count_, 1));
    uses_.grow_to(entries());
    handles_.grow_to(entries());
    while (ranges_.size() < 2 * ranks) ranges_.push_back(assumed_rows);
    copies_in_ = JobList(count_, 2 * count_, nullptr);
    copies_out_ = JobList(count_, 2 * count_, nullptr);
  }

  void describe(int rank, const Arguments& given) {
    Buffer* const buffers = &buffers_[rank * count_];
    for (int buffer = 0; buffer < count_; ++buffer) {
      Dims extents = given.all_extents != nullptr ? given.all_extents[rank * count_ + buffer]
                                                  : given.buffers[buffer].extents;
      extents[0] = max_elements;  // no stride depends on it
      buffers[buffer] = {peer_entry(rank * entries() + buffer), extents, extents.with(0, 1).dense_strides()};
    }
    arguments_[rank] = {buffers, peer_entry(rank * entries() + workspace()), ranges_.begin()};
  }

  static bool is_plain(const Buffer& buffer) {
    const Dims dense = buffer.extents.dense_strides();
    for (int dim = 0; dim < dense.count; ++dim)
      if (buffer.extents[dim] > 1 && buffer.strides[dim] != dense[dim]) return false;
    return address_of(buffer.data) % 16 == 0 && buffer.table == nullptr;
  }

  /// What a call leaves alone of an output must be in the copy too.
  void stage(int number, Buffer& buffer, std::byte* data) {
    const Buffer copy{data, buffer.extents, buffer.extents.dense_strides()};
    const Box box = Box::whole(buffer.extents);
    const Job loops = job_of(box, width(number), Combine::copy);
    const Operand original = operand_of(buffer, box, loops.width);
    const Operand staged = operand_of(copy, box, loops.width);
    if (uses_[number].written < buffer.extents.product()) copies_in_.add(loops, original, staged);
    if (schedule_->buffers[number].role == BufferRole::output) copies_out_.add(loops, staged, original);
    buffer = copy;
  }

  const Schedule* schedule_ = nullptr;
  Index workspace_bytes_ = 0;
  int count_ = 0;  // of the buffers that are arguments
  List<Use> uses_;
  List<Index> handles_;
  List<Buffer> buffers_;
  List<Arguments> arguments_;
  List<const Arguments*> by_rank_;
  List<RowRange> ranges_;
  JobList copies_in_;
  JobList copies_out_;
};

}  // namespace shardwright::detail::peer
