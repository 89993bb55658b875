// SPDX-License-Identifier: MIT
// What the processes back end needs from outside: messages between any two ranks. They introduce the ranks to
// one another, and carry the data of those that share no memory.
#pragma once

#include <memory>
#include <optional>

#include "shardwright/comm/deadline.hpp"
#include "shardwright/comm/failure.hpp"

namespace shardwright::detail::processes {

/// Tags from here to a channel's `largest_tag` are the back end's, and those below are the channel's own.
inline constexpr int first_tag = 1;

/// How long a rank that has failed stays for its peers' sake.
inline Timeout grace(Timeout timeout) { return Timeout(lesser(timeout.count() / 4, 1000)); }

/// One rank's end of an open channel. Messages of one tag from one rank to another arrive in order. No member
/// waits or raises. The rank has left once the back end has let go of its pointer to the channel.
template <class C>
concept Channel = requires(C channel, typename C::Transfer transfer, std::byte* data, Index bytes, int rank,
                           int tag, const Cause* cause, std::shared_ptr<void> owner) {
  { channel.rank() } -> std::same_as<int>;
  { channel.size() } -> std::same_as<int>;
  { C::largest_tag } -> std::convertible_to<int>;
  // For waits that belong to no call.
  { channel.timeout } -> std::convertible_to<Timeout>;

  // A place for one message at a time, given whether it comes in, and whether its memory is borrowed and not
  // from `add_buffer`. Both last as long as the channel.
  { channel.add_transfer(rank, true, true) } -> std::same_as<typename C::Transfer&>;
  { channel.add_buffer(bytes) } -> std::same_as<std::byte*>;
  // A receive may name more bytes than come. A broadcast from `rank` is among all ranks.
  channel.begin(transfer, data, bytes, tag);
  channel.begin_broadcast(transfer, data, bytes, rank);
  { channel.is_done(transfer) } -> std::same_as<bool>;

  // Takes in the news of ranks that have stopped.
  channel.listen();
  // Whether the rank has stopped and all that it sent has been received, and whether an exception stopped it.
  { channel.has_left(rank) } -> std::same_as<bool>;
  { channel.has_thrown(rank) } -> std::same_as<bool>;
  // Whether its process is known to have ended without stopping.
  { channel.has_died(rank) } -> std::same_as<bool>;
  // The channel's own first error, or the first failure that a peer told of.
  { channel.trouble() } -> std::same_as<const std::optional<Cause>&>;
  // Whether the engine under it has been shut down, which `trouble` then says.
  { channel.is_finalized() } -> std::same_as<bool>;

  // Null if a second thread may use it while the program goes on; otherwise why not.
  { channel.obstacle_to_threads() } -> std::same_as<const char*>;

  // Tells every peer why this rank stops, and takes back the transfers that can be cancelled.
  channel.stop(cause);
  // After `stop`: receives whatever has come, so that its senders get their memory back.
  channel.drain();
  // Whether a transfer still holds any of this borrowed memory, and a sentence about one that does.
  { channel.holds(data, bytes) } -> std::same_as<bool>;
  { channel.held_text() } -> std::same_as<std::string>;
  // Keeps the owner of such memory alive.
  channel.keep(owner);
};

}  // namespace shardwright::detail::processes
