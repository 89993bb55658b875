// SPDX-License-Identifier: MIT
// The standard collectives, among all ranks of a mesh in rank order. For some of a mesh's axes, pass
// `mesh.submesh<axes...>()`. All but the barrier are redistributions, so extents need not divide: parts
// follow Shard's rule. `prepare_x` takes the largest global shape; `x` runs and waits, and keeps its plan.
#pragma once

#include "shardwright/ops/prepared.hpp"
#include "shardwright/plan/exchange.hpp"

namespace shardwright {
namespace detail {

template <class T, class Reduction>
struct ReductionArithmetic {
  static_assert(op_of<Reduction> != Op::none || std::is_void_v<Reduction>,
                "the reduction is Sum, Avg, Max, Min or Product.");
  static constexpr Op op = is_reducible<T, op_of<Reduction>>() ? op_of<Reduction> : Op::none;
  using Type = Arithmetic<T, combining_op(op), op == Op::avg>;
};

}  // namespace detail

/// What the `prepare_x` functions of this header return. It is called as a Redistribution is.
template <class T, int Dims, class Device, class Reduction = void>
using Collective = detail::Prepared<T, DynShape<Dims>, typename Device::Backend, Direct,
                                    typename detail::ReductionArithmetic<T, Reduction>::Type>;

namespace detail {

/// A collective's name and the placements on its one axis.
struct Pattern {
  Signature signature;
  Placement from;
  Placement to;
  bool in_place = false;
};

inline Pattern all_gather_pattern(int dim) {
  return {{"all_gather<%>", dim}, Placement::shard(dim), {}, true};
}

inline Pattern all_reduce_pattern(Op op) {
  return {{"all_reduce<@>", 0, 0, op}, Placement::partial(op), {}, true};
}

inline Pattern reduce_scatter_pattern(int dim, Op op) {
  return {{"reduce_scatter<%, @>", dim, 0, op}, Placement::partial(op), Placement::shard(dim), true};
}

inline Pattern all_to_all_pattern(int gather_dim, int shard_dim, int ranks) {
  Cut cut = single(gather_dim == shard_dim ? unit_rule(Rule::strided, ranks) : SegmentRule{});
  return {{"shard_dim_alltoall<%, %>", gather_dim, shard_dim},
          Placement::shard(gather_dim),
          Placement::shard(shard_dim, std::move(cut))};
}

inline Pattern broadcast_pattern(int root) {
  return {{"mesh_broadcast from %", root}, Placement::only_at(root), {}, true};
}

inline Pattern scatter_pattern(int dim, int root) {
  return {{"mesh_scatter<%> from %", dim, root}, Placement::only_at(root), Placement::shard(dim)};
}

template <class BackendType>
auto plan_pattern(const BackendType& backend, const Options& options, const Pattern& pattern,
                  const Dims& shape, const ElementType& type, bool resizable) {
  const Grid line(make_dims(backend.size()));
  Move move{Layout(line), Layout(line)};
  move.from.on[0] = pattern.from;
  move.to.on[0] = pattern.to;
  return prepare_move<Direct>(backend, options,
                              {pattern.signature, std::move(move), shape, resizable, pattern.in_place}, type);
}

/// With `options` of its own it is for one shape only.
template <class T, int DimCount, class Reduction = void, class Device>
Collective<T, DimCount, Device, Reduction> prepare_pattern(const Device& mesh, const Pattern& pattern,
                                                           const Dims& shape,
                                                           const Options* options = nullptr) {
  return Collective<T, DimCount, Device, Reduction>(
      plan_pattern(mesh.backend(), options != nullptr ? *options : mesh.options(), pattern, shape,
                   element_type<T>, options == nullptr));
}

/// An input view. Its element type and dimensions follow from the output's.
template <class T, int DimCount>
using Input = std::type_identity_t<View<const T, DimCount>>;

/// The type of `pattern` tells it from all others, and its result may depend only on the mesh and the `root`.
template <class Reduction = void, class Device, class MakePattern, class T, int DimCount>
void run_pattern(const Device& mesh, const MakePattern& pattern, const Dims& shape, Input<T, DimCount> in,
                 View<T, DimCount> out, const ResourcesOf<Device>& with, int root = 0) {
  Refusal refusal(mesh.backend());
  Collective<T, DimCount, Device, Reduction> call(one_shot_call(
      mesh, {&call_kind<MakePattern>, shape, root}, with.workspace, [&](const Options& options) {
        return plan_pattern(mesh.backend(), options, pattern(), shape, element_type<T>, false);
      }));
  refusal.dismiss();
  run_to_end<typename Device::Backend>(call, in, out, with);
}

template <class BackendType>
auto plan_barrier(const BackendType& backend, const Options& options) {
  Schedule schedule({backend.rank(), 0, backend.size() == 1, true}, nullptr);
  add_barrier(schedule, backend.size());
  return std::make_shared<Call<BackendType>>(backend, options, "barrier", std::move(schedule));
}

template <class Device>
int root_at(const Device& mesh, const typename Device::Grid::Coordinates& source) {
  return or_refuse(mesh.backend(), [&] { return mesh.grid().rank_at(source); });
}

}  // namespace detail

/// Joins the ranks' parts along `Dim`, on every rank. The input may be the rank's own slice of the output.
template <int Dim, class Device, class T, int Dims>
void all_gather(const Device& mesh, detail::Input<T, Dims> in, View<T, Dims> out,
                const detail::ResourcesOf<Device>& with = {}) {
  detail::run_pattern(
      mesh, [] { return detail::all_gather_pattern(detail::checked_dim<Dim, Dims>()); }, detail::dims_of(out),
      in, out, with);
}
template <class T, int Dim, class Device, std::int64_t... E>
Collective<T, sizeof...(E), Device> prepare_all_gather(const Device& mesh, const Shape<E...>& output) {
  return detail::prepare_pattern<T, sizeof...(E)>(
      mesh, detail::all_gather_pattern(detail::checked_dim<Dim, sizeof...(E)>()), detail::dims_of(output));
}

/// Reduces the ranks' tensors, on every rank. The input may be the output.
template <class Reduction = Sum, class Device, class T, int Dims>
void all_reduce(const Device& mesh, detail::Input<T, Dims> in, View<T, Dims> out,
                const detail::ResourcesOf<Device>& with = {}) {
  detail::run_pattern<Reduction>(
      mesh, [] { return detail::all_reduce_pattern(detail::op_of<Reduction>); }, detail::dims_of(out), in,
      out, with);
}
template <class Reduction = Sum, class Device, class T, int Dims>
void all_reduce(const Device& mesh, View<T, Dims> in_place, const detail::ResourcesOf<Device>& with = {}) {
  all_reduce<Reduction>(mesh, in_place, in_place, with);
}
template <class T, class Reduction = Sum, class Device, std::int64_t... E>
Collective<T, sizeof...(E), Device, Reduction> prepare_all_reduce(const Device& mesh,
                                                                  const Shape<E...>& shape) {
  return detail::prepare_pattern<T, sizeof...(E), Reduction>(
      mesh, detail::all_reduce_pattern(detail::op_of<Reduction>), detail::dims_of(shape));
}

/// Reduces the ranks' tensors, and leaves each rank its part along `Dim`. The output may be the rank's own
/// slice of the input.
template <int Dim, class Reduction = Sum, class Device, class T, int Dims>
void reduce_scatter(const Device& mesh, detail::Input<T, Dims> in, View<T, Dims> out,
                    const detail::ResourcesOf<Device>& with = {}) {
  detail::run_pattern<Reduction>(
      mesh,
      [] {
        return detail::reduce_scatter_pattern(detail::checked_dim<Dim, Dims>(), detail::op_of<Reduction>);
      },
      detail::dims_of(in), in, out, with);
}
template <class T, int Dim, class Reduction = Sum, class Device, std::int64_t... E>
Collective<T, sizeof...(E), Device, Reduction> prepare_reduce_scatter(const Device& mesh,
                                                                      const Shape<E...>& input) {
  return detail::prepare_pattern<T, sizeof...(E), Reduction>(
      mesh,
      detail::reduce_scatter_pattern(detail::checked_dim<Dim, sizeof...(E)>(), detail::op_of<Reduction>),
      detail::dims_of(input));
}

/// The shape that `shard_dim_alltoall` gives `rank`, if each of `ranks` ranks has an input of shape `input`.
template <int GatherDim, int ShardDim, std::int64_t... E>
constexpr DynShape<sizeof...(E)> shard_dim_alltoall_shape(const Shape<E...>& input, int ranks, int rank = 0) {
  constexpr int gathered = detail::checked_dim<GatherDim, sizeof...(E)>();
  constexpr int sharded = detail::checked_dim<ShardDim, sizeof...(E)>();
  Mesh{ranks}.coordinate(rank, 0);  // refuses a rank that does not exist
  detail::Dims shape = detail::dims_of(input);
  shape[sharded] = detail::chunk(shape[sharded], ranks, rank).length;
  shape[gathered] = detail::saturated_product(shape[gathered], ranks);
  return DynShape<sizeof...(E)>(shape);
}

/// Rank `r` gets part `r` along `ShardDim` of every rank's input, joined along `GatherDim` in rank order.
template <int GatherDim, int ShardDim, class Device, class T, int Dims>
void shard_dim_alltoall(const Device& mesh, detail::Input<T, Dims> in, View<T, Dims> out,
                        const detail::ResourcesOf<Device>& with = {}) {
  constexpr int gathered = detail::checked_dim<GatherDim, Dims>();
  constexpr int sharded = detail::checked_dim<ShardDim, Dims>();
  detail::Dims joined = detail::dims_of(in).with(gathered, out.extent(gathered));
  if (gathered == sharded) joined[gathered] = detail::saturated_product(in.extent(gathered), mesh.size());
  detail::run_pattern(
      mesh, [&] { return detail::all_to_all_pattern(gathered, sharded, mesh.size()); }, joined, in, out,
      with);
}
/// `joined` is the shape of all the inputs joined along `GatherDim`.
template <class T, int GatherDim, int ShardDim, class Device, std::int64_t... E>
Collective<T, sizeof...(E), Device> prepare_shard_dim_alltoall(const Device& mesh,
                                                               const Shape<E...>& joined) {
  return detail::prepare_pattern<T, sizeof...(E)>(
      mesh,
      detail::all_to_all_pattern(detail::checked_dim<GatherDim, sizeof...(E)>(),
                                 detail::checked_dim<ShardDim, sizeof...(E)>(), mesh.size()),
      detail::dims_of(joined));
}

/// With equal counts: `shard_dim_alltoall<Dim, Dim>`.
template <int Dim = 0, class Device, class T, int Dims>
void all_to_all(const Device& mesh, detail::Input<T, Dims> in, View<T, Dims> out,
                const detail::ResourcesOf<Device>& with = {}) {
  shard_dim_alltoall<Dim, Dim>(mesh, in, out, with);
}
template <class T, int Dim = 0, class Device, std::int64_t... E>
Collective<T, sizeof...(E), Device> prepare_all_to_all(const Device& mesh, const Shape<E...>& joined) {
  return prepare_shard_dim_alltoall<T, Dim, Dim>(mesh, joined);
}

/// Overwrites `tensor` with that of the rank at coordinates `source`.
template <class Device, class T, int Dims>
void mesh_broadcast(const Device& mesh, View<T, Dims> tensor,
                    const typename Device::Grid::Coordinates& source = {},
                    const detail::ResourcesOf<Device>& with = {}) {
  const int root = detail::root_at(mesh, source);
  detail::run_pattern(
      mesh, [&] { return detail::broadcast_pattern(root); }, detail::dims_of(tensor), tensor, tensor, with,
      root);
}
/// The call's input is read only on the source, where it may be the output.
template <class T, class Device, std::int64_t... E>
Collective<T, sizeof...(E), Device> prepare_mesh_broadcast(
    const Device& mesh, const Shape<E...>& shape, const typename Device::Grid::Coordinates& source = {}) {
  return detail::prepare_pattern<T, sizeof...(E)>(
      mesh, detail::broadcast_pattern(mesh.grid().rank_at(source)), detail::dims_of(shape));
}

/// Rank `r` gets equal part `r` along `Dim` of the input of the rank at `source`. The others may pass an
/// empty input.
template <int Dim = 0, class Device, class T, int Dims>
void mesh_scatter(const Device& mesh, detail::Input<T, Dims> in, View<T, Dims> out,
                  const typename Device::Grid::Coordinates& source = {},
                  const detail::ResourcesOf<Device>& with = {}) {
  constexpr int dim = detail::checked_dim<Dim, Dims>();
  const int root = detail::root_at(mesh, source);
  detail::run_pattern(
      mesh, [&] { return detail::scatter_pattern(dim, root); },
      detail::dims_of(out).with(dim, detail::saturated_product(out.extent(dim), mesh.size())), in, out, with,
      root);
}
/// Since every rank is told the input's shape, the parts may be uneven.
template <class T, int Dim = 0, class Device, std::int64_t... E>
Collective<T, sizeof...(E), Device> prepare_mesh_scatter(
    const Device& mesh, const Shape<E...>& input, const typename Device::Grid::Coordinates& source = {}) {
  return detail::prepare_pattern<T, sizeof...(E)>(
      mesh, detail::scatter_pattern(detail::checked_dim<Dim, sizeof...(E)>(), mesh.grid().rank_at(source)),
      detail::dims_of(input));
}

/// A prepared barrier: no rank's call completes before every rank has started its own. See `Redistribution`
/// for lifetimes. Its few bytes of workspace are always its own.
template <class Device>
class Barrier {
  using Backend = typename Device::Backend;
  using With = Resources<typename Backend::Stream>;
  using A = detail::Arithmetic<char>;

