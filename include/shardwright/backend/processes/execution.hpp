// SPDX-License-Identifier: MIT
// One call between processes: a handshake, and then the executor that suits where the ranks' buffers are.
#pragma once

#include "shardwright/backend/processes/broadcast.hpp"
#include "shardwright/backend/processes/direct_transport.hpp"
#include "shardwright/exec/staged/pipeline.hpp"

namespace shardwright::detail::processes {

template <Channel C>
class Execution : Handshake<C> {
  using Base = Handshake<C>;
  using Base::communicator, Base::notice_, Base::timeout, Base::advance, Base::active, Base::phase,
      Base::await, Base::take_off, Base::land, Base::has_paper, Base::send_headers, Base::read_headers,
      Base::agreed_ways, Base::offered_ways, Base::inline_payload, Base::has_inline_payload, Base::receivers;

 public:
  /// It lives no longer than `backend`'s connection.
  template <class Backend>
  Execution(const Backend& backend, const Options& options, const Capacity& capacity)
      : Base(backend.communicator(), options),
        direct_(DirectTransport<C>(*this), options, capacity),
        staged_(communicator, options, capacity),
        broadcast_(communicator, options, capacity.width) {}

  void load(const Schedule& schedule) {
    schedule_ = &schedule;
    notice_.version = 0;
    if (communicator.is_shared() || schedule.local) direct_.load(schedule);
    staged_.load(schedule);
    broadcast_.load(schedule);
  }
  void unload() { direct_.unload(); }
  void set_timeout(std::chrono::milliseconds limit) { timeout = limit; }
  Index workspace_bytes() { return staged_.workspace_bytes(); }

  template <class A>
  void start(const Signature& called, const Arguments& arguments, Stream stream) {
    if (schedule_->local) return direct_.template start<A>(called, arguments, stream);
    communicator.connection.check();
    if (!notice_.shows(arguments)) renew(called, arguments, ways_for(arguments));
    advance = [](RequestState& request) { return static_cast<Execution&>(request).template poll<A>(); };
    stage_ = Stage::queued;
    take_off();
    try_to_post<A>();
  }

  template <class A>
  void wait() {
    if (active) await([this] { return poll<A>(); });
  }

  template <class A>
  void run(const Signature& called, const Arguments& arguments, Stream stream) {
    start<A>(called, arguments, stream);
    wait<A>();
  }

  /// See DirectExecution. Outputs can be reached if they are all in the shared memory of one host.
  template <class Visit>
  bool reach(const Signature& called, const Arguments& arguments, const Visit& visit) {
    communicator.connection.check();
    if (!communicator.is_shared()) return false;
    if (!notice_.shows(arguments))
      renew(called, arguments, is_shared(arguments.buffer[output_buffer]) ? outputs_only : 0U);
    advance = [](RequestState&) { return false; };  // it is never left in flight
    take_off();
    const Unwinding guard{*this};
    await([this] { return has_paper(); });
    send_headers([](int) { return Index{0}; });
    await([this] { return read_headers(); });
    const bool reached = agreed_ways() != 0 && direct_.reach(called, arguments, visit);
    for (int peer = 0; !reached && peer < communicator.size(); ++peer) communicator.release(peer);
    land();
    return reached;
  }

  template <class A>
  void drop(bool unwinding) noexcept {
    if (!unwinding) goes_well([this] { wait<A>(); });
    abandon();
  }

 private:
  enum class Stage { queued, posted, direct, staged, broadcast };

  struct Unwinding {
    Execution& execution;
    ~Unwinding() { execution.abandon(); }
  };

  void abandon() noexcept {
    if (!std::exchange(active, false)) return;
    communicator.connection.give_up({Failure::peer, threw_text(*this)});
  }

  bool is_shared(const void* data) const {
    return communicator.size() == 1 || communicator.connection.host.heap.holds(data);
  }
  bool is_shared(const Buffer& buffer) const {
    return is_shared(buffer.data) || buffer.extents.product() == 0;
  }
  bool is_barrier() const { return schedule_->all_rounds[0].native.kind == NativeKind::barrier; }

