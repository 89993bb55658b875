// SPDX-License-Identifier: MIT
// Where the processes of a test meet. All run the same tests in the same order, and process r is rank r of
// every launch that has one. They meet in shared memory, asleep: most have no part in most launches, and must
// not take the cores from those that do. So all must be on one machine.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <climits>
#include <shardwright/core/error.hpp>
#include <string_view>
#include <vector>

namespace testing {

class ProcessBoard {
 public:
  int rank() const { return rank_; }
  int count() const { return count_; }

  /// Every process's `own`, until the next meeting. `between_naps` runs now and then while it waits.
  std::vector<std::string_view> meet(std::string_view own, void (*between_naps)()) {
    if (own.size() > sizeof(Tray::bytes)) throw std::length_error("too much to share");
    const unsigned meeting = board_->meetings.load();
    Tray* const trays = reinterpret_cast<Tray*>(board_ + 1) + meeting % 2 * static_cast<unsigned>(count_);
    trays[rank_].size = own.copy(trays[rank_].bytes, own.size());
    if (++board_->arrived == count_) {
      board_->arrived = 0;
      ++board_->meetings;
      ::syscall(SYS_futex, &board_->meetings, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
    }
    for (int naps = 0; board_->meetings.load() == meeting; ++naps) {
      if (naps == 30'000) std::abort();
      const timespec nap{0, 10'000'000};
      if (::syscall(SYS_futex, &board_->meetings, FUTEX_WAIT, meeting, &nap, nullptr, 0) != 0) between_naps();
    }
    std::vector<std::string_view> all;
    all.reserve(static_cast<std::size_t>(count_));
    for (int r = 0; r < count_; ++r) all.emplace_back(trays[r].bytes, trays[r].size);
    return all;
  }

  /// The same one on every process, starting at 0.
  std::atomic<int>& new_counter() { return board_->counters.at(counters_++); }

 protected:
  struct Board {
    std::atomic<unsigned> meetings;
    std::atomic<int> arrived;
    std::array<std::atomic<int>, 1022> counters;
  };

  /// Of the zeroed memory that `board_` must point to.
  std::size_t board_bytes() const {
    return sizeof(Board) + 2 * static_cast<std::size_t>(count_) * sizeof(Tray);
  }

  void require(int ranks) const {
    if (ranks > count_)
      throw std::runtime_error(
          shardwright::detail::text({"this needs ", ranks, " processes, and there are ", count_}));
  }

  int rank_ = 0;
  int count_ = 1;
  Board* board_ = nullptr;

 private:
  struct Tray {
    std::size_t size;
    char bytes[4 << 20];
  };

  std::size_t counters_ = 0;
};

}  // namespace testing
