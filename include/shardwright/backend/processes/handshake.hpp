// SPDX-License-Identifier: MIT
// How a call begins: it waits for its turn on the circle's links, ranks send one another letters, and
// each checks those that it gets. Nothing is written before that.
#pragma once

#include "shardwright/backend/processes/communicator.hpp"

namespace shardwright::detail::mpi {

class Handshake : public Flight {
 public:
  Circle& circle;

  Handshake(Circle& ranks, const Options& options)
      : circle(ranks), options_(options), peers_(ranks.members.size()) {
    timeout = options.timeout;
    notice = &notice_;
    addressees_.reserve(peers_.size());
    if (circle.is_shared()) notices_.resize(peers_.size());
  }
  Handshake(const Handshake&) = delete;
  Handshake& operator=(const Handshake&) = delete;

  /// The ways that every rank offers, once all letters are read.
  unsigned agreed_ways() const { return agreed_; }
  /// With the peer's buffers as this rank addresses them. @pre A direct way is agreed.
  const Notice& notice_of(int peer) const { return notices_[static_cast<std::size_t>(peer)]; }

  /// Until `poll()`, after the circle's earlier calls.
  template <class Poll>
  void await(const Poll& poll) {
    Connection& connection = circle.connection;
    connection.check();
    while (!has_turn()) {
      Flight* oldest = this;
      for (Flight* other = next; other != nullptr; other = other->next)
        if (other->group == group) oldest = other;
      connection.wait(*oldest, [oldest] { return oldest->advance(*oldest); });
    }
    connection.wait(*this, poll);
  }

 protected:
  Notice notice_;

  /// `traffic` is per peer, and lasts until the next renewal. `ranges` of the arguments' are in use. Letters
  /// go to the peers that the circle calls for, and to those that the call `concerns`.
  template <class Concerns>
  void renew(const Signature& signature, const Arguments& arguments, unsigned ways,
             std::span<const Traffic> traffic, int ranges, const Concerns& concerns) {
    notice_ = {&signature, arguments, ++circle.connection.stamps};
    offered_ = ways;
    traffic_ = traffic;
    ranges_ = ranges;
    addressees_.clear();
    for (int peer = 0; peer < circle.size(); ++peer) {
      of(peer).stamp = 0;
      if (peer != circle.rank && (circle.always_compares_with(peer) || concerns(peer)))
        addressees_.push_back(peer);
    }
  }
  std::span<const int> addressees() const { return addressees_; }
  unsigned offered_ways() const { return offered_; }

  void take_off() {
    circle.connection.flights.add(*this, static_cast<Party*>(&circle), ++circle.calls);
    turn_ = circle.begun++;
    agreed_ = offered_;
    read_ = 0;
  }
  void land() {
    ++circle.ended;
    circle.connection.flights.land(*this);
  }

  /// Whether the letters can be written now.
  bool has_paper() {
    if (!has_turn()) return false;
    for (const int peer : addressees_) {
      of(peer).letter = circle.blank_letter(peer);
      if (of(peer).letter == nullptr) return false;
    }
    return true;
  }

  /// Of the letter to `peer` until it is sent, and then of the one from it.
  std::byte* enclosure(int peer) { return circle.enclosure_of(peer, of(peer).letter); }
  bool has_enclosure(int peer) { return of(peer).letter->envelope.encloses; }

  template <class EnclosedBytes>
  void send_letters(const EnclosedBytes& enclosed_bytes) {
    for (const int peer : addressees_) {
      Letter& letter = *of(peer).letter;
      if (letter.written_for != notice_.stamp) write(peer, letter);
      const Index bytes = enclosed_bytes(peer);
      letter.envelope = {call, notice_.stamp, offered_, bytes > 0};
      circle.send_letter(peer, bytes);
    }
    for (const int peer : addressees_) circle.warm(peer, enclosed_bytes(peer));
  }

