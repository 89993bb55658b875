// SPDX-License-Identifier: MIT
// Modelled time, in microseconds. The formulas and the default constants are PyTorch's.
#pragma once

#include <limits>

#include "shardwright/plan/plan.hpp"

namespace shardwright {

/// Bandwidths are in GiB/s and latencies in microseconds.
struct CostConstants {
  double base_latency = 6.6;  ///< of any collective
  double local_bandwidth = 87.7;
  double local_latency = 0.6;  ///< of one hop
  double remote_bandwidth = 87.7 * 0.22;
  double remote_latency = 2.7;
};

/// The link along each axis of a mesh. Its fields can be set freely, from measurements for one.
struct MeshTopoInfo {
  int axes = 0;
  int devices[max_axes] = {};
  double bandwidth[max_axes] = {};
  double latency[max_axes] = {};
  double base_latency = 0;

  /// Ranks fill hosts in order, so an axis is remote if it and the axes after it span more than one host.
  template <std::int64_t... M>
  constexpr MeshTopoInfo(const Mesh<M...>& mesh, int devices_per_host, const CostConstants& constants = {})
      : MeshTopoInfo(detail::grid_of(mesh), devices_per_host, constants) {}

  constexpr MeshTopoInfo(const detail::Grid& grid, int devices_per_host, const CostConstants& constants = {})
      : axes(grid.axes), base_latency(constants.base_latency) {
    if (devices_per_host < 1)
      detail::fail<UsageError>({"MeshTopoInfo: a host has at least one device, not ", devices_per_host, "."});
    for (int axis = 0; axis < axes; ++axis) {
      const bool remote = grid.extent[axis] * grid.stride[axis] > devices_per_host;
      devices[axis] = grid.extent[axis];
      bandwidth[axis] = remote ? constants.remote_bandwidth : constants.local_bandwidth;
      latency[axis] = remote ? constants.remote_latency : constants.local_latency;
    }
  }
};

namespace detail {

inline constexpr double bytes_per_gib = 1 << 30;

constexpr Grid grid_of(const MeshTopoInfo& topology) {
  Dims extents{topology.axes};
  for (int axis = 0; axis < topology.axes; ++axis) extents[axis] = topology.devices[axis];
  return Grid(extents);
}

constexpr void check_topology(const MeshTopoInfo& topology, const Grid& grid) {
  if (grid_of(topology).extents() != grid.extents())
    fail<UsageError>({"the MeshTopoInfo is of mesh ", grid_of(topology).extents(),
                      ", but the plan is for mesh ", grid.extents(), "."});
}

/// `laps` trips round a ring along `axis`.
constexpr double ring_cost(double gib, const MeshTopoInfo& topology, int axis, int laps) {
  grid_of(topology).check_axis(axis);
  const int hops = laps * (topology.devices[axis] - 1);
  return topology.base_latency + hops * topology.latency[axis] +
         gib * hops / topology.devices[axis] / topology.bandwidth[axis] * 1e6;
}

}  // namespace detail

/// The bytes of a whole tensor.
template <class T, std::int64_t... E>
constexpr std::int64_t spec_to_bytes(const Shape<E...>& shape) {
  return detail::tensor_bytes(detail::dims_of(shape), sizeof(T));
}

/// `gib` is the size of the full buffer: an all-gather's output, a reduction's input.
constexpr double allgather_cost(double gib, const MeshTopoInfo& topology, int axis) {
  return detail::ring_cost(gib, topology, axis, 1);
}
constexpr double reduce_scatter_cost(double gib, const MeshTopoInfo& topology, int axis) {
  return detail::ring_cost(gib, topology, axis, 1);
}
constexpr double allreduce_cost(double gib, const MeshTopoInfo& topology, int axis) {
  return detail::ring_cost(gib, topology, axis, 2);
}

namespace detail {

constexpr double axis_by_axis_cost(const Move& move, Index bytes, const MeshTopoInfo& topology) {
  check_topology(topology, move.grid());
  double gib = static_cast<double>(bytes) / move.grid().count(move.from.axes_of(Kind::shard)) / bytes_per_gib;
  bool replicated = true;
  for (const Placement& placement : move.from.on)
    replicated = replicated && placement.kind == Kind::replicate;
  double total = 0;
  for (int axis = 0; !replicated && axis < topology.axes; ++axis) {
    const Placement& source = move.from.on[axis];
    const Placement& target = move.to.on[axis];
    const Kind from = source.kind, to = target.kind;
    if (from == to && source.dim == target.dim && source.cut == target.cut) continue;
    if (from == Kind::shard && to == Kind::partial) return std::numeric_limits<double>::infinity();
    if (from == Kind::shard) {
      if (to == Kind::replicate) gib *= topology.devices[axis];
      total += allgather_cost(gib, topology, axis) + (to == Kind::shard ? 1 : 0);
    } else if (from == Kind::partial && to == Kind::replicate) {
      total += allreduce_cost(gib, topology, axis);
    } else if (from == Kind::partial && to == Kind::shard) {
      total += reduce_scatter_cost(gib, topology, axis);
      gib /= topology.devices[axis];
    }
  }
  return total;
}

/// One direction of one rank's traffic in a round: a hop's latency for each peer, and the bytes' time.
struct TrafficClock {
  const MeshTopoInfo& topology;
  const Grid& grid;
  int rank;
  double gib_each;
  double time = 0;
  List<bool> met = {};

