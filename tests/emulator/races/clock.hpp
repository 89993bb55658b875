// SPDX-License-Identifier: MIT
#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

/// Vector clocks: what is known to have happened before some point of a stream or a thread.
namespace shardwright::emulator {

/// Operations that each follow the one before, as those of a stream do. A clock has one entry for them all.
struct Chain {
  std::uint64_t length = 0;
  /// Each time that a host learnt of more: the host time, and how many it then knew to have finished.
  std::vector<std::pair<std::uint64_t, std::uint64_t>> observed;
};

/// One operation. It has no chain while races are not detected.
struct Work {
  std::shared_ptr<Chain> chain;
  std::uint64_t position = 0;

  /// Whether a host knew that it had finished by this host time.
  [[nodiscard]] bool is_observed(std::uint64_t time = UINT64_MAX) const;
  auto operator<=>(const Work&) const = default;
};

/// A stretch of one thread's run. An operation that is no kernel is one stretch of one thread.
struct Epoch {
  Work work;
  std::uint64_t block = 0;
  std::uint32_t barriers = 0;  ///< that the block has passed
  std::uint32_t thread = 0;
  std::uint32_t releases = 0;  ///< that the thread has made

  [[nodiscard]] bool shares_block(const Epoch& other) const {
    return work == other.work && block == other.block;
  }
  /// Whether its block's barriers or its thread's program order put this no later than `other`.
  [[nodiscard]] bool leads_to(const Epoch& other) const {
    return shares_block(other) &&
           (barriers < other.barriers || (thread == other.thread && releases <= other.releases));
  }
  auto operator<=>(const Epoch&) const = default;
};

class Clock {
 public:
  /// What hosts have waited for. The emulator cannot see host threads synchronise with one another, so it
  /// takes all of them to know what any has learnt.
  static Clock& of_hosts();

  [[nodiscard]] bool covers(const Work& work) const;
  [[nodiscard]] bool covers(const Epoch& epoch) const;

  void join(const Clock& other);
  void add(const Work& finished);
  void add(std::vector<Epoch> ended);

  /// Tells the hosts of all that it covers.
  void observe() const;

 private:
  void prune();

  std::uint64_t host_time_ = 0;  // covers the work that was observed by then
  std::vector<Work> finished_;   // the last of each chain
  std::vector<Epoch> ended_;     // of other work; in order
};

}  // namespace shardwright::emulator
