// SPDX-License-Identifier: MIT
// The shift along a mesh axis: each rank's tensor goes to the rank that lies so many coordinates on, and
// round the end. Ranks may differ in dimension 0, as the blocks of an uneven sequence do.
#pragma once

#include <vector>

#include "shardwright/ops/collectives.hpp"

namespace shardwright {
namespace detail {

template <class BackendType>
class ShiftCall : public Call<BackendType> {
 public:
  ShiftCall(const BackendType& group, const Options& options, const Signature& name, int to, int from,
            const Dims& largest, const ElementType& type)
      : Call<BackendType>(group, options, name.of(type, largest.with(0, 0)),
                          plan(group.rank(), to, from, largest, type)),
        ranges_(2 * static_cast<std::size_t>(group.size())),
        sent_(ranges_[static_cast<std::size_t>(range_sent_to(to))]),
        received_(ranges_[static_cast<std::size_t>(range_received_from(from))]) {
    this->arguments.ranges = ranges_.data();
  }

  void check(const Buffer& in, const Buffer& out, const Resources<typename BackendType::Stream>& with) {
    Refusal refusal(this->backend);
    this->take(with);
    if (!this->is_bound() || in != this->buffers[input_buffer] || out != this->buffers[output_buffer]) {
      const Dims& largest = this->schedule.buffers[input_buffer].extents;
      for (const Dims& shape : {in.extents, out.extents})
        if (shape[0] > largest[0] || shape.with(0, largest[0]) != largest)
          this->template refuse<ShapeError>({"a view has shape ", shape, ", but the call was prepared for ",
                                             largest, ", of which only dimension 0 may be smaller."});
      if (this->schedule.all_sends.empty()) this->check_extents("output", out, in.extents);
      const Index width = this->signature.type.bytes;
      this->check_memory({{"input", in, width}}, {{"output", out, width}, this->workspace()});
      sent_.count = in.extents[0];
      received_.count = out.extents[0];
      this->bind(in, out);
    }
    refusal.dismiss();
  }

 private:
  static Schedule plan(int rank, int to, int from, const Dims& largest, const ElementType& type) {
    Schedule schedule(rank, largest, largest, nullptr);
    add_row_send(schedule, to, input_buffer, output_buffer, largest);
    add_row_receive(schedule, from, input_buffer, output_buffer, largest);
    schedule.end_round(1);
    schedule.set_type(type);
    return schedule;
  }

  std::vector<RowRange> ranges_;
  RowRange& sent_;
  RowRange& received_;
};

/// The `axis`, counted from 0, and the `offset`, from 0 to below its extent.
template <class Device>
std::pair<int, int> checked_shift(const Device& mesh, int axis, int offset) {
  const Grid grid = grid_of(mesh.grid());
  if (!dim_exists(axis, grid.axes))
    fail<UsageError>({"shift: mesh ", grid.extents(), " has no axis ", axis, "."});
  axis = wrap_dim(axis, grid.axes);
  return {axis, (offset % grid.extent[axis] + grid.extent[axis]) % grid.extent[axis]};
}

template <class T, class Device>
auto plan_shift(const Device& mesh, const Options& options, const Dims& largest, std::pair<int, int> way) {
  is_element<T>();
  check_shape(largest, sizeof(T));
  const Grid grid = grid_of(mesh.grid());
  const auto neighbour = [&](int distance) {
    const int own = grid.coordinate(mesh.rank(), way.first);
    return mesh.rank() + ((own + distance) % grid.extent[way.first] - own) * grid.stride[way.first];
  };
  return std::make_shared<ShiftCall<typename Device::Backend>>(
      mesh.backend(), options, Signature("shift along axis % by %", way.first, way.second),
      neighbour(way.second), neighbour(grid.extent[way.first] - way.second), largest, element_type<T>);
}

}  // namespace detail

/// A prepared shift; see `Redistribution` for lifetimes. The output has the shape of the sender's input.
template <class T, int Dims, class Device>
class Shift {
  using Backend = typename Device::Backend;
  using With = Resources<typename Backend::Stream>;
  using A = detail::Arithmetic<T>;

 public:
  using Request = detail::Request<Backend, A>;

  Shift() = default;
  /// For the library's own use.
  explicit Shift(std::shared_ptr<detail::ShiftCall<Backend>> call) : call_(std::move(call)) {}
  Shift(Shift&&) noexcept = default;
  Shift& operator=(Shift&&) noexcept = default;

  std::int64_t workspace_bytes() const { return detail::prepared_state(call_).workspace_bytes; }

  void operator()(View<const T, Dims> in, View<T, Dims> out, const With& with = {}) {
    detail::prepared_state(call_).check(detail::buffer_of(in), detail::buffer_of(out), with);
    call_->template run<A>();
  }
  Request start(View<const T, Dims> in, View<T, Dims> out, const With& with = {}) {
    detail::prepared_state(call_).check(detail::buffer_of(in), detail::buffer_of(out), with);
    return Request(call_);
  }

 private:
  std::shared_ptr<detail::ShiftCall<Backend>> call_;
};

/// No input or output of this rank's is longer than the `largest`.
template <class T, class Device, std::int64_t... E>
Shift<T, sizeof...(E), Device> prepare_shift(const Device& mesh, const Shape<E...>& largest, int axis = 0,
                                             int offset = 1) {
  return Shift<T, sizeof...(E), Device>(detail::plan_shift<T>(mesh, mesh.options(), detail::dims_of(largest),
                                                              detail::checked_shift(mesh, axis, offset)));
}

/// Collective.
template <class Device, class T, int Dims>
void shift(const Device& mesh, detail::Input<T, Dims> in, View<T, Dims> out, int axis = 0, int offset = 1,
           const detail::ResourcesOf<Device>& with = {}) {
  detail::Refusal refusal(mesh.backend());
  const std::pair way = detail::checked_shift(mesh, axis, offset);
  detail::Dims largest = detail::dims_of(in);
  largest[0] = detail::greater(largest[0], detail::dims_of(out)[0]);
  Shift<T, Dims, Device> call(detail::one_shot_call(
      mesh, {&detail::call_kind<Shift<T, Dims, Device>>, largest, way.second * max_axes + way.first},
      with.workspace,
      [&](const Options& options) { return detail::plan_shift<T>(mesh, options, largest, way); }));
  refusal.dismiss();
  detail::run_to_end<typename Device::Backend>(call, in, out, with);
}

}  // namespace shardwright
