// SPDX-License-Identifier: MIT
// Sends and receives on a back end whose calls follow one another on a stream. A send there holds up all that
// comes after it, so a ring in which every rank began with its send would stand still. Started calls are
// therefore held until the rank waits for any of them, and then enqueued in an order that all ranks share.
#pragma once

#include <bit>
#include <exception>
#include <utility>

#include "shardwright/comm/concepts.hpp"

namespace shardwright::detail {

struct HeldCall {
  void (*enqueue)(HeldCall&) = nullptr;
  HeldCall* next = nullptr;
  Index turn = 0;
};

/// One rank's, in their order.
class HeldCalls {
 public:
  void add(HeldCall& call) {
    HeldCall** link = &first_;
    while (*link != nullptr && (*link)->turn <= call.turn) link = &(*link)->next;
    call.next = std::exchange(*link, &call);
  }
  void enqueue_all() {
    while (HeldCall* const call = first_) {
      first_ = call->next;
      call->enqueue(*call);
    }
  }

  /// For an error that nobody has seen, since its request was dropped. `check` raises it, once.
  void keep(std::exception_ptr error) {
    if (!kept_) kept_ = std::move(error);
  }
  void check() {
    if (kept_) std::rethrow_exception(std::exchange(kept_, nullptr));
  }

 private:
  std::exception_ptr kept_;
  HeldCall* first_ = nullptr;
};

/// A PairExecution for a back end that has `held_calls()`.
template <class BackendType>
class GroupedExecution : public BackendType::Execution, HeldCall {
  using Base = typename BackendType::Execution;
  using Stream = typename BackendType::Stream;

 public:
  /// Senders with an even number of bits go first. At most two of those follow one another in a ring of any
  /// stride that is a power of two, so it takes a few turns, and not one for each rank.
  GroupedExecution(const BackendType& pair, const Options& options) : Base(pair, options), backend_(pair) {
    const auto sender = static_cast<unsigned>(pair.member(0));
    turn = (Index{std::popcount(sender) % 2} * max_ranks + sender) * max_ranks + pair.member(1);
  }

  template <class A>
  void start(const Signature& signature, const Arguments& arguments, Stream stream) {
    backend_.check();
    signature_ = &signature;
    arguments_ = &arguments;
    stream_ = stream;
    enqueue = [](HeldCall& call) {
      auto& own = static_cast<GroupedExecution&>(call);
      catching<Error>([&] { own.Base::template start<A>(*own.signature_, *own.arguments_, own.stream_); },
                      [&](Error&) { own.error_ = std::current_exception(); });
    };
    backend_.held_calls().add(*this);
  }

  /// Raises what went wrong with this call, whichever call's wait it was enqueued by.
  void enqueue_group() {
    backend_.held_calls().enqueue_all();
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

  template <class A>
  void wait() {
    enqueue_group();
    Base::template wait<A>();
  }
  template <class A>
  bool test() {
    enqueue_group();
    return Base::template test<A>();
  }
  template <class A>
  void order(Stream stream) {
    enqueue_group();
    Base::template order<A>(stream);
  }
  template <class A>
  void drop(bool unwinding) noexcept {
    backend_.held_calls().enqueue_all();
    if (error_) backend_.held_calls().keep(std::exchange(error_, nullptr));
    Base::template drop<A>(unwinding);
  }

 private:
  BackendType backend_;
  const Signature* signature_ = nullptr;
  const Arguments* arguments_ = nullptr;
  Stream stream_ = {};
  std::exception_ptr error_;
};

}  // namespace shardwright::detail
