// SPDX-License-Identifier: MIT
// Schedules that the compiler has worked out and stored, so that `prepare` only picks one up.
#pragma once

#include <array>
#include <tuple>

#include "shardwright/plan/plan.hpp"

namespace shardwright::detail {

/// Above this, storing a schedule for every rank costs more compile time than it saves at run time.
inline constexpr int most_stored_ranks = 8;

/// A schedule's lists, in one order.
template <class S>
constexpr auto lists_of(S& schedule) {
  return std::tie(schedule.all_rounds, schedule.all_sends, schedule.all_receives, schedule.all_sources,
                  schedule.runs, schedule.buffers, schedule.members);
}
using ListIndices = std::make_index_sequence<7>;

template <class From, class To, class MeshType, class ShapeType, class Planner, bool Floats>
class ConstantPlan {
  static constexpr Schedule derive(int rank) {
    const Move move = move_between(From{}, To{}, grid_of(MeshType{}), ShapeType::dims, Floats);
    move.check(dims_of(ShapeType{}));
    return schedule_of<Planner>(move, dims_of(ShapeType{}), rank);
  }

  template <std::size_t... I>
  static constexpr std::array<std::size_t, sizeof...(I)> measure(int rank, std::index_sequence<I...>) {
    const Schedule schedule = derive(rank);
    return {std::get<I>(lists_of(schedule)).all().size()...};
  }

  template <std::size_t Size, class T>
  static constexpr std::array<T, Size> to_array(const List<T>& list) {
    std::array<T, Size> all{};
    for (int i = 0; i < list.size(); ++i) all[static_cast<std::size_t>(i)] = list[i];
    return all;
  }

  template <int Rank, std::size_t... I>
  static constexpr auto freeze(std::index_sequence<I...> lists) {
    constexpr auto sizes = measure(Rank, decltype(lists){});
    const Schedule schedule = derive(Rank);
    return std::tuple{to_array<sizes[I]>(std::get<I>(lists_of(schedule)))...,
                      static_cast<const ScheduleHeader&>(schedule)};
  }

  template <int Rank>
  static constexpr auto frozen = freeze<Rank>(ListIndices{});

  template <int Rank, std::size_t... I>
  static void thaw(Schedule& schedule, std::index_sequence<I...>) {
    static_cast<ScheduleHeader&>(schedule) = std::get<sizeof...(I)>(frozen<Rank>);
    (std::get<I>(lists_of(schedule)).append(std::get<I>(frozen<Rank>)), ...);
  }

  /// Crossing periodic cuts can make more pieces than a compiler will evaluate.
  static constexpr bool is_simple() {
    const Move move = move_between(From{}, To{}, grid_of(MeshType{}), ShapeType::dims);
    int pieces = 1;
    for (const Layout* layout : {&move.from, &move.to}) {
      for (const Placement& placement : layout->on) {
        pieces *= static_cast<int>(lesser(greater(placement.cut.size(), 1), 16));
        for (const SegmentRule& segment : placement.cut)
          if (segment.is_periodic()) return false;
        if (pieces > 16) return false;
      }
    }
    return true;
  }

 public:
  static constexpr bool is_stored() {
    if constexpr (MeshType::is_constant && ShapeType::is_constant && std::is_empty_v<From> &&
                  std::is_empty_v<To>) {
      return MeshType{}.size() <= most_stored_ranks && is_simple();
    } else {
      return false;
    }
  }

  /// @pre is_stored()
  static Schedule pick_up(int rank) {
    Schedule schedule;
    [&]<int... Rank>(std::integer_sequence<int, Rank...>) {
      ((rank == Rank ? thaw<Rank>(schedule, ListIndices{}) : void()), ...);
    }(std::make_integer_sequence<int, MeshType{}.size()>{});
    return schedule;
  }
};

}  // namespace shardwright::detail
