// SPDX-License-Identifier: MIT
// How a call begins: it waits for its turn on the communicator's links, ranks send one another headers, and
// each checks those that it gets. Nothing is written before that.
#pragma once

#include "shardwright/backend/processes/communicator.hpp"
#include "shardwright/exec/direct/executor.hpp"

namespace shardwright::detail::processes {

template <Channel C>
class Handshake : public RequestState {
 public:
  Communicator<C>& communicator;

  Handshake(Communicator<C>& ranks, const Options& options)
      : communicator(ranks), options_(options), peers_(ranks.members.size()) {
    timeout = options.timeout;
    receivers_.reserve(peers_.size());
    if (communicator.is_shared()) notices_.resize(peers_.size());
  }
  Handshake(const Handshake&) = delete;
  Handshake& operator=(const Handshake&) = delete;

  /// The ways that every rank offers, once all headers are read.
  unsigned agreed_ways() const { return agreed_; }
  /// With the peer's buffers as this rank addresses them. @pre A direct way is agreed.
  const Notice& notice_of(int peer) const { return notices_[static_cast<std::size_t>(peer)]; }

  /// Until `poll()`, after the communicator's earlier calls.
  template <class Poll>
  void await(const Poll& poll) {
    Connection<C>& connection = communicator.connection;
    connection.check();
    while (!has_turn()) {
      RequestState* oldest = this;
      for (RequestState* other = next; other != nullptr; other = other->next)
        if (other->group == group) oldest = other;
      connection.wait(*oldest, [oldest] { return oldest->advance(*oldest); });
    }
    connection.wait(*this, poll);
  }

 protected:
  Notice notice_;

  /// `traffic` is per peer, and lasts until the next renewal. `ranges` of the arguments' are in use. Headers
  /// go to the peers that the communicator calls for, and to those that the call `concerns`.
  template <class Concerns>
  void renew(const Signature& called, const Arguments& arguments, unsigned ways,
             std::span<const Traffic> traffic, int ranges, const Concerns& concerns) {
    notice_ = {signature = &called, arguments, ++communicator.connection.versions};
    offered_ = ways;
    traffic_ = traffic;
    ranges_ = ranges;
    receivers_.clear();
    for (int peer = 0; peer < communicator.size(); ++peer) {
      of(peer).version = 0;
      if (peer != communicator.rank && (communicator.always_compares_with(peer) || concerns(peer)))
        receivers_.push_back(peer);
    }
  }
  std::span<const int> receivers() const { return receivers_; }
  unsigned offered_ways() const { return offered_; }

  void take_off() {
    communicator.connection.requests.add(*this, communicator);
    turn_ = communicator.begun++;
    agreed_ = offered_;
    read_ = 0;
  }
  void land() {
    ++communicator.ended;
    communicator.connection.requests.remove(*this);
  }

  /// Whether the headers can be written now.
  bool has_paper() {
    if (!has_turn()) return false;
    for (const int peer : receivers_) {
      of(peer).header = communicator.blank_header(peer);
      if (of(peer).header == nullptr) return false;
    }
    return true;
  }

  /// Of the header to `peer` until it is sent, and then of the one from it.
  std::byte* inline_payload(int peer) { return communicator.inline_payload_of(peer, of(peer).header); }
  bool has_inline_payload(int peer) { return of(peer).header->envelope.encloses; }

  template <class PayloadBytes>
  void send_headers(const PayloadBytes& payload_bytes) {
    for (const int peer : receivers_) {
      Header& header = *of(peer).header;
      if (header.written_for != notice_.version) write(peer, header);
      const Index bytes = payload_bytes(peer);
      header.envelope = {call, notice_.version, offered_, bytes > 0};
      communicator.send_header(peer, bytes);
    }
    for (const int peer : receivers_) communicator.warm(peer, payload_bytes(peer));
  }

  /// True once all have come. @throws MismatchError
  bool read_headers() {
    for (; read_ < receivers_.size(); ++read_) {
      const int peer = receivers_[read_];
      Header* const header = of(peer).header = communicator.header_from(peer);
      if (header == nullptr) return false;
      const Header::Envelope& envelope = header->envelope;
      if (envelope.call != call || envelope.version != of(peer).version) read(peer, *header);
      agreed_ &= envelope.ways;
    }
    return true;
  }

