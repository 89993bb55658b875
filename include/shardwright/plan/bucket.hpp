// SPDX-License-Identifier: MIT
// The rounds that the Direct planner is filling. Tensors that are planned into one bucket share them.
#pragma once

#include "shardwright/core/schedule.hpp"

namespace shardwright::detail {

template <class T>
constexpr void move_to(List<T>& all, List<T>& more) {
  all.empty() ? void(all = std::move(more)) : all.append(more.all());
}

struct Bucket {
  enum Stage {
    first_sums,  ///< into scratch; see SumScratch
    exchange,    ///< from holders to receivers, or to the owners of slices
    share,       ///< from those owners
    forward,     ///< from the ranks that they shared with
    stages
  };

  Several<List<Send>, stages> sends;
  Several<List<Receive>, stages> receives;
  bool used[stages] = {false, true};  ///< the same on every rank

  [[gnu::noinline]] constexpr explicit Bucket(Arena* arena) {
    for (int stage = 0; stage < stages; ++stage) {
      sends[stage] = List<Send>(arena);
      receives[stage] = List<Receive>(arena);
    }
  }
  [[gnu::noinline]] constexpr ~Bucket() = default;

  /// Appends a stage to the schedule as a round. @pre used[stage]
  [[gnu::noinline]] constexpr Round& end_round(int stage, Schedule& schedule, int most_peers) {
    move_to(schedule.all_sends, sends[stage]);
    move_to(schedule.all_receives, receives[stage]);
    Round& round = schedule.end_round(most_peers);
    if (stage == share) round.dependence = Dependence::relays;
    return round;
  }
};

}  // namespace shardwright::detail
