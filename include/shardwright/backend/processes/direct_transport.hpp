// SPDX-License-Identifier: MIT
// The direct executor's transport between the processes of one host. The letters are its notices, and an
// empty slot in each ring says that a phase is done.
#pragma once

#include "shardwright/backend/processes/handshake.hpp"
#include "shardwright/exec/direct/executor.hpp"

namespace shardwright::detail::mpi {

struct Stream {};

/// A call reaches the executor with its letters read, but not yet released.
class DirectTransport {
 public:
  using Stream = mpi::Stream;

  class Access {
   public:
    explicit Access(const DirectTransport& transport) : host_(transport.circle_->connection.host) {
      host_.set_busy(true);
      transport.check();
    }
    Access(const Access&) = delete;
    Access& operator=(const Access&) = delete;
    ~Access() { host_.set_busy(false); }

   private:
    const Host& host_;
  };

  explicit DirectTransport(Handshake& handshake) : handshake_(&handshake), circle_(&handshake.circle) {}

  int rank() const { return circle_->rank; }
  int size() const { return circle_->size(); }
  void check() const { circle_->connection.check(); }
  void skip_call() const { ++circle_->calls; }
  template <class A>
  void launch(const Batch& batch, Stream) const {
    Circle::launch<A>(batch);
  }

  std::uint64_t new_stamp() const { return ++circle_->connection.stamps; }
  static void post(Flight& flight) { flight.phase = 0; }

  const Notice& notice_of(int peer, const Flight& flight) const {
    return peer == rank() ? *flight.notice : handshake_->notice_of(peer);
  }
  std::uint64_t stamp_of(int peer, const Flight& flight) const { return notice_of(peer, flight).stamp; }
  Reachable reachable() const {
    const unsigned ways = handshake_->agreed_ways();
    return (ways & all_buffers) != 0    ? Reachable::all
           : (ways & outputs_only) != 0 ? Reachable::outputs
                                        : Reachable::inputs;
  }

  bool all_reached(const Flight&) const {
    for (int peer = 0; peer < size(); ++peer)
      if (peer != rank() && circle_->full_slot(peer) == nullptr) return false;
    return true;
  }

  /// No rank is more than a phase ahead of another, so there is always a free slot.
  void publish(const Flight&) const {
    ++handshake_->phase;
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank()) continue;
      circle_->release(peer);
      circle_->send_slot(peer);
    }
  }

  void land(Flight&) const {
    for (int peer = 0; peer < size(); ++peer) circle_->release(peer);
  }

  template <class Poll>
  void wait(Flight&, const Poll& poll) const {
    handshake_->await(poll);
  }

  [[noreturn]] void fail(Failure kind, const std::string& cause) const {
    circle_->connection.fail(*circle_, kind, cause);
  }

 private:
  Handshake* handshake_;
  Circle* circle_;
};

}  // namespace shardwright::detail::mpi
