// SPDX-License-Identifier: MIT
// The direct executor: ranks reach one another's buffers, so every element is copied once and reductions are
// fused.
//
// A call is a handshake and then its phases. Each rank posts a Notice; when all have, each checks that they
// agree, does its share of phase 0, and says so. The call is complete when all have done the last phase: from
// then on no peer touches the rank's buffers or its Notice.
#pragma once

#include <cstdint>
#include <vector>

#include "shardwright/comm/request.hpp"
#include "shardwright/exec/direct/binding.hpp"

namespace shardwright::detail {

/// What a rank shows its peers. Its version is unique on that rank and changes whenever the rest does, so a
/// call that is repeated on the same buffers needs no new comparison and no new binding.
struct Notice {
  const Signature* signature = nullptr;
  Arguments arguments;
  std::uint64_t version = 0;  ///< 0 after a new schedule

  /// Row ranges change behind their pointer, so a call that has them is always new.
  bool shows(const Arguments& call) const {
    return version != 0 && call.ranges == nullptr && call == arguments;
  }
};

/// A Transport is a Backend that also has:
///   new_version()
///   member(rank)               its number in the whole mesh, for messages
///   post(request, notice)      number the call and show its notice
///   all_reached(request)       whether every rank has done as many phases as this one
///   notice_of(peer, request), version_of(peer, request)
///   reachable()               which of the peers' buffers; it changes only along with a version
///   Access(transport)         held while touching peers' memory; raises if the group has failed
///   publish(request)           tell of `request.phase`
///   land(request)              forget a complete call
///   wait(request, poll)        until `poll()`, or raise by the deadline
///   drop(request, unwinding)
///   fail(kind, text)          fail the group, wait out copies in progress, and raise
template <class Transport>
class DirectExecution : RequestState {
 public:
  DirectExecution(Transport transport, const Options& options, const Capacity& capacity)
      : transport_(std::move(transport)), width_(capacity.width), peers_(ranks()), versions_(ranks()) {
    timeout = options.timeout;
  }
  DirectExecution(const DirectExecution&) = delete;
  DirectExecution& operator=(const DirectExecution&) = delete;

  void load(const Schedule& schedule) {
    schedule_ = &schedule;
    binding_.load(schedule, width_);
    notice_.version = 0;
  }
  void unload() { binding_.unload(); }
  void set_timeout(std::chrono::milliseconds limit) { timeout = limit; }
  Index workspace_bytes() const {
    return schedule_->only_relays_scratch ? 0 : saturated_product(schedule_->scratch_elements, width_);
  }

  template <class A>
  void start(const Signature& called, const Arguments& arguments, typename Transport::Stream stream) {
    transport_.check();
    const bool changed = !notice_.shows(arguments);
    if (changed) notice_ = {signature = &called, arguments, transport_.new_version()};
    if (!schedule_->local) {
      advance = [](RequestState& request) {
        return static_cast<DirectExecution&>(request).template poll<A>();
      };
      return transport_.post(*this, notice_);
    }
    transport_.skip_call();
    peers_[static_cast<std::size_t>(transport_.rank())] = &notice_.arguments;
    if (changed) binding_.bind(peers_.data());
    for (int i = 0; i < binding_.phases(); ++i) transport_.template launch<A>(binding_.batch(i), stream);
  }

  template <class A>
  void wait() {
    if (active) transport_.wait(*this, [this] { return poll<A>(); });
  }

  template <class A>
  void run(const Signature& called, const Arguments& arguments, typename Transport::Stream stream) {
    start<A>(called, arguments, stream);
    wait<A>();
  }

  /// In place of a schedule's work: calls `visit(peers)`, where `*peers[r]` are rank r's arguments, once all
  /// ranks have come, and returns when all have visited. Peers may read or write a rank's output, and must
  /// keep apart by themselves. Returns whether outputs could be reached, which is the same on every rank.
  /// @pre The schedule has no rounds, and is not local.
  template <class Visit>
  bool reach(const Signature& called, const Arguments& arguments, const Visit& visit) {
    transport_.check();
    if (!notice_.shows(arguments)) notice_ = {signature = &called, arguments, transport_.new_version()};
    advance = [](RequestState&) { return false; };  // it is never left in flight
    transport_.post(*this, notice_);
    const auto all_reached = [this] { return transport_.all_reached(*this); };
    transport_.wait(*this, all_reached);
    {
      const typename Transport::Access access(transport_);
      if (!is_bound()) agree_and_bind();
      visit(static_cast<const Arguments* const*>(peers_.data()));
    }
    ++phase;
    transport_.publish(*this);
    transport_.wait(*this, all_reached);
    transport_.land(*this);
    return true;
  }

