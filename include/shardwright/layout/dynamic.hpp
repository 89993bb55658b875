// SPDX-License-Identifier: MIT
// Layouts as plain values, for lists of tensors that come from a config. Each converts from its typed form.
#pragma once

#include <algorithm>
#include <exception>
#include <numeric>

#include "shardwright/core/digest.hpp"
#include "shardwright/layout/holders.hpp"
#include "shardwright/layout/local.hpp"
#include "shardwright/layout/text.hpp"

namespace shardwright {
namespace detail {

/// The library's way into the values of this header.
struct Inside {
  template <class Value>
  static const auto& of(const Value& value) {
    return value.inside_;
  }
};

/// Returns `work()`. An error of that keeps its type, and its message begins with `context()`.
auto with_context(const auto& work, const auto& context) {
  return catching<Error>(work, [&](std::runtime_error& error) -> decltype(work()) {
    error = std::runtime_error(text({context(), ": ", error.what()}));
    std::rethrow_exception(std::current_exception());
  });
}

/// A scalar counts as one element along one dimension.
inline Dims dims_from(const std::vector<Index>& extents, const char* what) {
  if (std::ssize(extents) > max_dims)
    fail<LimitError>({what, " has ", extents.size(), " extents, and the limit is ", max_dims, "."});
  Dims dims{extents.empty() ? 1 : static_cast<int>(extents.size()), {1}};
  std::ranges::copy(extents, dims.at);
  check_shape(dims);
  return dims;
}

/// A layout on some ranks of a group.
struct GroupLayout {
  Layout layout;
  std::vector<int> ranks;  ///< in the group, for each rank of the mesh

  /// In the mesh; -1 if it has no part in it.
  int position_of(int rank) const {
    const auto found = std::ranges::find(ranks, rank);
    return found == ranks.end() ? -1 : static_cast<int>(found - ranks.begin());
  }

  /// With dimensions counted from 0, and checked against `shape`.
  GroupLayout fitted_to(const Dims& shape) const {
    GroupLayout fitted = *this;
    for (int axis = 0; axis < layout.grid.axes; ++axis)
      if (dim_exists(layout.on[axis].dim, shape.count))
        fitted.layout.on[axis].dim = wrap_dim(layout.on[axis].dim, shape.count);
    check_layout(fitted.layout, shape);
    return fitted;
  }

  Dims local_dims(const Dims& shape, int rank) const {
    const int position = position_of(rank);
    return position < 0 ? Dims{shape.count} : layout.local_dims(shape, position);
  }

  /// Only the ranks at one `coordinate` of an axis, which becomes Replicate. @pre It cuts nothing.
  GroupLayout at(int axis, int coordinate) const {
    GroupLayout part{layout, {}};
    part.layout.grid = Grid(layout.grid.extents().with(axis, 1));
    part.layout.on[axis] = {};
    for (int position = 0; position < layout.grid.size; ++position)
      if (layout.grid.coordinate(position, axis) == coordinate)
        part.ranks.push_back(ranks[static_cast<std::size_t>(position)]);
    return part;
  }
};

inline std::uint64_t layout_digest(const GroupLayout& placed, std::uint64_t digest) {
  const auto add = [&](Index value) { digest = digest_of_number(value, digest); };
  for (const int extent : placed.layout.grid.extent) add(extent);
  for_each_value(placed.layout, add);
  for (const int rank : placed.ranks) add(rank);
  return digest;
}

[[gnu::cold, gnu::noinline]] inline std::string to_text(const GroupLayout& placed) {
  std::string out = text({to_text(placed.layout), " on mesh ", placed.layout.grid.extents(), " of ranks"});
  for (const int rank : placed.ranks) out += text({" ", rank});
  return out;
}

}  // namespace detail

/// Any cut: `Units{64}`, or `DynCut::segments({{768, Units{64}}, {256, Repeated{64}}})`.
class DynCut {
 public:
  template <detail::AnyCut Cut>
  DynCut(const Cut& cut) : inside_(detail::cut_of(cut)) {}

  /// Extents, end to end, each with its cut.
  static DynCut segments(const std::vector<std::pair<std::int64_t, DynCut>>& each) {
    DynCut joined = Chunks{};
    joined.inside_.clear();
    for (const auto& [extent, cut] : each) {
      if (extent < 0 || cut.inside_[0].extent != detail::SegmentRule::whole)
        detail::fail<ShapeError>({"a segment has an extent of 0 or more, and a cut other than segments."});
      joined.inside_.push_back(cut.inside_[0]).extent = extent;
    }
    if (each.empty()) detail::fail<ShapeError>({"DynCut::segments: there must be one segment or more."});
    return joined;
  }

  /// Index i goes to each of the coordinates `holders[i]`, as experts do under `moe::Config::holders`.
  static DynCut held_by(const std::vector<std::vector<int>>& holders) {
    if (holders.empty()) detail::fail<ShapeError>({"DynCut::held_by: there must be one index or more."});
    DynCut joined = Chunks{};
    joined.inside_.clear();
    for (const std::vector<int>& each : holders) {
      detail::SegmentRule rule = detail::holders_rule({each.begin(), each.end()});
      if (!joined.inside_.empty() && joined.inside_.back().sums == rule.sums) {
        ++joined.inside_.back().extent;
      } else {
        joined.inside_.push_back(std::move(rule)).extent = 1;
      }
    }
    return joined;
  }

