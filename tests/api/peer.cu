// SPDX-License-Identifier: MIT
// The documented names of <shardwright/peer.cuh>. Its suites include this file, so that nvcc need not run
// once more.
#include <shardwright/peer.cuh>

namespace api {

namespace sw = shardwright;

inline void peer_meshes(void (*all_gather)(std::span<const std::byte>, std::span<std::byte>),
                        cudaStream_t stream, float* memory) {
  static_assert(sw::peer::max_ranks == 32);
  const sw::peer::Config config{.stream = stream, .heap_bytes = 1 << 20, .blocks = 8};
  const sw::peer::DeviceMesh<sw::DynMesh<1>> mesh =
      sw::peer::make_mesh(0, all_gather, sw::Mesh{2}, config, sw::Options{});
  sw::peer::Registration<sw::peer::DeviceMesh<sw::DynMesh<1>>> registration;
  registration = sw::peer::register_memory(mesh, memory, 64);
  sw::peer::synchronize(mesh, sw::peer::stream_of(mesh));
  sw::peer::launch(
      sw::Mesh{2}, {0, 0}, [](auto& own) { sw::peer::synchronize(own); }, {.blocks = 1}, sw::Options{});
}

}  // namespace api