 private:
  struct Peer {
    Header* header = nullptr;
    std::uint64_t version = 0;  ///< of its last header that agreed with this rank's notice
  };

  Peer& of(int peer) { return peers_[static_cast<std::size_t>(peer)]; }
  Traffic traffic_with(int peer) const { return traffic_[static_cast<std::size_t>(peer)]; }
  bool has_turn() const { return turn_ == communicator.ended; }

  [[gnu::noinline]] void write(int peer, Header& header) const {
    header.written_for = notice_.version;
    header.traffic = traffic_with(peer);
    header.description.set(*notice_.signature, options_);
    if (offered_ == 0) return;
    const Heap& heap = communicator.connection.host.heap;
    const auto offset = [&](const void* data) {
      return heap.holds(data) ? heap.offset_of(data) : Whereabouts::nowhere;
    };
    const Arguments& own = notice_.arguments;
    Whereabouts& where = Communicator<C>::whereabouts_of(&header);
    for (const int i : {input_buffer, output_buffer})
      where.buffer[i] = {offset(own.buffer[i].data), own.buffer[i].extents, own.buffer[i].strides,
                         offset(own.rows[i])};
    where.workspace = offset(own.workspace);
    if (own.ranges != nullptr) std::copy_n(own.ranges, ranges_, where.ranges());
  }

  [[gnu::noinline]] void read(int peer, Header& header) {
    compare(peer, header);
    of(peer).version = header.envelope.version;
    if ((header.envelope.ways & offered_) == 0) return;
    std::byte* const segment = communicator.connection.host.segment_of(communicator.member(peer));
    const auto address = [&](Index offset) {
      return offset == Whereabouts::nowhere ? nullptr : segment + offset;
    };
    Whereabouts& where = Communicator<C>::whereabouts_of(&header);
    Notice& theirs = notices_[static_cast<std::size_t>(peer)];
    theirs.signature = notice_.signature;
    theirs.version = header.envelope.version;
    for (const int i : {input_buffer, output_buffer}) {
      const Whereabouts::Place& place = where.buffer[i];
      const bool hidden = place.offset == Whereabouts::nowhere && place.extents.product() > 0;
      theirs.arguments.buffer[i] = {address(place.offset), hidden ? place.extents.with(0, 0) : place.extents,
                                    place.strides};
      theirs.arguments.rows[i] = reinterpret_cast<const Index*>(address(place.rows));
    }
    theirs.arguments.workspace = address(where.workspace);
    theirs.arguments.ranges = where.ranges();
  }

  static std::string options_text(const auto& options) {
    return text({"staging_bytes ", options.staging_bytes, " and native_collectives ",
                 options.native_collectives ? "true" : "false"});
  }

  void compare(int peer, const Header& header) const {
    const int me = communicator.member(communicator.rank);
    const int other = communicator.member(peer);
    const Signature& own = *notice_.signature;
    const auto disagree = [&](const std::string& words) {
      communicator.connection.fail({Failure::mismatch, words});
    };
    if (header.envelope.call > call) disagree(skipped_text(me, to_text(own), other));
    if (header.envelope.call < call) disagree(skipped_text(other, header.description.to_text(), me));
    if (!header.description.is_of(own))
      disagree(mismatch_text(me, to_text(own), other, header.description.to_text()));
    if (!header.description.is_of(options_))
      disagree(text({"ranks disagree on Options: in ", to_text(own), ", rank ", me, " has ",
                     options_text(options_), ", but rank ", other, " has ", options_text(header.description),
                     "."}));
    const Traffic traffic = traffic_with(peer);
    if (header.traffic.sent != traffic.received)
      disagree(count_mismatch_text(other, header.traffic.sent, me, traffic.received, "elements"));
    if (header.traffic.received != traffic.sent)
      disagree(count_mismatch_text(me, traffic.sent, other, header.traffic.received, "elements"));
  }

  Options options_;
  std::vector<Peer> peers_;
  std::vector<int> receivers_;
  std::vector<Notice> notices_;
  std::span<const Traffic> traffic_;
  int ranges_ = 0;
  unsigned offered_ = 0;
  unsigned agreed_ = 0;
  std::uint64_t turn_ = 0;
  std::size_t read_ = 0;  // receivers before this one have agreed
};

}  // namespace shardwright::detail::processes
