// SPDX-License-Identifier: MIT
// The one file that is compiled as C++20.
#include "resharder.hpp"

#include <shardwright/shardwright.hpp>
#include <vector>

namespace engine {

namespace sw = shardwright;
using Rows = sw::Sharding<sw::Shard<0>>;
using Columns = sw::Sharding<sw::Shard<1>>;
using Device = sw::threads::DeviceMesh<sw::DynMesh<1>>;

struct Resharder::State {
  sw::DynMesh<1> grid;
  sw::DynShape<2> shape;
  std::vector<sw::Redistribution<float, Rows, Columns, sw::DynShape<2>, Device>> calls;  // by rank
};

Resharder::Resharder(int ranks, std::int64_t rows, std::int64_t columns)
    : state_(new State{{ranks}, {rows, columns}, {}}) {
  const sw::threads::Group group(state_->grid);
  for (int rank = 0; rank < ranks; ++rank)
    state_->calls.push_back(sw::prepare<float, Rows, Columns>(group.join(rank), state_->shape));
}

Resharder::~Resharder() = default;

Resharder::Part Resharder::rows_of(int rank) const {
  const sw::Run run = sw::local_runs<Rows>(state_->grid, state_->shape, rank, 0)[0].global;
  return {run.start, run.length};
}

Resharder::Part Resharder::columns_of(int rank) const {
  const sw::Run run = sw::local_runs<Columns>(state_->grid, state_->shape, rank, 1)[0].global;
  return {run.start, run.length};
}

void Resharder::rows_to_columns(int rank, const float* rows, float* columns) {
  const auto in = sw::make_view(rows, sw::local_shape<Rows>(state_->grid, state_->shape, rank));
  const auto out = sw::make_view(columns, sw::local_shape<Columns>(state_->grid, state_->shape, rank));
  state_->calls[static_cast<std::size_t>(rank)](in, out);
}

}  // namespace engine
