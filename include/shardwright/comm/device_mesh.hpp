// SPDX-License-Identifier: MIT
// One rank's view of a mesh: the grid, the rank's place in it, and the way to its peers.
#pragma once

#include "shardwright/comm/cache.hpp"
#include "shardwright/comm/concepts.hpp"
#include "shardwright/layout/mesh.hpp"

namespace shardwright {
namespace detail {

/// A mesh's cache, which its copies and sub-meshes share, and which of them this one is.
template <class BackendType>
struct CacheHandle {
  std::shared_ptr<MeshCache<typename BackendType::Memory>> cache;
  int group = 0;

  [[gnu::noinline]] CacheHandle() {
    if constexpr (BackendType::caches) cache = std::make_shared<MeshCache<typename BackendType::Memory>>();
  }
  // Inlined counting of references would cost much compile time.
  [[gnu::noinline]] CacheHandle(const CacheHandle&) = default;
  [[gnu::noinline]] CacheHandle(CacheHandle&&) noexcept = default;
  [[gnu::noinline]] CacheHandle& operator=(const CacheHandle&) = default;
  [[gnu::noinline]] CacheHandle& operator=(CacheHandle&&) noexcept = default;
  [[gnu::noinline]] ~CacheHandle() = default;
};

}  // namespace detail

/// A cheap handle: copies, sub-meshes, tensors and prepared calls share the connection and keep it alive. All
/// of one rank's are used by one thread at a time.
template <detail::Backend BackendType, class MeshType>
class DeviceMesh {
 public:
  using Backend = BackendType;
  using Grid = MeshType;
  static constexpr int axes = MeshType::axes;

  DeviceMesh(Backend backend, const MeshType& grid, const Options& options = {},
             detail::CacheHandle<Backend> cache = {})
      : backend_(std::move(backend)), cache_(std::move(cache)), options_(options), grid_(grid) {
    if (grid.size() != backend_.size())
      detail::fail<UsageError>({"mesh ", detail::grid_of(grid).extents(), " needs ", grid.size(),
                                " ranks, but the group has ", backend_.size(), "."});
    detail::check_options(options);
  }

  const MeshType& grid() const { return grid_; }
  /// This rank's row-major number within this mesh.
  int rank() const { return backend_.rank(); }
  int size() const { return backend_.size(); }
  int extent(int axis) const { return grid_.extent(axis); }
  int coordinate(int axis) const { return grid_.coordinate(rank(), axis); }

  /// The ranks that share this one's coordinates on all other axes, as a mesh with the given axes in the
  /// given order. Collective: every rank of this mesh calls it.
  template <int... Axis>
  auto submesh() const {
    constexpr bool exist = sizeof...(Axis) > 0 && ((Axis >= 0 && Axis < axes) && ...);
    constexpr bool distinct = (0U + ... + (1U << (Axis & 15))) == (0U | ... | (1U << (Axis & 15)));
    static_assert(exist && distinct, "submesh: name one or more of the mesh's axes, each at most once.");
    if constexpr (exist && distinct) {
      using Part = typename detail::SubMeshOf<MeshType, Axis...>::Type;
      const detail::Grid whole = detail::grid_of(grid_);
      const Part part(whole.extent[Axis]...);
      const detail::Grid inner = detail::grid_of(part);
      detail::List<int> members;
      for (int position = 0; position < inner.size; ++position) {
        int member = rank() - whole.offset(rank(), ((1U << Axis) | ...));
        int inner_axis = 0;
        ((member += inner.coordinate(position, inner_axis++) * whole.stride[Axis]), ...);
        members.push_back(member);
      }
      detail::CacheHandle<Backend> cache = cache_;
      if constexpr (Backend::caches) {
        detail::Index named = 0;
        ((named = named << 4 | (Axis + 1)), ...);
        cache.group = cache.cache->plans.subgroup(cache.group, named);
      }
      return DeviceMesh<Backend, Part>(backend_.subset(members.all(), options_), part, options_,
                                       std::move(cache));
    }
  }

  const Options& options() const { return options_; }
  /// The same mesh with other settings.
  DeviceMesh with_options(const Options& options) const { return {backend_, grid_, options, cache_}; }

  /// Throws if a call on this mesh, or on one that shares ranks with it, has failed since it was started. On
  /// a GPU it also throws, once, if a kernel has met bad data; the mesh then goes on.
  void check() const {
    backend_.check();
    backend_.check_data();
  }

  /// Frees the plans and the memory that this rank keeps for one-shot calls, on this mesh and those that
  /// share its connection. Not collective.
  void empty_cache() const {
    if constexpr (Backend::caches) {
      cache_.cache->plans.clear();
      cache_.cache->blocks->clear();
    }
  }

  /// For the library's own use.
  const detail::CacheHandle<Backend>& cache() const { return cache_; }
  const Backend& backend() const { return backend_; }

 private:
  Backend backend_;
  detail::CacheHandle<Backend> cache_;
  Options options_;
  MeshType grid_;
};

}  // namespace shardwright
