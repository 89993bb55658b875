// SPDX-License-Identifier: MIT
#include <shardwright/ops/reshard/plan.hpp>
#include <shardwright/plan/text.hpp>

#include "calls.hpp"

namespace shardwright::python {

std::string explain(const ReshardList& list, int ranks, int most_ranks) {
  std::string out;
  for (int rank = 0; rank < std::min(ranks, most_ranks); ++rank) {
    detail::reshard::ListPlan plan(list, rank);
    plan.settings = {ranks, {}, false, true, INT64_MAX};
    out += to_text(plan.schedule(), 1);  // round 0 is a barrier
  }
  return out;
}

}  // namespace shardwright::python