 public:
  using Request = detail::Request<Backend, A>;

  Barrier() = default;
  explicit Barrier(const Device& mesh)
      : call_(detail::plan_barrier(mesh.backend(), detail::one_shot(mesh.options()))) {}
  /// For the library's own use.
  explicit Barrier(std::shared_ptr<detail::Call<Backend>> call) : call_(std::move(call)) {}
  Barrier(Barrier&&) noexcept = default;
  Barrier& operator=(Barrier&&) noexcept = default;

  void operator()(const With& with = {}) { take(with)->template run<A>(); }
  Request start(const With& with = {}) { return Request(take(with)); }

 private:
  const std::shared_ptr<detail::Call<Backend>>& take(With with) const {
    auto& call = detail::prepared_state(call_);
    detail::Refusal refusal(call.backend);
    with.workspace = {};
    call.take(with);
    if (!call.is_bound()) call.bind();
    refusal.dismiss();
    return call_;
  }

  std::shared_ptr<detail::Call<Backend>> call_;
};

template <class Device>
Barrier<Device> prepare_barrier(const Device& mesh) {
  return Barrier<Device>(mesh);
}

template <class Device>
void barrier(const Device& mesh, const detail::ResourcesOf<Device>& with = {}) {
  const auto plan = [&](const Options& options) { return detail::plan_barrier(mesh.backend(), options); };
  detail::run_to_end<typename Device::Backend>(
      Barrier<Device>(detail::one_shot_call(mesh, {&detail::call_kind<Barrier<Device>>, {}}, {}, plan)),
      with);
}

}  // namespace shardwright
