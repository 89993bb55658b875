// SPDX-License-Identifier: MIT
// One call between processes: a handshake, and then the executor that suits where the ranks' buffers are. It
// is the direct one if every rank offers the same access to its buffers, and else the staged one. A small
// call on one host needs neither: it is eager.
#pragma once

#include "shardwright/backend/processes/broadcast.hpp"
#include "shardwright/backend/processes/direct_transport.hpp"
#include "shardwright/backend/processes/memory.hpp"
#include "shardwright/exec/direct/eager.hpp"
#include "shardwright/exec/staged/pipeline.hpp"

namespace shardwright::detail::processes {

template <Channel C>
class Execution : Handshake<C> {
  using Stream = HostBackend::Stream;
  using Handshake<C>::communicator;

 public:
  Execution(const Backend<C>& backend, const Options& options)
      : Handshake<C>(backend.communicator(), options),
        backend_(backend),
        direct_(DirectTransport<C>(backend, *this), options),
        staged_(communicator, options),
        broadcast_(communicator, options),
        may_be_eager_(options.eager && communicator.is_shared) {}

  void load(const Schedule& schedule) {
    schedule_ = &schedule;
    is_eager_ = may_be_eager_ && eager_.load(schedule, Tuning::eager_bytes, communicator.size());
    if (!is_eager_ && (communicator.is_shared || schedule.local)) direct_.load(schedule);
    staged_.load(schedule);
    broadcast_.load(schedule);
    if (descriptors_.data() != nullptr || !may_be_direct()) return;
    for (const BufferSpec& buffer : schedule.buffers) buffers_ += buffer.role != BufferRole::scratch ? 1 : 0;
    descriptors_ = backend_.allocate(buffers_ * Index{sizeof(Buffer)} + ranges() * Index{sizeof(RowRange)},
                                     alignof(Buffer), false);
  }
  void unload() {
    direct_.unload();
    eager_.unload();
  }
  void set_timeout(Timeout limit) { this->timeout = limit; }
  Index workspace_bytes(Index later_elements) { return staged_.workspace_bytes(later_elements); }

  template <class A>
  void start(const Signature& called, const Arguments& arguments, Stream stream) {
    if (schedule_->local) return direct_.template start<A>(called, arguments, stream);
    communicator.connection.check();
    if (arguments.version != arguments_.version) renew(called, arguments);
    this->advance = [](RequestState& request) { return static_cast<Execution&>(request).template poll<A>(); };
    stage_ = Stage::queued;
    seen_ = {};
    this->begin();
    try_to_post<A>();
  }

  template <class A>
  void wait() {
    if (!this->active) return;
    communicator.connection.check();
    while (!this->has_turn()) {
      RequestState& first = oldest();
      if (this->timeout < first.timeout) first.timeout = this->timeout;
      communicator.connection.wait(first, [&] { return first.advance(first); });
    }
    communicator.connection.wait(*this, [this] { return poll<A>(); });
  }

  template <class A>
  bool test() {
    if (this->active) communicator.connection.check();
    while (this->active)
      if (!communicator.connection.test(oldest(), seen_)) return false;
    return true;
  }
  template <class A>
  void order(Stream) {
    wait<A>();
  }

  template <class A>
  void drop(bool unwinding) noexcept {
    if (!unwinding) goes_well([this] { wait<A>(); });
    if (std::exchange(this->active, false))
      communicator.connection.give_up({Failure::peer, threw_text(*this)});
  }

 private:
  enum class Stage { queued, eager, posted, direct, staged, broadcast };

  /// Of the communicator's calls up to this one.
  RequestState& oldest() {
    RequestState* found = this;
    for (RequestState* other = this->next; other != nullptr; other = other->next)
      if (other->group == this->group) found = other;
    return *found;
  }

  Index ranges() const { return Index{2} * communicator.size(); }
  bool is_shared(const void* data) const { return communicator.connection.host.heap.holds(data); }
  /// For a mere barrier the handshake is enough.
  bool may_be_direct() const {
    return communicator.is_shared && communicator.size() > 1 && !schedule_->local &&
           (schedule_->rounds() > 1 || !schedule_->begins_with_barrier());
  }

  unsigned access_to_offer() const {
    if (communicator.size() == 1) return all_buffers;
    if (!may_be_direct() || !is_shared(descriptors_.data())) return 0;
    unsigned access = all_buffers | outputs_only | inputs_only;
    if (direct_.workspace_bytes() > 0 && !is_shared(arguments_.workspace)) access &= ~unsigned{all_buffers};
    for (int i = 0; i < buffers_; ++i) {
      const Buffer& buffer = arguments_.buffers[i];
      const bool is_open = is_shared(buffer.data) && (buffer.table == nullptr || is_shared(buffer.table));
      if (!is_open && buffer.extents.product() > 0)
        access &= schedule_->buffers[i].role == BufferRole::input ? outputs_only : inputs_only;
    }
    return access & direct_.sufficient_access();
  }

