// SPDX-License-Identifier: MIT
// Why a mesh has failed. The first cause is kept, and every later call raises it again.
#pragma once

#include <atomic>
#include <utility>

#include "shardwright/core/error.hpp"

namespace shardwright::detail {

enum class Failure { mismatch, usage, peer, timeout, engine };

struct Cause {
  Failure kind = Failure::peer;
  std::string words;
  int code = 0;  ///< the engine's

  [[noreturn, gnu::cold]] void raise() const {
    if (kind == Failure::mismatch) detail::raise(MismatchError(words));
    if (kind == Failure::usage) detail::raise(UsageError(words));
    if (kind == Failure::timeout) detail::raise(TimeoutError(words));
    if (kind == Failure::engine) detail::raise(BackendError(words, code));
    detail::raise(PeerError(words));
  }
};

/// A Cause in memory that processes share, where it begins as zeros. Long words are cut.
struct SharedCause {
  Failure kind;
  int code;
  char words[3000];

  void write(const Cause& cause) {
    kind = cause.kind;
    code = cause.code;
    cause.words.copy(words, sizeof(words) - 1);
  }
  Cause read() const { return {kind, words, code}; }
};

/// Any thread may read it, but calls to `set` must not overlap.
class FailureLatch {
 public:
  bool is_set() const { return is_set_.load(); }

  /// False if it already has a cause, which then stays.
  [[gnu::cold]] bool set(Cause cause) {
    if (is_set()) return false;
    cause_ = std::move(cause);
    is_set_.store(true);
    return true;
  }

  /// @pre is_set()
  const Cause& cause() const { return cause_; }
  /// For what is learnt after the failure. @pre No other thread reads the latch.
  void add_words(const std::string& more) { cause_.words += more; }

 private:
  std::atomic<bool> is_set_{false};
  Cause cause_;
};

/// For destructors: false if `work()` raised an error, which the mesh's next call will raise again.
bool goes_well(const auto& work) noexcept {
  return catching<Error>([&] { return work(), true; }, [](Error&) { return false; });
}

}  // namespace shardwright::detail
