// SPDX-License-Identifier: MIT
// The direct executor's transport between the processes of one host. The headers are its notices, and an
// empty slot in each ring says that a phase is done.
#pragma once

#include "shardwright/backend/processes/handshake.hpp"

namespace shardwright::detail::processes {

struct Stream {};

/// A call reaches the executor with its headers read, but not yet released.
template <Channel C>
class DirectTransport {
 public:
  using Stream = processes::Stream;

  class Access {
   public:
    explicit Access(const DirectTransport& transport) : host_(transport.communicator_->connection.host) {
      host_.set_busy(true);
      transport.check();
    }
    Access(const Access&) = delete;
    Access& operator=(const Access&) = delete;
    ~Access() { host_.set_busy(false); }

   private:
    const Host& host_;
  };

  explicit DirectTransport(Handshake<C>& handshake)
      : handshake_(&handshake), communicator_(&handshake.communicator) {}

  int rank() const { return communicator_->rank; }
  int size() const { return communicator_->size(); }
  int member(int rank) const { return communicator_->member(rank); }
  void check() const { communicator_->connection.check(); }
  void skip_call() const { ++communicator_->calls; }
  template <class A>
  void launch(const Batch& batch, Stream) const {
    Communicator<C>::template launch<A>(batch);
  }

  std::uint64_t new_version() const { return ++communicator_->connection.versions; }
  void post(RequestState& request, const Notice& notice) {
    request.phase = 0;
    own_ = &notice;
  }

  const Notice& notice_of(int peer, const RequestState&) const {
    return peer == rank() ? *own_ : handshake_->notice_of(peer);
  }
  std::uint64_t version_of(int peer, const RequestState& request) const {
    return notice_of(peer, request).version;
  }
  Reachable reachable() const {
    const unsigned ways = handshake_->agreed_ways();
    return (ways & all_buffers) != 0    ? Reachable::all
           : (ways & outputs_only) != 0 ? Reachable::outputs
                                        : Reachable::inputs;
  }

  bool all_reached(const RequestState&) const {
    for (int peer = 0; peer < size(); ++peer)
      if (peer != rank() && communicator_->full_slot(peer) == nullptr) return false;
    return true;
  }

  /// No rank is more than a phase ahead of another, so there is always a free slot.
  void publish(const RequestState&) const {
    ++handshake_->phase;
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank()) continue;
      communicator_->release(peer);
      communicator_->send_slot(peer);
    }
  }

  void land(RequestState&) const {
    for (int peer = 0; peer < size(); ++peer) communicator_->release(peer);
  }

  template <class Poll>
  void wait(RequestState&, const Poll& poll) const {
    handshake_->await(poll);
  }

  [[noreturn]] void fail(Failure kind, const std::string& cause) const {
    communicator_->connection.fail({kind, cause});
  }

 private:
  Handshake<C>* handshake_;
  Communicator<C>* communicator_;
  const Notice* own_ = nullptr;
};

}  // namespace shardwright::detail::processes
