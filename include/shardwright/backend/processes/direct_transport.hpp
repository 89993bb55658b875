// SPDX-License-Identifier: MIT
// PeerMemory between the processes of one host. The headers post a call, and an empty slot in each ring
// signals that a phase is done.
#pragma once

#include "shardwright/backend/processes/handshake.hpp"

namespace shardwright::detail::processes {

/// A call reaches the executor with its headers read, but not yet released.
template <Channel C>
class DirectTransport : public HostBackend {
 public:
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
  template <class Task>
  void perform(const Task& task, Stream) const {
    host::perform_now(task, member(rank()));
  }

  std::uint64_t new_version() const { return ++communicator_->connection.versions; }
  void post(RequestState& request, const PostedCall& call) {
    request.phase = 0;
    own_ = &call;
  }

  const PostedCall& call_of(int peer, const RequestState&) const {
    return peer == rank() ? *own_ : handshake_->call_of(peer);
  }
  std::uint64_t version_of(int peer, const RequestState& request) const {
    return call_of(peer, request).version;
  }
  /// The first that is agreed.
  PeerAccess peer_access() const {
    return static_cast<PeerAccess>(handshake_->agreed_access() & -handshake_->agreed_access());
  }

  /// No rank is more than a phase ahead of another, so there is always a free slot.
  void signal(const RequestState&, Stream) const {
    ++handshake_->phase;
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank()) continue;
      communicator_->release(peer);
      communicator_->send_slot(peer);
    }
  }

  bool await(const RequestState&, Stream) const {
    for (int peer = 0; peer < size(); ++peer)
      if (peer != rank() && communicator_->full_slot(peer) == nullptr) return false;
    return true;
  }

  void complete(RequestState&) const {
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
  const PostedCall* own_ = nullptr;
};

}  // namespace shardwright::detail::processes
