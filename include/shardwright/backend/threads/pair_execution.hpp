// SPDX-License-Identifier: MIT
// A send or a receive between threads. Starting a collective may wait for a free slot, but starting one of
// these must not, since the peer may first be starting its own the other way. So it queues.
#pragma once

#include "shardwright/backend/threads/execution.hpp"

namespace shardwright::detail::threads {

/// While it is queued it is among the rank's requests, with a `turn` of 0 and its place in the queue as
/// `call`.
template <class BackendType>
class PairExecution : public Execution<BackendType> {
  using Base = Execution<BackendType>;
  using Base::backend;
  using Stream = HostBackend::Stream;

 public:
  using Base::Base;

  void set_timeout(Timeout limit) { Base::set_timeout(queued_.timeout = limit); }

  template <class A>
  void start(const Signature& called, const Arguments& arguments, Stream stream) {
    ControlBlock& own = backend().control_block(backend().rank());
    RequestList& requests = backend().requests();
    if (requests.first == nullptr || (own.queued == own.dequeued && backend().call_in_the_way() == nullptr))
      return Base::template start<A>(called, arguments, stream);
    backend().check();
    queued_.advance = [](detail::RequestState& request) {
      return static_cast<Queued&>(request).owner->template dequeue<A>();
    };
    queued_.arguments = &arguments;
    queued_.signature = &called;
    queued_.group = &own.communicator;
    queued_.call = own.queued++;
    queued_.active = true;
    queued_.next = std::exchange(requests.first, &queued_);
  }

  template <class A>
  void wait() {
    const auto finish = [this](detail::RequestState& old) {
      if (queued_.timeout < old.timeout) old.timeout = queued_.timeout;
      return backend().finish(old), true;
    };
    while (queued_.active) advance_queue(finish);
    Base::template wait<A>();
  }
  template <class A>
  bool test() {
    while (queued_.active)
      if (!advance_queue([this](detail::RequestState& old) { return backend().test(old); })) return false;
    return Base::template test<A>();
  }
  template <class A>
  void order(Stream) {
    wait<A>();
  }
  template <class A>
  void drop(bool unwinding) noexcept {
    if (queued_.active)
      unwinding ? backend().drop(queued_, true) : backend().keep_failure_of([this] { wait<A>(); });
    queued_.active = false;
    Base::template drop<A>(unwinding);
  }

 private:
  struct Queued : detail::RequestState {
    PairExecution* owner;
    const Arguments* arguments = nullptr;
  };

  template <class A>
  bool dequeue() {
    ControlBlock& own = backend().control_block(backend().rank());
    if (queued_.call != own.dequeued || backend().call_in_the_way() != nullptr) return false;
    ++own.dequeued;
    backend().requests().remove(queued_);
    Base::template start<A>(*queued_.signature, *queued_.arguments, {});
    return true;
  }

  bool advance_queue(const auto& completes) {
    backend().check();
    detail::RequestState* const old = backend().call_in_the_way();
    if (old != nullptr && !completes(*old)) return false;
    backend().requests().advance_all();
    return true;
  }

  Queued queued_{{}, this};
};

}  // namespace shardwright::detail::threads