  constexpr void add(int peer, Index elements) {
    if (peer == rank) return;
    double bandwidth = (std::numeric_limits<double>::max)();
    double latency = 0;
    for (int axis = 0; axis < grid.axes; ++axis) {
      if (grid.coordinate(peer, axis) == grid.coordinate(rank, axis)) continue;
      bandwidth = topology.bandwidth[axis] < bandwidth ? topology.bandwidth[axis] : bandwidth;
      latency = topology.latency[axis] > latency ? topology.latency[axis] : latency;
    }
    if (time == 0) time = topology.base_latency;
    met.grow_to(peer + 1);
    time += (std::exchange(met[peer], true) ? 0 : latency) +
            static_cast<double>(elements) * gib_each / bandwidth * 1e6;
  }
};

/// For each round, the slowest rank's time. It calls `schedule_for(rank)` once for each rank, in order.
template <class ScheduleFor>
constexpr List<double> round_costs(const Grid& grid, const MeshTopoInfo& topology, Index element_bytes,
                                   const ScheduleFor& schedule_for) {
  check_topology(topology, grid);
  List<double> slowest;
  for (int rank = 0; rank < grid.size; ++rank) {
    const Schedule schedule = schedule_for(rank);
    for (int round = 0; round < schedule.rounds(); ++round) {
      TrafficClock sending{topology, grid, rank, static_cast<double>(element_bytes) / bytes_per_gib};
      TrafficClock receiving = sending;
      for (const Send& send : schedule.sends(round)) sending.add(send.peer, send.elements);
      for (const Receive& receive : schedule.receives(round))
        for (const Source& source : schedule.sources(receive)) receiving.add(source.peer, receive.elements);
      if (rank == 0) slowest.push_back(0);
      for (const double time : {sending.time, receiving.time})
        slowest[round] = time > slowest[round] ? time : slowest[round];
    }
  }
  return slowest;
}

}  // namespace detail

/// PyTorch 2.7's estimate: each axis that differs is priced once, in order, as one collective. It is infinite
/// for Shard -> Partial, and ignores uneven and nested cuts. For what a plan really moves, use `plan_cost`.
template <class T, class From, class To, std::int64_t... M, std::int64_t... E>
constexpr double redistribute_cost(const Mesh<M...>& mesh, const Shape<E...>& shape,
                                   const MeshTopoInfo& topology,
                                   From from = detail::constant_sharding<From>(),
                                   To to = detail::constant_sharding<To>()) {
  return detail::axis_by_axis_cost(move_of(make_plan(mesh, shape, std::move(from), std::move(to))),
                                   spec_to_bytes<T>(shape), topology);
}

/// The sum, over a plan's rounds, of the slowest rank's time to send or to receive; a message takes the
/// slowest link among the axes that it crosses. For an even all-gather this is `allgather_cost`. Local copies
/// are free.
template <class T, class From, class To, class MeshType, class ShapeType, class Planner>
constexpr double plan_cost(const Plan<From, To, MeshType, ShapeType, Planner>& plan,
                           const MeshTopoInfo& topology) {
  const detail::List<double> slowest = detail::round_costs(detail::grid_of(plan.mesh()), topology, sizeof(T),
                                                           [&](int rank) { return plan.schedule(rank); });
  double total = 0;
  for (const double time : slowest) total += time;
  return total;
}

}  // namespace shardwright
