// SPDX-License-Identifier: MIT
// How a call begins: it waits for its turn on the communicator's links, ranks send one another headers, and
// each checks those that it gets. Nothing is written before that.
#pragma once

#include "shardwright/backend/processes/communicator.hpp"
#include "shardwright/exec/direct/executor.hpp"

namespace shardwright::detail::processes {

template <Channel C>
class Handshake : public RequestState, Pinned {
 public:
  Communicator<C>& communicator;
  unsigned offered_access = 0;  ///< a set of PeerAccess
  unsigned agreed_access = 0;   ///< what every rank offers, once all headers are read
  List<int> partners;           ///< the peers with which this call exchanges headers

  Handshake(Communicator<C>& ranks, const Options& options)
      : communicator(ranks), staging_(staging_of(options)) {
    timeout = options.timeout;
    peers_.grow_to(ranks.size());
    partners.reserve(ranks.size());
  }

  /// With the peer's buffers as this rank addresses them. @pre Some access is agreed.
  const PostedCall& call_of(int peer) const { return peers_[peer].call; }

  /// Sets what the headers of the following calls say. `traffic` is per peer, and lasts until the next
  /// renewal. They go to the peers that the communicator calls for, and to those that the call `concerns`.
  template <class Concerns>
  void renew(const Signature& called, unsigned access, const Descriptors& descriptors,
             std::span<const Traffic> traffic, const Concerns& concerns) {
    signature = &called;
    version_ = ++communicator.connection.versions;
    offered_access = access;
    descriptors_ = descriptors;
    traffic_ = traffic;
    partners.clear();
    for (int peer = 0; peer < communicator.size(); ++peer) {
      peers_[peer].call.version = 0;
      if (peer != communicator.rank && (communicator.always_compares_with(peer) || concerns(peer)))
        partners.push_back(peer);
    }
  }

  void begin() {
    communicator.connection.requests.add(*this, communicator);
    turn = communicator.begun++;
    agreed_access = offered_access;
    read_ = 0;
  }
  void end() {
    ++communicator.ended;
    communicator.connection.requests.remove(*this);
  }

  /// Whether the communicator's earlier calls have ended.
  bool has_turn() const { return turn == communicator.ended; }
  /// Whether the headers can be written now.
  bool has_room() {
    if (!has_turn()) return false;
    for (const int peer : partners) {
      peers_[peer].header = communicator.blank_header(peer);
      if (peers_[peer].header == nullptr) return false;
    }
    return true;
  }

  /// Of the header to `peer` until it is sent, and then of the one from it.
  std::byte* payload(int peer) { return communicator.inline_payload_of(peer, peers_[peer].header); }
  /// The same for the copy of an eager call. The shortest lie in or beside the line that the peer polls.
  std::byte* copy(int peer, Index bytes) {
    std::byte* const slot = reinterpret_cast<std::byte*>(peers_[peer].header) - Ring::mark_bytes;
    constexpr Index front_end = Ring::mark_bytes + Index{sizeof(Header::Front)};
    return bytes > host::line_bytes
               ? payload(peer)
               : slot + (front_end + bytes <= host::line_bytes ? front_end : host::line_bytes);
  }
  bool has_payload(int peer) { return peers_[peer].header->front.has_payload; }

  template <class PayloadBytes>
  void send_headers(const PayloadBytes& payload_bytes) {
    for (const int peer : partners) {
      Header& header = *peers_[peer].header;
      if (header.written_for != version_) write(peer, header);
      const Index bytes = payload_bytes(peer);
      header.front = {call, version_, offered_access, bytes > 0};
      communicator.send_header(peer, bytes);
    }
    for (const int peer : partners)
      if (const Index bytes = payload_bytes(peer); bytes > 0) communicator.warm(peer, bytes);
  }

  /// True once all have come. @throws MismatchError
  bool read_headers() {
    for (; read_ < partners.size(); ++read_) {
      const int peer = partners[read_];
      const Header* const header = peers_[peer].header = communicator.header_from(peer);
      if (header == nullptr) return false;
      if (header->front.call != call || header->front.version != peers_[peer].call.version)
        read(peer, *header);
      agreed_access &= header->front.access;
    }
    return true;
  }

 private:
  struct Peer {
    Header* header = nullptr;
    PostedCall call;  ///< by its last header that agreed with this rank's
  };

  CallHeader details_for(int peer) const { return {traffic_.data()[peer], staging_, *signature}; }

  [[gnu::noinline]] void write(int peer, Header& header) const {
    header.written_for = version_;
    header.descriptors = descriptors_;
    header.details = details_for(peer);
  }

  [[gnu::noinline]] void read(int peer, const Header& header) {
    const std::string words = disagreement(communicator.member(communicator.rank), call, details_for(peer),
                                           communicator.member(peer), header.front.call, header.details);
    if (!words.empty()) communicator.connection.fail({Failure::mismatch, words});
    PostedCall& theirs = peers_[peer].call = {signature, {}, header.front.version};
    if (header.front.access == 0) return;
    const Descriptors& where = header.descriptors;
    Arguments& arguments = theirs.arguments;
    arguments.shift = address_of(communicator.connection.host.segment_of(communicator.member(peer))) -
                      address_of(where.segment);
    arguments.buffers = arguments.address(where.buffers);
    arguments.ranges = arguments.address(where.ranges);
    arguments.workspace = where.workspace;
  }

  Staging staging_;
  List<Peer> peers_;
  std::span<const Traffic> traffic_;
  Descriptors descriptors_;
  std::uint64_t version_ = 0;
  int read_ = 0;  // partners before this one have agreed
};

}  // namespace shardwright::detail::processes