  /// True once all have come. @throws MismatchError
  bool read_letters() {
    for (; read_ < addressees_.size(); ++read_) {
      const int peer = addressees_[read_];
      Letter* const letter = of(peer).letter = circle.letter_from(peer);
      if (letter == nullptr) return false;
      const Letter::Envelope& envelope = letter->envelope;
      if (envelope.call != call || envelope.stamp != of(peer).stamp) read(peer, *letter);
      agreed_ &= envelope.ways;
    }
    return true;
  }

 private:
  struct Peer {
    Letter* letter = nullptr;
    std::uint64_t stamp = 0;  ///< of its last letter that agreed with this rank's notice
  };

  Peer& of(int peer) { return peers_[static_cast<std::size_t>(peer)]; }
  Traffic traffic_with(int peer) const { return traffic_[static_cast<std::size_t>(peer)]; }
  bool has_turn() const { return turn_ == circle.ended; }

  [[gnu::noinline]] void write(int peer, Letter& letter) const {
    letter.written_for = notice_.stamp;
    letter.traffic = traffic_with(peer);
    letter.description.set(*notice_.signature, options_);
    if (offered_ == 0) return;
    const Heap& heap = circle.connection.host.heap;
    const auto offset = [&](const void* data) {
      return heap.holds(data) ? heap.offset_of(data) : Whereabouts::nowhere;
    };
    const Arguments& own = notice_.arguments;
    Whereabouts& where = Circle::whereabouts_of(&letter);
    for (const int i : {input_buffer, output_buffer})
      where.buffer[i] = {offset(own.buffer[i].data), own.buffer[i].extents, own.buffer[i].strides,
                         offset(own.rows[i])};
    where.workspace = offset(own.workspace);
    if (own.ranges != nullptr) std::copy_n(own.ranges, ranges_, where.ranges());
  }

  [[gnu::noinline]] void read(int peer, Letter& letter) {
    compare(peer, letter);
    of(peer).stamp = letter.envelope.stamp;
    if ((letter.envelope.ways & offered_) == 0) return;
    std::byte* const segment = circle.connection.host.segment_of(circle.member(peer));
    const auto address = [&](Index offset) {
      return offset == Whereabouts::nowhere ? nullptr : segment + offset;
    };
    Whereabouts& where = Circle::whereabouts_of(&letter);
    Notice& theirs = notices_[static_cast<std::size_t>(peer)];
    theirs.signature = notice_.signature;
    theirs.stamp = letter.envelope.stamp;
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

  void compare(int peer, const Letter& letter) const {
    const int me = circle.rank;
    const Signature& own = *notice_.signature;
    const auto disagree = [&](const std::string& words) {
      circle.connection.fail(circle, Failure::mismatch, words);
    };
    if (letter.envelope.call > call) disagree(skipped_text(me, to_text(own), peer));
    if (letter.envelope.call < call) disagree(skipped_text(peer, letter.description.to_text(), me));
    if (!letter.description.is_of(own))
      disagree(mismatch_text(me, to_text(own), peer, letter.description.to_text()));
    if (!letter.description.is_of(options_))
      disagree(text({"ranks disagree on Options: in ", to_text(own), ", rank ", me, " has ",
                     options_text(options_), ", but rank ", peer, " has ", options_text(letter.description),
                     "."}));
    const Traffic traffic = traffic_with(peer);
    if (letter.traffic.sent != traffic.received)
      disagree(count_mismatch_text(peer, letter.traffic.sent, me, traffic.received, "elements"));
    if (letter.traffic.received != traffic.sent)
      disagree(count_mismatch_text(me, traffic.sent, peer, letter.traffic.received, "elements"));
  }

  Options options_;
  std::vector<Peer> peers_;
  std::vector<int> addressees_;
  std::vector<Notice> notices_;
  std::span<const Traffic> traffic_;
  int ranges_ = 0;
  unsigned offered_ = 0;
  unsigned agreed_ = 0;
  std::uint64_t turn_ = 0;
  std::size_t read_ = 0;  // addressees before this one have agreed
};

}  // namespace shardwright::detail::mpi
