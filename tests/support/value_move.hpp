// SPDX-License-Identifier: MIT
// Runs a move whose placements are read at run time, through the same planners and executors as the typed
// calls. `hosts` need not be true.
#pragma once

#include <shardwright/plan/hosts.hpp>

#include "support/device_data.hpp"

namespace testing {

template <class T, class Planner>
std::vector<T> run_move(const Line& mesh, const sw::detail::Move& move, const sw::detail::Dims& shape,
                        const std::vector<T>& input, std::span<const int> hosts = {}) {
  using namespace sw::detail;
  move.check(shape);
  Schedule schedule = schedule_of<Planner>(move, shape, mesh.rank());
  if (hosts_matter(hosts, move, shape)) schedule = schedule_across(hosts, move, shape, mesh.rank(), nullptr);
  MoveCall<harness::Backend> call(mesh.backend(), mesh.options(),
                                  redistribution_recipe<Planner>(Move(move), shape, false), element_type<T>,
                                  std::move(schedule));
  const Dims from = call.schedule.buffers[input_buffer].extents;
  const Dims to = call.schedule.buffers[output_buffer].extents;
  auto in = holding(mesh, sw::Shape{from.product()}, input);
  auto out = filled(mesh, sw::Shape{to.product()}, T{-77});
  const Buffer source{buffer_of(in.local()).data, from, from.dense_strides()};
  const Buffer target{buffer_of(out.local()).data, to, to.dense_strides()};
  call.template check<void>(source, target, nullptr, {});
  const auto run = [&]<Op Reduction>() {
    using A = Arithmetic<T, Reduction, Reduction == Op::sum, true, true>;
    call.template start<A>();
    call.execution.template wait<A>();
  };
  switch (needs_between(move.from.on, move.to.on, true).reduction) {
    case Op::max: run.template operator()<Op::max>(); break;
    case Op::min: run.template operator()<Op::min>(); break;
    case Op::product: run.template operator()<Op::product>(); break;
    default: run.template operator()<Op::sum>();
  }
  return read(mesh, out.local());
}

}  // namespace testing
