// SPDX-License-Identifier: MIT
// PeerMemory between the processes of one host. The headers post a call, and an empty slot in each ring
// signals that a phase is done.
#pragma once

#include "shardwright/backend/processes/handshake.hpp"

namespace shardwright::detail::processes {

template <Channel C>
class Backend;

/// A call reaches the executor with its headers read, but not yet released.
template <Channel C>
class DirectTransport : public Backend<C> {
  using Backend<C>::communicator_;

 public:
  DirectTransport(const Backend<C>& backend, Handshake<C>& handshake)
      : Backend<C>(backend), handshake_(&handshake) {}

  std::atomic<bool>& busy() const { return communicator_->connection.host.busy(); }
  std::uint64_t new_version() const { return ++communicator_->connection.versions; }
  void post(RequestState& request, const PostedCall& call) {
    request.phase = 0;
    own_ = &call;
  }

  const PostedCall& call_of(int peer, const RequestState&) const {
    return peer == communicator_->rank ? *own_ : handshake_->call_of(peer);
  }
  std::uint64_t version_of(int peer, const RequestState& request) const {
    return call_of(peer, request).version;
  }
  /// The first that is agreed.
  PeerAccess peer_access() const {
    return static_cast<PeerAccess>(handshake_->agreed_access & -handshake_->agreed_access);
  }

  /// No rank is more than a phase ahead of another, so there is always a free slot.
  void signal(const RequestState&, HostBackend::Stream) const {
    ++handshake_->phase;
    for (int peer = 0; peer < communicator_->size(); ++peer) {
      if (peer == communicator_->rank) continue;
      communicator_->release(peer);
      communicator_->send_slot(peer);
    }
  }

  bool await(const RequestState&, HostBackend::Stream) const {
    for (int peer = 0; peer < communicator_->size(); ++peer)
      if (peer != communicator_->rank && communicator_->full_slot(peer) == nullptr) return false;
    return true;
  }

  void complete(RequestState&) const {
    for (int peer = 0; peer < communicator_->size(); ++peer) communicator_->release(peer);
  }

  [[noreturn]] void fail(Failure kind, const std::string& cause) const {
    communicator_->connection.fail({kind, cause});
  }

 private:
  Handshake<C>* handshake_;
  const PostedCall* own_ = nullptr;
};

}  // namespace shardwright::detail::processes
