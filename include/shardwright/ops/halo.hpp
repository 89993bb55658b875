// SPDX-License-Identifier: MIT
// Ghost layers: each rank keeps its part of a tensor inside a larger array, whose margins are copies of its
// neighbours' elements.
#pragma once

#include "shardwright/ops/collectives.hpp"
#include "shardwright/plan/halo.hpp"

namespace shardwright {

/// For each dimension: how many ghost layers lie before and after a rank's part, and whether the tensor's two
/// ends meet. Ghosts past an end that is not periodic are left to the caller.
template <int Dims>
struct Halo {
  std::array<std::int64_t, Dims> before = {};
  std::array<std::int64_t, Dims> after = {};
  std::array<bool, Dims> periodic = {};
};

namespace detail {

template <class BackendType>
class HaloCall : public Call<BackendType> {
 public:
  HaloCall(const BackendType& group, const Options& options, const Signature& call, Schedule&& planned,
           const HaloPlanner& planner)
      : Call<BackendType>(group, options, call, std::move(planned)) {
    this->describe_peers([&](int rank, int) { return planner.padded_dims(rank); });
  }

  template <class T, int DimCount>
  void check(const View<T, DimCount>& view, const Resources<typename BackendType::Stream>& with) {
    Refusal refusal(this->backend);
    this->take(with);
    if (!this->is_bound() || !is_buffer_of(view, this->buffers[output_buffer])) {
      const Buffer array = buffer_of(view);
      if (const Dims& padded = this->schedule.buffers[output_buffer].extents; array.extents != padded)
        this->template refuse<ShapeError>({"the array has shape ", array.extents,
                                           ", but this rank's part with its ghosts has shape ", padded,
                                           ". Size it with padded_shape()."});
      this->check_memory({}, {{"array", array, sizeof(T)}, this->workspace()});
      this->bind(array, array);
    }
    refusal.dismiss();
  }
};

/// `plan(planner)` gives the schedule.
template <class T, class Device, int DimCount>
auto plan_halo(const Device& mesh, Signature name, const Layout& layout, const Dims& shape,
               const Halo<DimCount>& halo, const auto& plan) {
  HaloWidths widths{{DimCount}, {DimCount}, {DimCount}};
  std::ranges::copy(halo.before, widths.before.at);
  std::ranges::copy(halo.after, widths.after.at);
  std::ranges::copy(halo.periodic, widths.periodic.at);
  name.add_layouts(layout, layout);
  for (const Dims& values : {widths.before, widths.after, widths.periodic})
    for (const Index value : values.at) name.digest = digest_of_number(value, name.digest);
  return with_memory_limit([&] {
    const HaloPlanner planner(layout, shape, widths);
    check_shape(planner.padded_dims(mesh.rank()), sizeof(T));
    Schedule schedule = plan(planner);
    schedule.set_type(element_type<T>);
    return std::make_shared<HaloCall<typename Device::Backend>>(
        mesh.backend(), mesh.options(), name.of(element_type<T>, shape), std::move(schedule), planner);
  });
}

}  // namespace detail

/// What `prepare_halo` returns, and with `Sum` what `prepare_halo_backward` does; see `Redistribution` for
/// lifetimes. Its calls are collective, and work in place on an array of `padded_shape()`.
template <class T, int Dims, class Device, class Reduction = void>
class HaloExchange {
  static_assert(Dims >= 1, "a halo needs a tensor with one dimension or more.");
  using Backend = typename Device::Backend;
  using With = Resources<typename Backend::Stream>;
  using A = typename detail::ReductionArithmetic<T, Reduction>::Type;

 public:
  using Request = detail::Request<Backend, A>;

  HaloExchange() = default;
  /// For the library's own use.
  explicit HaloExchange(std::shared_ptr<detail::HaloCall<Backend>> call) : call_(std::move(call)) {}
  HaloExchange(HaloExchange&&) noexcept = default;
  HaloExchange& operator=(HaloExchange&&) noexcept = default;

  std::int64_t workspace_bytes() const { return detail::prepared_state(call_).workspace_bytes; }
  /// This rank's local shape, plus the widths.
  DynShape<Dims> padded_shape() const {
    return DynShape<Dims>(detail::prepared_state(call_).schedule.buffers[detail::output_buffer].extents);
  }

  void operator()(View<T, Dims> array, const With& with = {}) {
    detail::prepared_state(call_).check(array, with);
    call_->template run<A>();
  }
  /// Until the request ends, the caller may read the rank's own part if the call only fills ghosts.
  Request start(View<T, Dims> array, const With& with = {}) {
    detail::prepared_state(call_).check(array, with);
    return Request(call_);
  }

 private:
  std::shared_ptr<detail::HaloCall<Backend>> call_;
};

/// Fills the ghosts, corners too, of a tensor of global `shape` with sharding `S`.
template <class T, class S, class Device, std::int64_t... E>
HaloExchange<T, sizeof...(E), Device> prepare_halo(const Device& mesh, const Shape<E...>& shape,
                                                   const Halo<int{sizeof...(E)}>& halo,
                                                   const S& sharding = detail::constant_sharding<S>()) {
  const detail::Index packed_below = mesh.backend().has_peer_memory() ? 256 / sizeof(T) : 0;
  return HaloExchange<T, sizeof...(E), Device>(detail::plan_halo<T>(
      mesh, "halo #", detail::checked_layout(sharding, mesh.grid(), shape), detail::dims_of(shape), halo,
      [&](const detail::HaloPlanner& planner) { return planner.forward(mesh.rank(), packed_below); }));
}

/// The transpose of that: each ghost that it would fill is added to the element that it stands for, and
/// becomes 0.
template <class T, class S, class Device, std::int64_t... E>
HaloExchange<T, sizeof...(E), Device, Sum> prepare_halo_backward(
    const Device& mesh, const Shape<E...>& shape, const Halo<int{sizeof...(E)}>& halo,
    const S& sharding = detail::constant_sharding<S>()) {
  return HaloExchange<T, sizeof...(E), Device, Sum>(detail::plan_halo<T>(
      mesh, "halo backward #", detail::checked_layout(sharding, mesh.grid(), shape), detail::dims_of(shape),
      halo, [&](const detail::HaloPlanner& planner) { return planner.backward(mesh.rank()); }));
}

}  // namespace shardwright
