// SPDX-License-Identifier: MIT
// The two ways onto the threads back end: let it start the threads, or bring them.
#pragma once

#include <exception>

#include "shardwright/backend/threads/backend.hpp"
#include "shardwright/comm/device_mesh.hpp"

namespace shardwright::detail::threads {

/// Runs the ranks of one `launch`, and works out which of their exceptions was the cause.
class Launcher {
 public:
  [[gnu::cold]] explicit Launcher(int ranks) : world_(std::make_shared<World>(ranks)) {
    thrown_.grow_to(ranks);
  }

  const std::shared_ptr<World>& world() const { return world_; }

  template <class Work>
  [[gnu::cold]] void run(const Work& work) {
    List<std::thread> threads;
    threads.reserve(thrown_.size());
    // Only a thread that cannot be made ends this: every rank runs, however early another has thrown.
    for (int rank = 0; rank < world_->size() && rank == threads.size(); ++rank) {
      attempt(rank, [&] {
        threads.push_back(std::thread([this, &work, rank] {
          attempt(rank, [&] { work(rank); });
          world_->leave(rank);
        }));
      });
    }
    for (std::thread& thread : threads) thread.join();
    raise_first_cause();
  }

 private:
  template <class Work>
  void attempt([[maybe_unused]] int rank, const Work& work) {
#if defined(__cpp_exceptions)
    try {
      work();
    } catch (const std::exception& error) {
      record(rank, error.what());
    } catch (...) {
      record(rank, "an exception that is not a std::exception");
    }
#else
    work();
#endif
  }

  [[gnu::cold, gnu::noinline]] void record(int rank, const char* what) {
    thrown_[rank] = std::current_exception();
    int none = -1;
    if (world_->rank(rank).failures_raised == 0) first_own_.compare_exchange_strong(none, rank);
    world_->fail(rank, Failure::peer, text({"rank ", rank, " threw: ", what}));
  }

  /// An exception of a rank's own goes before those that only report the group's failure.
  [[gnu::cold]] void raise_first_cause() const {
    if (!world_->has_failed()) return;
    const int first = first_own_ >= 0 ? first_own_.load() : world_->reporter();
    if (thrown_[first]) std::rethrow_exception(thrown_[first]);
    bool handled = false;
    for (int rank = 0; rank < world_->size(); ++rank) {
      if (thrown_[rank]) std::rethrow_exception(thrown_[rank]);
      handled = handled || world_->rank(rank).failures_raised > 0;
    }
    if (!handled) world_->raise_failure();
  }

  std::shared_ptr<World> world_;
  List<std::exception_ptr> thrown_;
  std::atomic<int> first_own_{-1};
};

template <class BackendType, class MeshType, class Body>
void launch(const MeshType& grid, Body& body, const Options& options) {
  Launcher launcher(grid.size());
  // The meshes outlive the threads, so that a rank that throws is reported as such, and not as having left.
  List<DeviceMesh<BackendType, MeshType>> meshes;
  meshes.reserve(grid.size());
  for (int rank = 0; rank < grid.size(); ++rank)
    meshes.push_back({BackendType(launcher.world(), rank), grid, options});
  launcher.run([&](int rank) { body(meshes[rank]); });
}

}  // namespace shardwright::detail::threads

namespace shardwright::threads {

template <class MeshType>
using DeviceMesh = shardwright::DeviceMesh<detail::threads::Backend, MeshType>;

/// For a program that owns its threads: make one Group, and let each rank's thread `join` it. The Group
/// itself may be destroyed at any time after that.
template <class MeshType>
class Group {
 public:
  explicit Group(const MeshType& grid, const Options& options = {})
      : world_(std::make_shared<detail::threads::World>(grid.size())), options_(options), grid_(grid) {}

  /// Once for each rank; it does not wait for the others. The rank has left when its last device mesh, tensor
  /// and prepared call are gone, and peers that wait for it then throw PeerError.
  DeviceMesh<MeshType> join(int rank) const {
    detail::grid_of(grid_).check_rank(rank);
    return {{world_, rank}, grid_, options_};
  }

 private:
  std::shared_ptr<detail::threads::World> world_;
  Options options_;
  MeshType grid_;
};

/// Calls `body(mesh)` on a new thread for each rank of `grid`, and joins them all. If ranks throw, their
/// peers throw PeerError at their next call or wait, and `launch` rethrows the first cause.
template <std::int64_t... E, class Body>
void launch(const Mesh<E...>& grid, Body&& body, const Options& options = {}) {
  detail::threads::launch<detail::threads::Backend>(grid, body, options);
}

}  // namespace shardwright::threads
