// SPDX-License-Identifier: MIT
// Shardwright on the `moe/*` workloads, on any host back end.
#pragma once

#include <shardwright/moe.hpp>

#include "moe_workloads.hpp"

namespace bench {

/// `shared_rows`: the experts' rows are the library's memory, and not the caller's.
template <class Device, class Team>
void moe_roundtrip(const Device& mesh, Team& team, const MoeWorkload& work, const char* contender,
                   bool shared_rows) {
  namespace sw = shardwright;
  auto router = sw::moe::prepare_router(mesh, {work.experts, work.top_k, work.tokens, 2 * work.hidden});
  const std::vector<std::int32_t> ids = work.ids(mesh.rank());
  const std::vector<float> weights = work.weights();
  const sw::Shape gate{work.tokens, work.top_k};
  const auto matrix = [&](const Buffer& buffer, long rows) {
    return sw::make_view(reinterpret_cast<sw::BFloat16*>(buffer.data()), sw::Shape{rows, work.hidden});
  };
  const Buffer x(work.floats(work.tokens));
  const Buffer y(work.floats(work.tokens));
  work.fill(x, mesh.rank());
  const Buffer own_rows(shared_rows ? 0 : work.floats(router.max_rows()));
  sw::LocalTensor<sw::BFloat16, 2, Device> tensor(mesh, {shared_rows ? router.max_rows() : 0, work.hidden});
  const auto rows = shared_rows ? tensor.local() : matrix(own_rows, router.max_rows());
  const auto run = [&] {
    router.dispatch(matrix(x, work.tokens), sw::make_view(ids.data(), gate), rows);
    run_experts(team, rows.data(), router.rows());
    router.combine(rows, sw::make_view(weights.data(), gate), matrix(y, work.tokens));
  };
  measure(
      team, work.name,
      {{contender, "router", &x, &y, run, [&] { return std::memcmp(x.data(), y.data(), x.bytes()) == 0; }}});
}

/// The peers also list the slots in the order of the rows, so that is done here on the clock too.
template <class Device, class Team>
void moe_route(const Device& alone, Team& team, const MoeWorkload& work) {
  namespace sw = shardwright;
  auto router = sw::moe::prepare_router(
      alone, {work.experts, work.top_k, work.tokens, 1, sw::moe::Keep::first, work.capacity()});
  const std::vector<std::int32_t> ids = work.ids(team.rank);
  std::vector<std::int32_t> order(ids.size() + 1);
  const auto run = [&] {
    router.route(sw::make_view(ids.data(), sw::Shape{work.tokens, work.top_k}));
    const sw::moe::Place* places = router.places().data();
    std::int32_t* const by_row = order.data() + 1;
    for (std::int32_t slot = 0, slots = static_cast<std::int32_t>(work.slots()); slot < slots; ++slot)
      by_row[places[slot].row] = slot;
  };
  const auto is_right = [&] {
    std::vector<std::int32_t> expected;
    for (int expert = 0; expert < work.experts; ++expert)
      for (long slot = 0, taken = 0; slot < work.slots(); ++slot)
        if (ids[static_cast<std::size_t>(slot)] == expert && taken++ < work.capacity())
          expected.push_back(static_cast<std::int32_t>(slot));
    return router.rows() == std::ssize(expected) &&
           std::equal(expected.begin(), expected.end(), order.begin() + 1);
  };
  const Buffer none(0);
  measure(team, work.name, {{"threads", "router", &none, &none, run, is_right}});
}

}  // namespace bench
