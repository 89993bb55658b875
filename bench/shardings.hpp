// SPDX-License-Identifier: MIT
// The library's types for a workload's name.
#pragma once

#include <shardwright/shardwright.hpp>

#include "workloads.hpp"

namespace bench {

namespace sw = shardwright;
using sw::Shard, sw::Sharding;
using P = sw::Partial;
using R = sw::Replicate;
using S0 = Shard<0>;
using S1 = Shard<1>;
using Matrix = sw::DynShape<2>;

template <class From>
auto grid_for() {
  return sw::DynMesh<From::axes>(sw::detail::Dims{From::axes, {2, 2}});
}

/// Calls `run(from, to)`.
template <class Run>
void with_shardings(const Workload& work, const Run& run) {
  if (work.pair == "S0-R") return run(Sharding<S0>{}, Sharding<R>{});
  if (work.pair == "S1-R") return run(Sharding<S1>{}, Sharding<R>{});
  if (work.pair == "S0-S1") return run(Sharding<S0>{}, Sharding<S1>{});
  if (work.pair == "P-R") return run(Sharding<P>{}, Sharding<R>{});
  if (work.pair == "P-S0") return run(Sharding<P>{}, Sharding<S0>{});
  if (work.pair == "P-S1") return run(Sharding<P>{}, Sharding<S1>{});
  if (work.pair == "S0S1-S1S0") return run(Sharding<S0, S1>{}, Sharding<S1, S0>{});
  if (work.pair == "S0S0-RS1") return run(Sharding<S0, S0>{}, Sharding<R, S1>{});
  if (work.pair == "PS0-S1R") return run(Sharding<P, S0>{}, Sharding<S1, R>{});
  throw std::invalid_argument("no such workload: " + work.name);
}

}  // namespace bench
