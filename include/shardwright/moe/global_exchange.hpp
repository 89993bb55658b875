// SPDX-License-Identifier: MIT
// Paddle's exchange of rows between the order of a rank's slots and the order of its experts. Counts are
// those of `count_by_gate`. Each operation is the other's inverse and backward pass.
#pragma once

#include "shardwright/moe/gate.hpp"

namespace shardwright::detail::moe {

/// Every rank sees all counts and all buffers' lengths, so all raise the same error or none does.
template <class Device>
class GlobalCounts {
 public:
  GlobalCounts(const GateCall<Device>& gate, const char* name, CountsIn local_count, CountsIn global_count,
               Index slot_room, Index row_room)
      : experts_(local_count.size()), own_(experts_ / gate.mesh.size()), line_(2 * experts_ + 2) {
    Refusal refusal(gate.mesh.backend());
    gate.check("global counts", global_count, dims_of(local_count));
    gate.check_experts(experts_, gate.mesh.size());
    std::vector<Index> line = gate.read_counts("local counts", local_count);
    for (const Index count : gate.read_counts("global counts", global_count)) line.push_back(count);
    line.insert(line.end(), {slot_room, row_room});
    refusal.dismiss();
    all_ = gather_lines(gate.mesh, name, line, gate.resources());
    for (int rank = 0; rank < gate.mesh.size(); ++rank) check(gate, rank);
  }

  /// Each block of rows, of one sender for one expert, is a transfer of its own.
  Schedule plan(bool scatters, int me, const Dims& input, const Dims& output) const {
    const int ranks = static_cast<int>(experts_ / own_);
    std::vector<Index> first(all_.size());  // of each count's rows in their buffer
    for (Index start = 0; start < std::ssize(all_); start += line_) {
      Index next[2] = {};
      for (Index i = 0; i < experts_; ++i) {
        const auto by_slot = static_cast<std::size_t>(start + i);
        const auto by_row = static_cast<std::size_t>(start + experts_ + i % ranks * own_ + i / ranks);
        first[by_slot] = std::exchange(next[0], next[0] + all_[by_slot]);
        first[by_row] = std::exchange(next[1], next[1] + all_[by_row]);
      }
    }
    Schedule schedule(me, input, output, nullptr);
    const auto add = [&](int sender, int receiver, Index expert) {
      const Index from = sender * line_ + (scatters ? 0 : experts_) + receiver * own_ + expert;
      const Index into = receiver * line_ + (scatters ? experts_ : 0) + sender * own_ + expert;
      const auto rows = [&](Index word) {
        const auto index = static_cast<std::size_t>(word);
        return Box::whole(input).with(0, interval(first[index], all_[index]));
      };
      if (rows(from).size() == 0) return;
      const Region source = schedule.add_region(input_buffer, rows(from));
      const Region target = schedule.add_region(output_buffer, rows(into));
      if (receiver != me)
        return void(schedule.all_sends.push_back({receiver, rows(from).size(), source, target}));
      schedule.add_receive(rows(from).size(), target, Combine::copy);
      schedule.add_source(sender, source);
    };
    for (Index i = 0; i < experts_; ++i) {
      const auto peer = static_cast<int>(i / own_);
      add(peer, me, i % own_);
      if (peer != me) add(me, peer, i % own_);
    }
    schedule.end_round(ranks - 1);
    return schedule;
  }

 private:
  Index at(Index rank, Index word) const { return all_[static_cast<std::size_t>(rank * line_ + word)]; }

  void check(const GateCall<Device>& gate, int rank) const {
    for (Index i = 0; i < experts_; ++i)
      if (at(rank, experts_ + i) != at(i / own_, rank * own_ + i % own_))
        gate.template refuse<UsageError>({"rank ", i / own_, " has ", at(i / own_, rank * own_ + i % own_),
                                          " rows for expert ", i % own_, " of rank ", rank,
                                          ", which expects ", at(rank, experts_ + i),
                                          ". Take both counts from count_by_gate."});
    for (const Index side : {0, 1}) {
      const Index room = at(rank, 2 * experts_ + side);
      Index left = room;
      for (Index i = 0; i < experts_ && left >= 0; ++i) left -= at(rank, side * experts_ + i);
      if (left < 0)
        gate.template refuse<ShapeError>({"the ", side == 0 ? "local" : "global", " counts of rank ", rank,
                                          " add up to more than the ", room, " rows of its buffer."});
    }
  }

  Index experts_;
  Index own_;
  Index line_;
  std::vector<Index> all_;
};

template <class Device, class T, int DimCount>
void global_exchange(const Device& mesh, bool scatters, View<const T, DimCount> in, CountsIn local_count,
                     CountsIn global_count, View<T, DimCount> out, const ResourcesOf<Device>& with) {
  static_assert(DimCount >= 1, "global_scatter and global_gather need a dimension of rows.");
  is_element<T>();
  const char* const name = scatters ? "global_scatter" : "global_gather";
  const GateCall<Device> gate = or_refuse(mesh.backend(), [&] { return GateCall<Device>(mesh, name, with); });
  const GlobalCounts<Device> counts(gate, name, local_count, global_count,
                                    scatters ? in.extent(0) : out.extent(0),
                                    scatters ? out.extent(0) : in.extent(0));
  Refusal refusal(mesh.backend());
  if (dims_of(in).with(0, 0) != dims_of(out).with(0, 0))
    gate.template refuse<ShapeError>({"the input has shape ", dims_of(in), " and the output ", dims_of(out),
                                      ", but their rows must be alike."});
  const Signature signature = Signature(name).of(element_type<T>, dims_of(in).with(0, 0));
  Schedule schedule = counts.plan(scatters, mesh.rank(), dims_of(in), dims_of(out));
  schedule.set_type(signature.type);
  const auto call = std::make_shared<Call<typename Device::Backend>>(
      mesh.backend(), one_shot(mesh.options(), with.workspace), signature, std::move(schedule));
  call->take(with);
  call->check_memory({{"input", in}}, {{"output", out}, call->workspace()});
  call->bind(buffer_of(in), buffer_of(out));
  refusal.dismiss();
  Request<typename Device::Backend, Arithmetic<T>>(call).wait();
}

}  // namespace shardwright::detail::moe

namespace shardwright::moe {

/// From rows ordered by global expert to rows ordered by local expert, then sender. Rows of `out` past those
/// are left alone. Collective, and complete on return.
/// @throws UsageError, ShapeError on every rank if one's counts disagree with another's or with its buffers.
template <class Device, class T, int Dims>
void global_scatter(const Device& mesh, detail::Input<T, Dims> in, View<const std::int64_t, 1> local_count,
                    View<const std::int64_t, 1> global_count, View<T, Dims> out,
                    const detail::ResourcesOf<Device>& with = {}) {
  detail::moe::global_exchange(mesh, true, in, local_count, global_count, out, with);
}

/// The way back, with the same counts.
template <class Device, class T, int Dims>
void global_gather(const Device& mesh, detail::Input<T, Dims> in, View<const std::int64_t, 1> local_count,
                   View<const std::int64_t, 1> global_count, View<T, Dims> out,
                   const detail::ResourcesOf<Device>& with = {}) {
  detail::moe::global_exchange(mesh, false, in, local_count, global_count, out, with);
}

}  // namespace shardwright::moe
