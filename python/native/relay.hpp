// SPDX-License-Identifier: MIT
// The far end of a rank's rings to one peer, for ranks that do not all share a host. Two threads of the
// package take slots from it and hand them to an engine, and the other way round. So the engine never holds a
// tensor, and the library never calls into Python.
#pragma once

#include <condition_variable>
#include <mutex>
#include <shardwright/backend/processes/ring_channel.hpp>

namespace shardwright::python {

/// Each direction ends with a close message. The first side to stop sends its own, and the other answers, so
/// that no thread is left waiting in the engine.
class Relay : detail::Pinned {
  using Ring = detail::processes::Ring;
  using SlotHeader = detail::processes::RingChannel::SlotHeader;
  using Lock = std::unique_lock<std::mutex>;

 public:
  /// What the peer is known to have done.
  struct News {
    bool has_left = false;
    bool has_died = false;
    std::optional<detail::Cause> failure;
  };

  explicit Relay(detail::Index slot_bytes)
      : slot_bytes_(slot_bytes),
        out_(Ring::bytes_for(slot_bytes), detail::apart, true),
        in_(Ring::bytes_for(slot_bytes), detail::apart, true),
        spare_(slot_bytes, detail::apart, false),
        ring_(in_.data(), out_.data(), slot_bytes) {}

  // For the rank.

  std::byte* outgoing_ring() const { return out_.data(); }
  std::byte* incoming_ring() const { return in_.data(); }
  /// It has filled or emptied a slot.
  void notify() {
    const Lock lock(mutex_);
    bell_.notify_all();
  }
  News news() {
    const Lock lock(mutex_);
    return news_;
  }
  void stop(const detail::Cause* cause) {
    const Lock lock(mutex_);
    if (std::exchange(is_stopped_, true)) return;
    close_.failed = cause != nullptr;
    if (cause != nullptr) close_.cause.write(*cause);
    bell_.notify_all();
  }

  // For the thread that sends.

  /// Waits for the next message, which stays valid until the next call. It is empty after the last.
  std::span<std::byte> next_to_send() {
    Lock lock(mutex_);
    if (std::exchange(is_sending_slot_, false)) ring_.pop();
    std::byte* slot = nullptr;
    bell_.wait(lock, [&] { return (slot = ring_.front()) != nullptr || is_over(); });
    if (news_.has_died || has_closed_) return {};
    if (slot == nullptr || news_.has_left) {
      has_closed_ = true;
      return std::as_writable_bytes(std::span(&close_, 1));
    }
    is_sending_slot_ = true;
    return after_mark(slot).first(sizeof(SlotHeader) + static_cast<std::size_t>(header_of(slot).length));
  }

  // For the thread that receives.

  /// Takes in the message before, and waits for room for the next. It is empty after the last.
  std::span<std::byte> next_to_receive() {
    Lock lock(mutex_);
    if (filled_ != nullptr) take_in();
    bell_.wait(lock, [&] { return (filled_ = ring_.back()) != nullptr || is_over(); });
    if (news_.has_left || news_.has_died) return {};
    if (is_stopped_) filled_ = spare_.data();
    return after_mark(filled_);
  }

  /// For either thread: the engine has failed.
  void lose_peer() {
    const Lock lock(mutex_);
    news_.has_died = !news_.has_left;
    bell_.notify_all();
  }

 private:
  struct CloseMessage {
    SlotHeader header{.bytes = -1};
    bool failed = false;
    detail::SharedCause cause{};
  };

  static const SlotHeader& header_of(const std::byte* slot) {
    return *reinterpret_cast<const SlotHeader*>(slot + Ring::mark_bytes);
  }
  std::span<std::byte> after_mark(std::byte* slot) const {
    return {slot + Ring::mark_bytes, slot + slot_bytes_};
  }
  bool is_over() const { return is_stopped_ || news_.has_left || news_.has_died; }

  void take_in() {
    if (header_of(filled_).bytes >= 0) {
      if (filled_ != spare_.data()) ring_.push();
      return;
    }
    const auto& theirs = *reinterpret_cast<const CloseMessage*>(filled_ + Ring::mark_bytes);
    news_ = {.has_left = true};
    if (theirs.failed) news_.failure = theirs.cause.read();
    bell_.notify_all();
  }

  detail::Index slot_bytes_;
  detail::host::Memory out_;
  detail::host::Memory in_;
  detail::host::Memory spare_;  // for what comes after the rank has stopped
  std::mutex mutex_;            // guards all that follows
  std::condition_variable bell_;
  Ring ring_;
  std::byte* filled_ = nullptr;
  CloseMessage close_;
  News news_;
  bool is_sending_slot_ = false;
  bool is_stopped_ = false;
  bool has_closed_ = false;
};

}  // namespace shardwright::python
