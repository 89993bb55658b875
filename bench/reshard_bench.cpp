// SPDX-License-Identifier: MIT
// One reshard beside prepared calls of Direct, which are the contender `plain`; between hosts, that is the
// same reshard told that all ranks share one: `mpirun -n RANKS reshard_bench WORKLOAD...`.
#include <deque>
#include <shardwright/mpi.hpp>
#include <shardwright/reshard.hpp>

#include "mpi_team.hpp"
#include "workloads.hpp"

namespace {

namespace sw = shardwright;
using namespace bench;
using sw::Shard, sw::Sharding;

/// `count` square tensors, each of which lies in a stretch of one input and one output.
template <class From, class To, class Grid>
void compare(MpiTeam& team, const std::string& name, const Grid& grid, long count, long side, bool shared) {
  team.require(grid.size(), name);
  const auto mesh = sw::mpi::make_mesh(MPI_COMM_WORLD, grid);
  const sw::Shape shape{side, side};
  const auto held = sw::local_shape<From>(grid, shape, mesh.rank());
  const auto wanted = sw::local_shape<To>(grid, shape, mesh.rank());
  sw::LocalTensor<float, 1, sw::mpi::DeviceMesh<Grid>> memory(
      mesh, {shared ? count * (held.size() + wanted.size()) : 0});
  const Buffer in = shared ? Buffer(memory.local().data(), count * held.size()) : Buffer(count * held.size());
  const Buffer out = shared ? Buffer(memory.local().data() + count * held.size(), count * wanted.size())
                            : Buffer(count * wanted.size());
  const auto input = [&](long i) { return sw::make_view(in.data() + i * held.size(), held); };
  const auto output = [&](long i) { return sw::make_view(out.data() + i * wanted.size(), wanted); };
  const auto each_element = [&](const auto& sharding, const auto& part_of, const auto& visit) {
    const long top = sw::local_runs(grid, shape, mesh.rank(), 0, sharding)[0].global.start;
    const long left = sw::local_runs(grid, shape, mesh.rank(), 1, sharding)[0].global.start;
    for (long i = 0; i < count; ++i) {
      const sw::View<float, 2> part = part_of(i);
      for (long row = 0; row < part.extent(0); ++row)
        for (long column = 0; column < part.extent(1); ++column)
          visit(part(row, column), value_at((i * side + top + row) * side + left + column));
    }
  };
  each_element(From(), input, [](float& value, float expected) { value = expected; });
  const auto is_right = [&] {
    bool right = true;
    each_element(To(), output, [&](float value, float expected) { right = right && value == expected; });
    return right;
  };

  sw::ReshardList list;
  std::vector<sw::DynView> inputs;
  std::vector<sw::DynView> outputs;
  std::deque<sw::Redistribution<float, From, To, sw::DynShape<2>, sw::mpi::DeviceMesh<Grid>>> calls;
  for (long i = 0; i < count; ++i) {
    list.add(std::to_string(i), {side, side}, sw::DynElement::of<float>(), {grid, From()}, {grid, To()});
    inputs.emplace_back(input(i));
    outputs.emplace_back(output(i));
    calls.push_back(sw::prepare<float, From, To>(mesh, shape));
  }
  auto reshard = sw::prepare_reshard(mesh, list);
  auto without_hosts =
      sw::prepare_reshard(mesh, list, {.hosts = std::vector<int>(static_cast<std::size_t>(grid.size()))});
  const auto one_by_one = [&] {
    if (name.starts_with("link/")) return without_hosts(inputs, outputs);
    long i = 0;
    for (auto& call : calls) {
      call(input(i), output(i));
      ++i;
    }
  };
  measure(team, name,
          {{"reshard", "batched", &in, &out, [&] { reshard(inputs, outputs); }, is_right},
           {"plain", name.starts_with("link/") ? "no host map" : "a call a tensor", &in, &out, one_by_one,
            is_right}});
}

void run(MpiTeam& team, const std::string& name) {
  using Rows = Sharding<Shard<0>>;
  using Columns = Sharding<Shard<1>>;
  const bool shared = name.find(".shared") != std::string::npos;
  if (name.starts_with("link/"))
    return compare<Sharding<Shard<0>, Shard<0>>, sw::Replicated<2>>(team, name, sw::Mesh{2, 2}, 1, 4096,
                                                                    false);
  if (name.ends_with("/1000x1KiB")) return compare<Rows, Columns>(team, name, sw::Mesh{2}, 1000, 16, shared);
  if (name.ends_with("/1000x4KiB")) return compare<Rows, Columns>(team, name, sw::Mesh{2}, 1000, 32, shared);
  if (name.ends_with("/8x16MiB")) return compare<Rows, Columns>(team, name, sw::Mesh{2}, 8, 2048, shared);
  throw std::invalid_argument("no such workload: " + name);
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MpiTeam team;
  for (int i = 1; i < argc; ++i) run(team, argv[i]);
  MPI_Finalize();
}
