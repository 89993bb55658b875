// SPDX-License-Identifier: MIT
// Shardwright on the processes of one Linux host, with nothing to link: everything in shardwright.hpp, over
// shared memory.
#pragma once

#if !defined(__linux__)
#error "<shardwright/processes.hpp> needs Linux."
#endif

#include "shardwright/backend/processes/backend.hpp"
#include "shardwright/backend/processes/launcher.hpp"
#include "shardwright/backend/processes/local_channel.hpp"
#include "shardwright/backend/processes/rendezvous.hpp"
#include "shardwright/plan/hosts.hpp"
#include "shardwright/shardwright.hpp"

namespace shardwright::processes {

inline constexpr int max_ranks = 1024;

/// Ranks may differ in it.
struct Config {
  /// The most shared memory that this rank takes for its tensors and their rings. Past it, tensors are
  /// private and calls are slower.
  std::int64_t shared_bytes = INT64_MAX;
};

}  // namespace shardwright::processes

namespace shardwright::detail::processes {

using LocalBackend = Backend<LocalChannel>;
static_assert(detail::Backend<LocalBackend>);

inline void check_ranks(int rank, int ranks) {
  if (ranks > shardwright::processes::max_ranks)
    fail<LimitError>(
        {"processes: a mesh has at most ", shardwright::processes::max_ranks, " ranks, not ", ranks, "."});
  if (rank < 0 || rank >= ranks)
    fail<UsageError>({"processes: there is no rank ", rank, " among ", ranks, "."});
}

/// Collective. See LocalChannel for `gather`.
LocalBackend make_backend(int rank, int ranks, const auto& gather,
                          const shardwright::processes::Config& config, const Options& options) {
  check_ranks(rank, ranks);
  check_options(options);
  if (config.shared_bytes < 0)
    fail<UsageError>(
        {"processes::Config: shared_bytes is ", config.shared_bytes, ", and must not be negative."});
  LocalBackend backend(std::make_shared<LocalChannel>(rank, ranks, options.timeout, gather),
                       config.shared_bytes, Tuning::message_bytes);
  if (options.background_progress) backend.need_progress();
  return backend;
}

inline LocalBackend make_backend(const shardwright::processes::Rendezvous& where,
                                 const shardwright::processes::Config& config, const Options& options) {
  if (where.name.empty() && where.size > 1)
    fail<UsageError>({"processes::make_mesh: the Rendezvous has no name."});
  const auto gather = [&](const SegmentName& own) {
    return Meeting(where.name, where.rank, where.size, own, options.timeout).gather();
  };
  return make_backend(where.rank, where.size, gather, config, options);
}

}  // namespace shardwright::detail::processes

namespace shardwright::processes {

template <class MeshType>
using DeviceMesh = shardwright::DeviceMesh<detail::processes::LocalBackend, MeshType>;

/// Collective.
template <std::int64_t... E>
DeviceMesh<Mesh<E...>> make_mesh(const Rendezvous& rendezvous, const Mesh<E...>& grid,
                                 const Config& config = {}, const Options& options = {}) {
  if (rendezvous.size != grid.size())
    detail::fail<UsageError>({"mesh ", detail::grid_of(grid).extents(), " needs ", grid.size(),
                              " ranks, but the job has ", rendezvous.size, "."});
  return {detail::processes::make_backend(rendezvous, config, options), grid, options};
}

/// The same for ranks that can already talk. `all_gather(own, all)` is called once, and fills `all` with
/// every rank's `own` in the order of the ranks.
template <std::invocable<std::span<const std::byte>, std::span<std::byte>> AllGather, std::int64_t... E>
DeviceMesh<Mesh<E...>> make_mesh(int rank, AllGather&& all_gather, const Mesh<E...>& grid,
                                 const Config& config = {}, const Options& options = {}) {
  const auto gather = [&](const detail::processes::SegmentName& own) {
    detail::List<detail::processes::SegmentName> all;
    all.grow_to(grid.size());
    all_gather(std::span<const std::byte>(std::as_bytes(std::span(&own, 1))),
               std::as_writable_bytes(std::span(all.begin(), all.end())));
    return all;
  };
  return {detail::processes::make_backend(rank, grid.size(), gather, config, options), grid, options};
}

/// Calls `body(mesh)` in a forked process for each rank of `grid`, and waits for them all. If ranks throw or
/// die, it then throws the first cause.
template <std::int64_t... E, class Body>
void launch(const Mesh<E...>& grid, Body&& body, const Options& options = {}) {
  detail::processes::check_ranks(0, grid.size());
  detail::processes::Launcher launcher(grid.size());
  launcher.run([&](int rank) {
    auto mesh = make_mesh({launcher.name(), rank, grid.size()}, grid, {}, options);
    launcher.has_joined(rank);
    body(mesh);
  });
}

/// Ends `mesh`, with all others from its `make_mesh`, and returns where the ranks that are left can make a
/// new one. They keep their order. Collective over the ranks that are alive and have not dropped the mesh.
template <class MeshType>
Rendezvous survivors(const DeviceMesh<MeshType>& mesh) {
  const auto connection = mesh.backend().connection();
  detail::processes::LocalChannel& channel = connection->channel();
  {
    const detail::ProgressLock lock(connection->progress());
    connection->give_up(
        {detail::Failure::peer,
         detail::text({"rank ", channel.rank(), " has called processes::survivors, which ends the mesh."})});
  }
  const detail::List<int> left = channel.survivors();
  const auto rank = std::ranges::find(left, channel.rank()) - left.begin();
  return {"survivors of " + channel.name(), static_cast<int>(rank), left.size()};
}

}  // namespace shardwright::processes
