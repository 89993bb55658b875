// SPDX-License-Identifier: MIT
// Shardwright's router on threads: `moe_bench WORKLOAD...`.
#include "moe_contender.hpp"
#include "thread_team.hpp"

int main(int argc, char** argv) {
  for (int i = 1; i < argc; ++i) {
    const bench::MoeWorkload work(argv[i]);
    bench::Meeting meeting;
    shardwright::threads::launch(shardwright::Mesh{2, 1}, [&](const auto& mesh) {
      bench::ThreadTeam team(meeting, mesh.rank(), mesh.size());
      if (work.kind == "route") return bench::moe_route(mesh.template submesh<1>(), team, work);
      bench::moe_roundtrip(mesh.template submesh<0>(), team, work, "threads", false);
    });
  }
}
