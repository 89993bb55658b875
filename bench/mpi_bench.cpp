// SPDX-License-Identifier: MIT
// Shardwright on MPI: `mpirun -n RANKS mpi_bench WORKLOAD...`. The contender `shared` has the library's
// tensors, and `private` the caller's own memory.
#include <shardwright/mpi.hpp>

#include "moe_contender.hpp"
#include "mpi_team.hpp"
#include "shardings.hpp"

namespace {

using namespace bench;

template <class From, class To>
void redistribute(MpiTeam& team, const Workload& work) {
  team.require(work.ranks(), work.name);
  const auto mesh = sw::mpi::make_mesh(MPI_COMM_WORLD, grid_for<From>());
  const Matrix shape{work.rows, work.columns};
  auto x = sw::make_tensor<float, From>(mesh, shape);
  auto y = sw::make_tensor<float, To>(mesh, shape);
  auto call = sw::prepare<float, From, To>(mesh, shape);
  const auto variant = [&](const char* contender, const Buffer& in, const Buffer& out) {
    work.fill(in.data(), mesh.rank());
    return Variant{contender,
                   "prepared",
                   &in,
                   &out,
                   [&call, input = sw::make_view(in.data(), x.local().shape()),
                    output = sw::make_view(out.data(), y.local().shape())] { call(input, output); },
                   [&] { return work.is_right(out.data(), mesh.rank()); }};
  };
  const Buffer shared_in(x.local().data(), x.local().size());
  const Buffer shared_out(y.local().data(), y.local().size());
  const Buffer private_in(x.local().size());
  const Buffer private_out(y.local().size());
  measure(team, work.name,
          {variant("shared", shared_in, shared_out), variant("private", private_in, private_out)});
}

void run(MpiTeam& team, const std::string& name) {
  if (name.starts_with("moe/")) {
    team.require(2, name);
    const auto mesh = sw::mpi::make_mesh(MPI_COMM_WORLD, sw::Mesh{2});
    moe_roundtrip(mesh, team, MoeWorkload(name), "shared", true);
    return moe_roundtrip(mesh, team, MoeWorkload(name), "private", false);
  }
  const Workload work(name);
  with_shardings(work, [&]<class From, class To>(From, To) { redistribute<From, To>(team, work); });
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MpiTeam team;
  for (int i = 1; i < argc; ++i) run(team, argv[i]);
  MPI_Finalize();
}
