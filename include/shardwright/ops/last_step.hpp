// SPDX-License-Identifier: MIT
// Calls that end in work of the rank's own, such as a kernel that reads what has arrived.
#pragma once

#include <algorithm>

#include "shardwright/comm/failure.hpp"
#include "shardwright/ops/call.hpp"

namespace shardwright::detail {

/// On a GPU that work is enqueued when the call starts, and this marks its end. A host has nothing to mark.
template <class BackendType>
class StreamMark {
 public:
  StreamMark(const BackendType&, const Options&) {}
  static void begin(const Signature&, const Worker<BackendType>&) {}
  static void record(typename BackendType::Stream) {}
  static void wait() {}
  static bool test() { return true; }
  static void order(typename BackendType::Stream) {}
};

template <class BackendType>
  requires BackendType::stream_ordered
class StreamMark<BackendType> : public BackendType::Completion {
 public:
  StreamMark(const BackendType& backend, const Options& options)
      : BackendType::Completion(backend, options) {}
  void begin(const Signature& signature, const Worker<BackendType>& worker) {
    BackendType::Completion::begin(signature, {.timeout = worker.timeout}, worker.stream);
  }
};

/// A Request for up to two calls, and then `owner.last_step()`, which the rank's own thread takes when it
/// sees them complete. Until then the owner `is_unfinished`. Its `mark()` is a StreamMark, or null.
template <class BackendType, class A, class Owner>
class [[nodiscard]] RequestWithLastStep {
  using Part = Request<BackendType, A>;

 public:
  RequestWithLastStep() = default;
  explicit RequestWithLastStep(std::shared_ptr<Owner> owner, Part first = {}, Part second = {})
      : parts_{std::move(first), std::move(second)}, owner_(std::move(owner)) {
    owner_->is_unfinished = true;
  }
  RequestWithLastStep(RequestWithLastStep&& other) noexcept
      : parts_{std::move(other.parts_[0]), std::move(other.parts_[1])}, owner_(std::move(other.owner_)) {}
  RequestWithLastStep& operator=(RequestWithLastStep&& other) noexcept {
    if (this == &other) return *this;
    drop();
    std::ranges::move(other.parts_, parts_);
    owner_ = std::move(other.owner_);
    return *this;
  }
  ~RequestWithLastStep() { drop(); }

  // As those of a Request.

  void wait() {
    complete([](auto& part) { return part.wait(), true; }, [](auto& mark) { return mark.wait(), true; });
  }
  void wait(typename BackendType::Stream stream) {
    complete([&](auto& part) { return part.wait(stream), true; },
             [&](auto& mark) { return mark.order(stream), true; });
  }
  bool test() {
    const auto tested = [](auto& part) { return part.test(); };
    return complete(tested, tested);
  }

 private:
  /// After an error the owner is free again, and the last step is not taken.
  bool complete(const auto& part_is_done, const auto& mark_is_done) {
    if (owner_ == nullptr) return true;
    std::shared_ptr<Owner> owner = std::move(owner_);
    owner->is_unfinished = false;
    if (part_is_done(parts_[0]) && part_is_done(parts_[1]) &&
        (owner->mark() == nullptr || mark_is_done(*owner->mark())))
      return owner->last_step(), true;
    owner->is_unfinished = true;
    owner_ = std::move(owner);
    return false;
  }

  void drop() noexcept {
    if (owner_ == nullptr) return;
    owner_->is_unfinished = false;
    // Parts that are dropped leave any failure for the mesh's next call.
    for (Part& part : parts_) (void)(part = {});
    bool goes_on = std::uncaught_exceptions() <= exceptions_;
    if constexpr (BackendType::caches) goes_on = goes_on && !owner_->backend.has_failed();
    if (goes_on || BackendType::stream_ordered) goes_well([this] { wait(); });
    owner_ = nullptr;
  }

  Part parts_[2];
  std::shared_ptr<Owner> owner_;
  int exceptions_ = std::uncaught_exceptions();
};

}  // namespace shardwright::detail