  int ranges_in_use() const {
    int last = -1;
    for (const Send& send : schedule_->all_sends) last = std::max(last, send.from.rows.range);
    for (const Receive& receive : schedule_->all_receives) last = std::max(last, receive.into.rows.range);
    return last + 1;
  }

  bool only_copies() const {
    return std::ranges::none_of(schedule_->all_receives, [](const Receive& receive) {
      return receive.combine != Combine::copy && receive.source_count > 0;
    });
  }

  [[gnu::noinline]] unsigned ways_for(const Arguments& arguments) const {
    if (communicator.size() == 1) return all_buffers;
    if (!communicator.is_shared() || is_barrier() ||
        ranges_in_use() > Whereabouts::most_ranges(communicator.size()))
      return 0;
    const auto shows = [&](int i) {
      return is_shared(arguments.buffer[i]) && (arguments.rows[i] == nullptr || is_shared(arguments.rows[i]));
    };
    const bool has_scratch = direct_.workspace_bytes() > 0;
    const bool is_simple = schedule_->rounds() == 1 && !has_scratch;
    return (shows(input_buffer) && shows(output_buffer) && (!has_scratch || is_shared(arguments.workspace))
                ? all_buffers
                : 0U) |
           (is_simple && shows(output_buffer) && only_copies() ? outputs_only : 0U) |
           (is_simple && shows(input_buffer) ? inputs_only : 0U);
  }

  [[gnu::noinline]] void renew(const Signature& called, const Arguments& arguments, unsigned ways) {
    staged_.bind(arguments);
    const std::span<const Traffic> traffic = staged_.count_traffic();
    Base::renew(called, arguments, ways, traffic, ranges_in_use(), [&](int peer) {
      if (broadcast_.takes_it()) return peer == broadcast_.root() || communicator.rank == broadcast_.root();
      const Traffic between = traffic[static_cast<std::size_t>(peer)];
      // Where each call states its counts, even a count of 0 must be compared.
      return arguments.ranges != nullptr || between.sent > 0 || between.received > 0;
    });
  }

  /// A rank that offers no other way knows that the call is staged, so its first pieces go with its headers.
  template <class A>
  bool try_to_post() {
    if (!has_paper()) return false;
    const bool encloses = offered_ways() == 0 && !is_barrier() && !broadcast_.takes_it();
    if (encloses) {
      staged_.start();
      staged_.template enclose<A>([this](int peer) { return inline_payload(peer); });
    }
    send_headers([&](int peer) { return encloses ? staged_.payload_bytes(peer) : 0; });
    stage_ = Stage::posted;
    ++phase;
    return true;
  }

  template <class A>
  bool try_to_agree() {
    if (!read_headers()) return false;
    ++phase;
    if (agreed_ways() != 0) {
      stage_ = Stage::direct;
      direct_.template start<A>(*notice_.signature, notice_.arguments, {});
      return true;
    }
    stage_ = broadcast_.takes_it() ? Stage::broadcast : Stage::staged;
    if (broadcast_.takes_it()) broadcast_.template start<A>(notice_.arguments);
    if (offered_ways() != 0) staged_.start();
    for (const int peer : receivers())
      has_inline_payload(peer) ? staged_.accept(peer, inline_payload(peer)) : communicator.release(peer);
    return true;
  }

  template <class A>
  bool poll() {
    if (stage_ == Stage::queued && !try_to_post<A>()) return false;
    if (stage_ == Stage::posted && !try_to_agree<A>()) return false;
    const bool complete = stage_ == Stage::direct      ? direct_.template poll<A>()
                          : stage_ == Stage::broadcast ? broadcast_.template poll<A>(notice_.arguments)
                          : is_barrier()               ? communicator.all_sent()
                                                       : staged_.template poll<A>(phase);
    if (complete) land();
    return complete;
  }

  const Schedule* schedule_ = nullptr;
  DirectExecution<DirectTransport<C>> direct_;
  StagedPipeline<Communicator<C>> staged_;
  Broadcast<C> broadcast_;
  Stage stage_ = Stage::queued;
};

}  // namespace shardwright::detail::processes
