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
      return along<Part>(detail::make_dims(Axis...));
    }
  }
  /// The same with axes that are given at run time. Negative ones count from the end.
  template <std::integral... Axis>
    requires(sizeof...(Axis) > 0)
  DeviceMesh<Backend, DynMesh<sizeof...(Axis)>> submesh(Axis... axis) const {
    return along<DynMesh<sizeof...(Axis)>>(
        checked_axes(std::array<detail::Index, sizeof...(Axis)>{static_cast<detail::Index>(axis)...}));
  }
  /// The same ranks as a mesh of one axis, for when even the number of axes is known only at run time.
  DeviceMesh<Backend, DynMesh<1>> submesh(std::span<const int> named) const {
    return along<DynMesh<1>>(checked_axes(named));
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
  detail::Dims checked_axes(const auto& named) const {
    const detail::Grid whole = detail::grid_of(grid_);
    detail::Dims found;
    detail::Axes seen = 0;
    for (const detail::Index given : named) {
      const detail::Index axis = given < 0 ? given + axes : given;
      if (axis < 0 || axis >= axes || detail::has_axis(seen, static_cast<int>(axis)))
        detail::fail<UsageError>(
            {"submesh: mesh ", whole.extents(), " has no axis ", given, ", or it is named twice."});
      seen |= 1U << (found[found.count++] = axis);
    }
    if (seen == 0) detail::fail<UsageError>({"submesh: name one or more of the mesh's axes."});
    return found;
  }

  /// `Part` has an axis for each of those `named`, or one for all.
  template <class Part>
  DeviceMesh<Backend, Part> along(const detail::Dims& named) const {
    const detail::Grid whole = detail::grid_of(grid_);
    detail::Dims extents{named.count};
    detail::Axes all = 0;
    detail::Index name = 0;
    for (int i = 0; i < named.count; ++i) {
      extents[i] = whole.extent[named[i]];
      all |= 1U << named[i];
      name = name << 4 | (named[i] + 1);
    }
    const detail::Grid inner(extents);
    detail::List<int> members;
    for (int position = 0; position < inner.size; ++position) {
      int& member = members.push_back(rank() - whole.offset(rank(), all));
      for (int i = 0; i < named.count; ++i) member += inner.coordinate(position, i) * whole.stride[named[i]];
    }
    const bool is_flattened = Part::axes != named.count;
    detail::CacheHandle<Backend> cache = cache_;
    if constexpr (Backend::caches)
      cache.group = cache.cache->plans.subgroup(is_flattened ? ~cache.group : cache.group, name);
    return {backend_.subset(members.all(), options_),
            Part(is_flattened ? detail::make_dims(inner.size) : extents), options_, std::move(cache)};
  }

  Backend backend_;
  detail::CacheHandle<Backend> cache_;
  Options options_;
  MeshType grid_;
};

}  // namespace shardwright