 private:
  friend detail::Inside;
  detail::Cut inside_;
};

/// Any placement: `Replicate{}`, `Partial{}`, `Shard<0>{}`, or `DynPlacement::shard(dim, cut)`.
class DynPlacement {
 public:
  template <class Entry>
    requires detail::is_placement<Entry>
  DynPlacement(const Entry& entry) : inside_{detail::role_of<Entry>} {
    if constexpr (requires { entry.cut; }) inside_.cut = detail::cut_of(entry.cut);
  }

  static DynPlacement shard(int dim, const DynCut& cut = Chunks{}) {
    DynPlacement placement = Replicate{};
    placement.inside_ = detail::Placement::shard(dim, detail::Inside::of(cut));
    return placement;
  }

 private:
  friend detail::Inside;
  detail::Placement inside_;
};

/// A mesh, a placement for each of its axes, and the ranks of a group that make it up.
class DynLayout {
 public:
  /// `ranks` lists the group's rank for each of the mesh's, in row-major order; by default 0, 1, 2 and so on.
  /// `cut_order` is as CutOrder.
  DynLayout(const std::vector<std::int64_t>& mesh, const std::vector<DynPlacement>& placements,
            std::vector<int> ranks = {}, const std::vector<int>& cut_order = {})
      : inside_{detail::Layout(detail::Grid(detail::dims_from(mesh, "a mesh"))), std::move(ranks)} {
    detail::Layout& layout = inside_.layout;
    if (mesh.empty() || placements.size() != mesh.size())
      detail::fail<ShapeError>({"DynLayout: a mesh of ", mesh.size(), " axes was given ", placements.size(),
                                " placements. It needs an axis or more, and one placement for each."});
    for (int axis = 0; axis < layout.grid.axes; ++axis)
      layout.on[axis] = detail::Inside::of(placements[static_cast<std::size_t>(axis)]);
    if (!cut_order.empty() && !std::is_permutation(cut_order.begin(), cut_order.end(), layout.order,
                                                   layout.order + layout.grid.axes))
      detail::fail<ShapeError>({"DynLayout: the cut order must name each of ", mesh.size(), " axes once."});
    std::ranges::copy(cut_order, layout.order);
    check_ranks();
  }

  template <class MeshType, class S>
    requires detail::is_sharding<S>
  DynLayout(const MeshType& mesh, const S& sharding, std::vector<int> ranks = {})
      : inside_{{}, std::move(ranks)} {
    if constexpr (detail::sharding_fits<S, MeshType::axes, max_dims>())
      inside_.layout = detail::layout_of(sharding, detail::grid_of(mesh), 0);
    check_ranks();
  }

  /// For the library's own use.
  explicit DynLayout(detail::GroupLayout placed) : inside_(std::move(placed)) { check_ranks(); }

  /// Whether a rank of the group is in the mesh.
  bool has(int rank) const { return inside_.position_of(rank) >= 0; }

  /// The shape of that rank's part; all 0 if it is not in the mesh.
  std::vector<std::int64_t> local_shape(const std::vector<std::int64_t>& shape, int rank) const {
    const detail::Dims whole = detail::dims_from(shape, "a shape");
    const detail::Dims part = inside_.fitted_to(whole).local_dims(whole, rank);
    return {part.at, part.at + shape.size()};
  }

  /// The indices along `dim` that it holds; none if it holds none.
  std::vector<HeldRun> local_runs(const std::vector<std::int64_t>& shape, int rank, int dim) const {
    const detail::Dims whole = detail::dims_from(shape, "a shape");
    dim = detail::dim_of("local_runs", whole, dim, static_cast<int>(shape.size()));
    const detail::GroupLayout fitted = inside_.fitted_to(whole);
    if (!has(rank)) return {};
    const auto holding = detail::holding_of(fitted.layout, dim, whole[dim], inside_.position_of(rank));
    return {holding.runs.begin(), holding.runs.end()};
  }

 private:
  void check_ranks() {
    std::vector<int>& ranks = inside_.ranks;
    const detail::Grid& grid = inside_.layout.grid;
    if (ranks.empty()) {
      ranks.resize(static_cast<std::size_t>(grid.size));
      std::iota(ranks.begin(), ranks.end(), 0);
    }
    if (std::ssize(ranks) != grid.size)
      detail::fail<UsageError>({"DynLayout: mesh ", grid.extents(), " needs ", grid.size, " ranks, but ",
                                ranks.size(), " are listed."});
    std::vector<int> sorted = ranks;
    std::ranges::sort(sorted);
    const auto repeated = std::ranges::adjacent_find(sorted);
    if (sorted[0] < 0 || repeated != sorted.end())
      detail::fail<UsageError>(
          {"DynLayout: rank ", sorted[0] < 0 ? sorted[0] : *repeated, " is negative or listed twice."});
  }

  friend detail::Inside;
  detail::GroupLayout inside_;
};

/// As the library's messages quote it. `parse_layout` reads it back.
inline std::string to_string(const DynLayout& layout) { return to_text(detail::Inside::of(layout)); }

}  // namespace shardwright
