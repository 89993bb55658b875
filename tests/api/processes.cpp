// SPDX-License-Identifier: MIT
// The documented names of <shardwright/processes.hpp>.
#include <shardwright/processes.hpp>

namespace api {

namespace sw = shardwright;

void process_meshes() {
  const sw::processes::Rendezvous job = sw::processes::from_environment();
  const sw::processes::DeviceMesh<sw::DynMesh<1>> line = sw::processes::make_mesh(job, sw::Mesh{job.size});
  const sw::processes::Config config{.shared_bytes = 0};
  const sw::processes::Rendezvous rest = sw::processes::survivors(line);
  sw::processes::make_mesh({rest.name, rest.rank, rest.size}, sw::Mesh<1, 2>{}, config, sw::Options{});
  const auto all_gather = [](std::span<const std::byte>, std::span<std::byte>) {};
  sw::processes::make_mesh(0, all_gather, sw::Mesh<2>{}, config, sw::Options{});
  sw::processes::launch(sw::Mesh{sw::processes::max_ranks}, [](auto&) {}, sw::Options{});
}

}  // namespace api
