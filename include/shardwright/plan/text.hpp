// SPDX-License-Identifier: MIT
// Plans as text, for people. The wording may change between releases.
#pragma once

#include <iosfwd>
#include <string>

#include "shardwright/layout/text.hpp"
#include "shardwright/plan/plan.hpp"

namespace shardwright {
namespace detail {

inline std::string to_text(const Move& move) {
  return text({to_text(move.from), " -> ", to_text(move.to), " on mesh ", move.grid().extents()});
}

inline std::string buffer_name(int buffer) {
  if (buffer >= first_scratch_buffer) return text({"scratch", buffer - first_scratch_buffer});
  return buffer == input_buffer ? "input" : "output";
}

/// As `input[0:4, 8:12 x3 every 16]`.
inline std::string to_text(const Schedule& schedule, const Region& region) {
  std::string out = buffer_name(region.buffer);
  const Box box = schedule.box(region);
  for (int dim = 0; dim < box.dims; ++dim) {
    const Run& run = box.at[dim];
    out += text({dim == 0 ? "[" : ", ", run.start, ":", run.start + run.length});
    if (run.count > 1) out += text({" x", run.count, " every ", run.stride});
  }
  return out + "]";
}

inline const char* to_text(NativeKind kind) {
  const char* const names[] = {"",           "all-gather", "reduce-scatter", "all-reduce",
                               "all-to-all", "broadcast",  "barrier"};
  return names[static_cast<int>(kind)];
}

/// Of the rounds from `first` on.
inline std::string to_text(const Schedule& schedule, int first = 0) {
  const char* const combines[] = {"", " reduce", " a share of", " zeros", " ones", " zeros"};
  Index sent = schedule.elements_sent();
  Index received = schedule.elements_received();
  for (int round = 0; round < first; ++round) {
    for (const Send& send : schedule.sends(round)) sent -= send.elements;
    for (const Receive& receive : schedule.receives(round))
      for (const Source& source : schedule.sources(receive))
        received -= source.peer != schedule.rank ? receive.elements : 0;
  }
  std::string out =
      text({"rank ", schedule.rank, " sends ", sent, " and receives ", received, " elements\n"});
  for (int round = first; round < schedule.rounds(); ++round) {
    const Native& native = schedule.all_rounds[round].native;
    out += text({"  round ", round - first});
    if (native.kind != NativeKind::none)
      out += text({native.rounds > 1 ? " and the next: " : ": ", to_text(native.kind), " among ",
                   native.member_count, " ranks"});
    out += '\n';
    for (const Send& send : schedule.sends(round))
      out += text({"    ", to_text(schedule, send.from), " -> rank ", send.peer, "\n"});
    for (const Receive& receive : schedule.receives(round)) {
      out +=
          text({"    ", to_text(schedule, receive.into), " <-", combines[static_cast<int>(receive.combine)]});
      for (const Source& source : schedule.sources(receive)) {
        out += &source == schedule.sources(receive).data() ? " " : ", ";
        out += source.peer == schedule.rank ? to_text(schedule, source.from) : text({"rank ", source.peer});
      }
      out += '\n';
    }
  }
  return out;
}

}  // namespace detail

/// One rank's schedule.
template <class From, class To, class MeshType, class ShapeType, class Planner>
std::string to_string(const Plan<From, To, MeshType, ShapeType, Planner>& plan, int rank) {
  return detail::to_text(plan.schedule(rank));
}

/// The move, and the schedules of its first 8 ranks.
template <class From, class To, class MeshType, class ShapeType, class Planner>
std::string to_string(const Plan<From, To, MeshType, ShapeType, Planner>& plan) {
  constexpr int most_ranks = 8;
  const int ranks = plan.mesh().size();
  std::string out = detail::text({detail::to_text(move_of(plan)), ", shape ", detail::dims_of(plan.shape()),
                                  ", by ", detail::planner_name<Planner>, "\n"});
  for (int rank = 0; rank < ranks && rank < most_ranks; ++rank) out += to_string(plan, rank);
  if (ranks > most_ranks) out += detail::text({"and ", ranks - most_ranks, " more ranks\n"});
  return out;
}

template <class Traits, class From, class To, class MeshType, class ShapeType, class Planner>
std::basic_ostream<char, Traits>& operator<<(std::basic_ostream<char, Traits>& stream,
                                             const Plan<From, To, MeshType, ShapeType, Planner>& plan) {
  return stream << to_string(plan);
}

}  // namespace shardwright