  Descriptors show_buffers() const {
    auto* const buffers = reinterpret_cast<Buffer*>(descriptors_.data());
    auto* const shown_ranges = reinterpret_cast<RowRange*>(buffers + buffers_);
    std::uninitialized_copy_n(arguments_.buffers, buffers_, buffers);
    if (arguments_.ranges != nullptr) std::uninitialized_copy_n(arguments_.ranges, ranges(), shown_ranges);
    return {buffers, shown_ranges, arguments_.workspace,
            communicator.connection.host.segment_of(communicator.member(communicator.rank))};
  }

  [[gnu::noinline]] void renew(const Signature& called, const Arguments& arguments) {
    staged_.bind(arguments_ = arguments);
    if (is_eager_) eager_.bind(arguments);
    const unsigned access = is_eager_ ? 0 : access_to_offer();
    const std::span<const Traffic> traffic = staged_.count_traffic();
    const auto concerns = [&](int peer) {
      if (broadcast_.takes_it()) return peer == broadcast_.root() || communicator.rank == broadcast_.root();
      const Traffic between = traffic[static_cast<std::size_t>(peer)];
      // Where each call states its counts, even a count of 0 must be compared.
      return arguments.ranges != nullptr || between.sent > 0 || between.received > 0;
    };
    Handshake<C>::renew(called, access, access != 0 && may_be_direct() ? show_buffers() : Descriptors(),
                        traffic, concerns);
  }

  /// A rank that offers no access knows that the call is staged, so its first pieces go with its headers.
  template <class A>
  bool try_to_post() {
    if (!this->has_room()) return false;
    if (is_eager_) return post_eagerly<A>();
    const bool is_staged = this->offered_access == 0 && !broadcast_.takes_it();
    if (is_staged) {
      staged_.start();
      staged_.template pack_inline<A>([this](int peer) { return this->payload(peer); });
    }
    this->send_headers([&](int peer) { return is_staged ? staged_.payload_bytes(peer) : 0; });
    stage_ = Stage::posted;
    ++this->phase;
    return true;
  }

  template <class A>
  bool post_eagerly() {
    for (const int peer : this->partners)
      eager_.pack(this->copy(peer, eager_.bytes()), communicator.template launch<A>);
    this->send_headers([](int) { return 0; });
    stage_ = Stage::eager;
    ++this->phase;
    return true;
  }

  template <class A>
  bool finish_eagerly() {
    if (!this->read_headers()) return false;
    A::with_kernel(schedule_->all_rounds[0].kernel, [this]<class Kernel>(Kernel) {
      communicator.template launch<Kernel>(
          eager_.batch([this](int peer) { return this->copy(peer, eager_.bytes()); }));
    });
    for (const int peer : this->partners) communicator.release(peer);
    this->end();
    return true;
  }

  template <class A>
  bool try_to_agree() {
    if (!this->read_headers()) return false;
    ++this->phase;
    if (this->agreed_access != 0) {
      stage_ = Stage::direct;
      direct_.template start<A>(*this->signature, arguments_, {});
      return true;
    }
    stage_ = broadcast_.takes_it() ? Stage::broadcast : Stage::staged;
    if (broadcast_.takes_it()) broadcast_.template start<A>(arguments_);
    if (this->offered_access != 0) staged_.start();
    for (const int peer : this->partners)
      this->has_payload(peer) ? staged_.accept(peer, this->payload(peer)) : communicator.release(peer);
    return true;
  }

  template <class A>
  bool poll() {
    if (stage_ == Stage::queued && !try_to_post<A>()) return false;
    if (stage_ == Stage::eager) return finish_eagerly<A>();
    if (stage_ == Stage::posted && !try_to_agree<A>()) return false;
    const auto perform = [this](const auto& task) { backend_.perform(task, {}); };
    const bool complete = stage_ == Stage::direct      ? direct_.template poll<A>()
                          : stage_ == Stage::broadcast ? broadcast_.template poll<A>(arguments_)
                                                       : staged_.template poll<A>(this->phase, perform);
    if (complete) this->end();
    return complete;
  }

  Backend<C> backend_;
  const Schedule* schedule_ = nullptr;
  Arguments arguments_;
  Memory<C> descriptors_;  // of the buffers, and then the row ranges, where peers can read them
  int buffers_ = 0;
  DirectExecution<DirectTransport<C>> direct_;
  StagedPipeline<Communicator<C>> staged_;
  Broadcast<C> broadcast_;
  EagerBinding eager_;
  bool may_be_eager_;
  bool is_eager_ = false;
  Stage stage_ = Stage::queued;
  Watch seen_;
};

}  // namespace shardwright::detail::processes