  template <class A>
  void drop(bool unwinding) noexcept {
    if (active) transport_.drop(*this, unwinding);
  }

  /// Does what can be done without waiting; true once the started call is complete.
  template <class A>
  bool poll() {
    while (transport_.all_reached(*this)) {
      if (phase == binding_.phases()) {
        transport_.land(*this);
        return true;
      }
      {
        const typename Transport::Access access(transport_);
        if (phase == 0 && !is_bound()) agree_and_bind();
        transport_.template launch<A>(binding_.batch(phase), {});
      }
      ++phase;
      transport_.publish(*this);
    }
    return false;
  }

 private:
  std::size_t ranks() const { return static_cast<std::size_t>(transport_.size()); }

  bool is_bound() const {
    for (int peer = 0; peer < transport_.size(); ++peer)
      if (versions_[static_cast<std::size_t>(peer)] != transport_.version_of(peer, *this)) return false;
    return true;
  }

  [[gnu::noinline]] void agree_and_bind() {
    const int me = transport_.rank();
    for (int peer = 0; peer < transport_.size(); ++peer) {
      const Notice& theirs = transport_.notice_of(peer, *this);
      if (!(*theirs.signature == *notice_.signature))
        transport_.fail(Failure::mismatch,
                        mismatch_text(transport_.member(me), to_text(*notice_.signature),
                                      transport_.member(peer), to_text(*theirs.signature)));
      peers_[static_cast<std::size_t>(peer)] = &theirs.arguments;
      versions_[static_cast<std::size_t>(peer)] = theirs.version;
    }
    if (notice_.arguments.ranges != nullptr) check_row_counts();
    check_ranks_are_apart();
    binding_.bind(peers_.data(), transport_.reachable());
  }

  void check_row_counts() const {
    const int me = transport_.rank();
    const auto rows = [&](int rank, const Region& region) {
      return box_in(*schedule_, region, *peers_[static_cast<std::size_t>(rank)]).at[0].size();
    };
    const auto compare = [&](int sender, const Region& from, int receiver, const Region& into) {
      if (rows(sender, from) != rows(receiver, into))
        transport_.fail(Failure::mismatch,
                        count_mismatch_text(transport_.member(sender), rows(sender, from),
                                            transport_.member(receiver), rows(receiver, into), "rows"));
    };
    for (const Send& send : schedule_->all_sends) compare(me, send.from, send.peer, send.into);
    for (const Receive& receive : schedule_->all_receives)
      for (const Source& source : schedule_->sources(receive))
        compare(source.peer, source.from, me, receive.into);
  }

  /// Ranks that share an address space can be handed the same memory by mistake.
  void check_ranks_are_apart() const {
    const Arguments& own = notice_.arguments;
    const Footprint input(own.buffer[input_buffer], width_);
    const Footprint output(own.buffer[output_buffer], width_);
    for (int peer = 0; peer < transport_.size(); ++peer) {
      if (peer == transport_.rank()) continue;
      const Arguments& theirs = *peers_[static_cast<std::size_t>(peer)];
      const Footprint their_output(theirs.buffer[output_buffer], width_);
      const Index distance =
          magnitude(static_cast<Index>(reinterpret_cast<std::uintptr_t>(own.workspace) -
                                       reinterpret_cast<std::uintptr_t>(theirs.workspace)));
      if (distance < workspace_bytes() || their_output.overlaps(output) || their_output.overlaps(input) ||
          output.overlaps(Footprint(theirs.buffer[input_buffer], width_)))
        transport_.fail(Failure::usage,
                        text({to_text(*notice_.signature), ": the buffers of rank ",
                              transport_.member(transport_.rank()), " and rank ", transport_.member(peer),
                              " overlap. Give every rank an output and a workspace of its own."}));
    }
  }

  Transport transport_;
  Index width_;
  const Schedule* schedule_ = nullptr;
  DirectBinding binding_;
  std::vector<const Arguments*> peers_;
  std::vector<std::uint64_t> versions_;  // of the notices that the binding was made for
  Notice notice_;
};

}  // namespace shardwright::detail
