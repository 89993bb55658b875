// SPDX-License-Identifier: MIT
// Shardwright on the GPUs of one node, whose kernels read and write one another's memory: everything in
// shardwright.hpp, on device memory, with no NCCL. Compile with nvcc, and include this header before any use
// of CUDA's 16-bit and 8-bit floats as elements.
#pragma once

#include "shardwright/backend/peer/backend.cuh"
#include "shardwright/ops/line_gather.hpp"
#include "shardwright/shardwright.hpp"

namespace shardwright::peer {

template <class MeshType>
using DeviceMesh = shardwright::DeviceMesh<detail::peer::Backend, MeshType>;

}  // namespace shardwright::peer

namespace shardwright::detail::peer {

using shardwright::peer::Config;

/// CUDA never promises that the kernels of ranks on one GPU run together, so this tries whether they do. The
/// second call is there to block a queue that two streams share.
template <class Device>
void check_sharing(const Device& mesh) {
  Connection& connection = *mesh.backend().connection();
  if (!connection.node->members.share_gpus()) return;
  constexpr Timeout limit(10'000);
  auto meet = prepare_barrier(mesh);
  const bool met = goes_well([&] {
    meet({.timeout = limit});
    meet.start({.timeout = limit}).wait();
  });
  if (!met && connection.has_timed_out())
    connection.add_to_cause(
        " Ranks that share a GPU need a non-blocking stream each, and CUDA_DEVICE_MAX_CONNECTIONS=32. "
        "CUDA_LAUNCH_BLOCKING=1 and profilers keep their kernels from running together.");
  connection.check();
}

template <class MeshType, class AllGather>
shardwright::peer::DeviceMesh<MeshType> make_mesh(int rank, const AllGather& all_gather, const MeshType& grid,
                                                  const Config& config, const Options& options,
                                                  std::uint64_t process) {
  shardwright::peer::DeviceMesh<MeshType> mesh({rank, grid.size(), all_gather, config, options, process},
                                               grid, options);
  check_sharing(mesh);
  return mesh;
}

[[gnu::cold]] inline Cause threw_while_registered(int rank) {
  return {Failure::peer, text({"rank ", rank, " threw while it had memory registered."})};
}

/// `process_of(rank)` says which ranks may use one another's addresses.
template <class MeshType, class Body, class ProcessOf>
void launch(const MeshType& grid, const std::vector<int>& devices, Body& body, const Config& config,
            const Options& options, const ProcessOf& process_of) {
  check_settings(grid.size(), config, options);
  if (std::ssize(devices) != grid.size())
    fail<UsageError>({"peer::launch: the mesh has ", grid.size(), " ranks, but there are ", devices.size(),
                      " devices. Name one for each rank; they may repeat."});
  if (config.stream != nullptr)
    fail<UsageError>({"peer::launch makes a stream for each rank, so Config::stream must be null."});
  struct Rank {
    cuda::OwnedStream stream;
    std::optional<shardwright::peer::DeviceMesh<MeshType>> mesh;
  };
  // Freeing waits for a whole device, so meshes outlive the threads.
  std::vector<Rank> ranks(devices.size());
  threads::Launcher launcher(grid.size());
  launcher.run([&](int rank) {
    Rank& own = ranks[static_cast<std::size_t>(rank)];
    const shardwright::threads::DeviceMesh<DynMesh<1>> hosts({launcher.world(), rank}, Mesh{grid.size()});
    const auto all_gather = [&](std::span<const std::byte> bytes, std::span<std::byte> all) {
      shardwright::all_gather<0>(hosts, make_view(bytes.data(), Shape{bytes.size()}),
                                 make_view(all.data(), Shape{all.size()}));
    };
    require(cudaSetDevice(devices[static_cast<std::size_t>(rank)]), "cudaSetDevice");
    own.mesh =
        peer::make_mesh(rank, all_gather, grid, {own.stream.create(), config.heap_bytes, config.blocks},
                        options, process_of(rank));
    Connection& connection = *own.mesh->backend().connection();
    const std::shared_ptr<void> leave(nullptr, [&](void*) {
      connection.node->stop(std::uncaught_exceptions() > 0 ? FailureCode::failed : FailureCode::left);
      if (connection.has_raised()) ++launcher.world()->rank(rank).failures_raised;
      if (!connection.node->members.share_process()) own.mesh.reset();
    });
    body(*own.mesh);
    if (!connection.has_raised()) connection.ensure(connection.settle());
  });
}

}  // namespace shardwright::detail::peer

namespace shardwright::peer {

/// The mesh in which this process or thread is `rank`, on the current device. Collective.
///
/// `all_gather(std::span<const std::byte> own, std::span<std::byte> all)` gives every rank all ranks' bytes,
/// in the order of the ranks. They are in the host's memory. It is called a few times, and not kept.
/// @throws UsageError on every rank if two of the GPUs cannot address one another.
template <class AllGather, std::int64_t... E>
DeviceMesh<Mesh<E...>> make_mesh(int rank, AllGather all_gather, const Mesh<E...>& grid,
                                 const Config& config = {}, const Options& options = {}) {
  const auto gather = [&](std::span<const std::byte> own, std::span<std::byte> all) { all_gather(own, all); };
  return detail::peer::make_mesh(rank, gather, grid, config, options, detail::peer::this_process());
}

/// Calls `body(mesh)` on a new thread for each rank, with `devices[rank]` current and a new stream as the
/// mesh's, and returns when all their work has ended. Devices may repeat. It rethrows the first cause of a
/// failure.
template <std::int64_t... E, class Body>
void launch(const Mesh<E...>& grid, const std::vector<int>& devices, Body&& body, const Config& config = {},
            const Options& options = {}) {
  detail::peer::launch(grid, devices, body, config, options,
                       [](int) { return detail::peer::this_process(); });
}

/// The stream of the mesh's calls that name none.
template <class MeshType>
cudaStream_t stream_of(const DeviceMesh<MeshType>& mesh) {
  return mesh.backend().default_stream();
}

/// Waits for `stream` as cudaStreamSynchronize does, but by the mesh's deadline, and raises what has gone
/// wrong on the device. Use it after launching a graph too.
template <class MeshType>
void synchronize(const DeviceMesh<MeshType>& mesh, cudaStream_t stream) {
  mesh.backend().synchronize(stream, mesh.options().timeout);
}
template <class MeshType>
void synchronize(const DeviceMesh<MeshType>& mesh) {
  synchronize(mesh, stream_of(mesh));
}

/// While it lives, peers address the caller's memory directly. Movable, and empty by default.
///
/// Destroying it is collective, and waits for the rank's work and for its peers, by the deadline. Only then
/// may the memory be freed. A failure is left for the mesh's next call, and during unwinding it fails the
/// mesh.
template <class Device>
class Registration {
 public:
  Registration() = default;
  /// For the library's own use; see `register_memory`.
  Registration(const Device& mesh, int region) : state_(std::make_unique<State>(mesh, region)) {}

