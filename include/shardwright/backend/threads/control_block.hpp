// SPDX-License-Identifier: MIT
// Where a thread shows its calls on one mesh to its peers.
#pragma once

#include "shardwright/exec/direct/eager.hpp"
#include "shardwright/exec/direct/posted_call.hpp"
#include "shardwright/kernels/host/memory.hpp"

namespace shardwright::detail::threads {

/// Past this, copying the input costs more than a second handshake.
inline constexpr Index eager_bytes = 2048;

/// A small all-reduce or a barrier among more ranks than this goes along a chain of groups of this many.
inline constexpr int group_ranks = 8;

/// One rank's progress in one call. Only that rank writes it. The room for an eager call's copy follows.
struct alignas(apart) Slot {
  /// An eager call may end before its peers have looked at it, so they see this in its place.
  struct Kept {
    PostedCall call;
    Signature signature;
    Buffer buffers[2];
  } kept;

  // The line that peers poll.
  alignas(apart) std::atomic<std::uint64_t> state{0};  ///< the call's number, from 1, and then its phase
  const PostedCall* call = nullptr;
  std::uint64_t version = 0;

  /// The shortest copies share that line.
  std::byte* copy(Index bytes) {
    return reinterpret_cast<std::byte*>(&state) + (bytes <= 32 ? 32 : host::line_bytes);
  }
};

/// One rank's place in a mesh or a sub-mesh.
class ControlBlock {
 public:
  /// With more calls in flight, starting one first finishes an old one.
  static constexpr std::uint64_t most_in_flight = 8;

  [[gnu::cold]] void set_up(const Communicator& group, int rank) {
    communicator = {group.members, rank};
    communicator.is_pair = group.is_pair;
    const Index copy_bytes = EagerBinding::most_bytes(eager_bytes, communicator.size());
    // The totals of a chain follow the copy, and may be twice as wide.
    slot_bytes_ =
        round_up(Index{sizeof(Slot)} + (communicator.size() > group_ranks ? 3 : 1) * copy_bytes, apart);
    slots_ = host::Memory(slots * slot_bytes_, apart, false);
    for (Index turn = 0; turn < slots; ++turn) ::new (slots_.data() + turn * slot_bytes_) Slot;
  }

  Slot& slot(std::uint64_t turn) const {
    return *reinterpret_cast<Slot*>(slots_.data() + static_cast<Index>(turn % slots) * slot_bytes_);
  }

 private:
  /// A rank that begins turn t has finished turn t - 8. So all its peers have begun that one, and have
  /// finished with turn t - 16.
  static constexpr Index slots = 2 * most_in_flight;

  host::Memory slots_;
  Index slot_bytes_ = 0;

 public:
  alignas(apart) std::atomic<std::uint64_t> calls{0};  ///< the communicator's, for peers to read
  std::uint64_t turns = 0;
  std::uint64_t queued = 0;  ///< of a pair's calls; see PairExecution
  std::uint64_t dequeued = 0;
  Communicator communicator;
};

}  // namespace shardwright::detail::threads
