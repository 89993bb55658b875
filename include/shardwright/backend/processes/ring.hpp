// SPDX-License-Identifier: MIT
// Messages between two ranks of one host: a ring of slots each way, in the sender's shared memory.
#pragma once

#include "shardwright/comm/request.hpp"
#include "shardwright/kernels/host/kernels.hpp"

namespace shardwright::detail::processes {

/// A slot's first cache line says that it is full, and how many of the other ring's its sender has read. So
/// while ranks take turns, a message costs its own lines and no other.
class Ring {
 public:
  static constexpr Index depth = 4;
  static constexpr Index mark_bytes = 16;

  /// Of one direction. @pre `slot_bytes`, which includes the mark, is a multiple of `apart`.
  static Index bytes_for(Index slot_bytes) { return Index{apart} + depth * slot_bytes; }

  Ring() = default;
  /// Both begin as zeros.
  Ring(std::byte* own, std::byte* theirs, Index own_slot_bytes, Index their_slot_bytes)
      : own_(own), theirs_(theirs), own_slot_bytes_(own_slot_bytes), their_slot_bytes_(their_slot_bytes) {}
  Ring(std::byte* own, std::byte* theirs, Index slot_bytes) : Ring(own, theirs, slot_bytes, slot_bytes) {}

  explicit operator bool() const { return own_ != nullptr; }

  /// The slot to fill next, or null if the peer has yet to read it.
  std::byte* back() {
    if (pushed_ - freed_ >= depth) freed_ = word(theirs_).load(std::memory_order_acquire);
    return pushed_ - freed_ < depth ? next_own() : nullptr;
  }
  void push() {
    std::byte* mark = next_own();
    word(mark + 8).store(popped_, std::memory_order_relaxed);
    word(mark).store(++pushed_, std::memory_order_release);
  }

  /// The oldest unread slot, or null.
  std::byte* front() {
    std::byte* mark = theirs_ + apart + popped_ % depth * their_slot_bytes_;
    __builtin_prefetch(mark + host::line_bytes);  // the shortest messages go on there
    if (word(mark).load(std::memory_order_acquire) <= popped_) return nullptr;
    freed_ = greater(freed_, word(mark + 8).load(std::memory_order_relaxed));
    return mark;
  }
  void pop() { word(own_).store(++popped_, std::memory_order_release); }

 private:
  static std::atomic<Index>& word(std::byte* at) { return *reinterpret_cast<std::atomic<Index>*>(at); }
  static_assert(std::atomic<Index>::is_always_lock_free);

  std::byte* next_own() const { return own_ + apart + pushed_ % depth * own_slot_bytes_; }

  std::byte* own_ = nullptr;
  std::byte* theirs_ = nullptr;
  Index own_slot_bytes_ = 0;
  Index their_slot_bytes_ = 0;
  Index pushed_ = 0;
  Index freed_ = 0;  // of those, how many the peer is known to have read
  Index popped_ = 0;
};

/// How pieces are stored into rings. Between cores that share a cache, ordinary stores are twice as fast as
/// those that go past it; between cores that do not, half as fast. A virtual machine's cores move from one
/// case to the other as it runs, so the choice follows the clock.
class SlotFiller {
 public:
  template <class A>
  void run(Batch batch) {
    Index bytes = 0;
    for (const Job& job : batch.jobs) bytes += job.elements() * job.width;
    if (bytes < least_timed_bytes) return host::Kernels<A>::run(batch);

    // Streaming must win clearly, since it also sends the reader to memory.
    const bool is_better = streamed_ > 0 && cached_ > 1.5 * streamed_;
    const bool tries_other = ++batches_ % try_other_every == first_try;
    const bool streams = is_better != tries_other;
    batch.whole_bytes = streams ? INT64_MAX : 0;
    const auto start = std::chrono::steady_clock::now();
    host::Kernels<A>::run(batch);
    const double cost = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() /
                        static_cast<double>(bytes);
    double& known = streams ? streamed_ : cached_;
    // A page fault or an interrupt only ever adds time.
    known = known == 0 || cost < known ? cost : known + (cost < 2 * known ? cost - known : known) / 4;
  }

 private:
  static constexpr Index least_timed_bytes = 32 << 10;
  /// The worse way takes twice as long, so this costs under 1%. It is a prime, to meet each step of a call.
  static constexpr unsigned try_other_every = 127;
  static constexpr unsigned first_try = 17;  ///< by when the slots' pages have been touched

  double cached_ = 0;  // seconds a byte
  double streamed_ = 0;
  unsigned batches_ = 0;
};

}  // namespace shardwright::detail::processes