 private:
  struct State {
    Device mesh;
    int region;
    int exceptions = std::uncaught_exceptions();

    State(const Device& on, int number) : mesh(on), region(number) {}
    ~State() {
      auto& connection = *mesh.backend().connection();
      const detail::cuda::OnDevice current(connection.device);
      if (std::uncaught_exceptions() > exceptions)
        connection.record(detail::peer::threw_while_registered(connection.rank));
      if (!connection.settle()) return;  // its kernels may not have ended
      connection.node->regions.remove(region);
      detail::goes_well([&] { barrier(mesh); });
    }
  };
  std::unique_ptr<State> state_;
};

/// Lets the peers of `mesh`, and of its sub-meshes, address `bytes` from `pointer` on, which spares calls a
/// copy. They lie in one allocation of cudaMalloc's. Ranks may bring different sizes, or none. Collective.
///
/// It takes an NCCL mesh too, and does nothing there without `Config::peer_bytes`.
/// @throws UsageError on every rank if one's memory cannot be shared. The mesh goes on.
template <class Device>
  requires Device::Backend::has_peer_kernels
[[nodiscard]] Registration<Device> register_memory(const Device& mesh, const void* pointer,
                                                   std::int64_t bytes) {
  auto& connection = *mesh.backend().connection();
  if (connection.node == nullptr) return {};
  detail::peer::Regions& regions = connection.node->regions;
  const detail::cuda::OnDevice current(connection.device);
  const auto all_gather = [&](std::span<const std::byte> own, std::span<std::byte> all) {
    std::ranges::copy(detail::gather_lines(mesh, "register_memory", std::vector(own.begin(), own.end())),
                      all.begin());
  };
  const auto refuse = [](int rank, cudaError_t status) {
    if (status == cudaErrorTooManyPeers)
      detail::fail<LimitError>({"register_memory: rank ", rank, " has ", detail::peer::Regions::most - 1,
                                " registrations already. Register fewer and larger allocations."});
    detail::fail<UsageError>({"register_memory: the memory of rank ", rank,
                              " cannot be shared: ", cudaGetErrorString(status),
                              ". It must lie in one allocation that cudaMalloc made on that rank's GPU."});
  };
  detail::peer::Mapping mapping(connection.node->members, mesh.backend().group(), pointer, bytes,
                                regions.has_room() ? cudaSuccess : cudaErrorTooManyPeers, all_gather, refuse);
  return {mesh, regions.add(pointer, bytes, std::move(mapping), connection.side_stream)};
}

}  // namespace shardwright::peer
