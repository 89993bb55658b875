// SPDX-License-Identifier: MIT
// Paddle's operations on a gate, under its names. A gate is row-major, with an expert id or -1 in each slot.
// Of W ranks each has E experts, so expert `w * E + e` is expert e of rank w. All arrays are in the back
// end's memory. As the plain collectives do, these allocate their scratch and are complete on return. Of
// their `Resources` they use the stream and the timeout.
#pragma once

#include <algorithm>
#include <numeric>

#include "shardwright/moe/config.hpp"
#include "shardwright/moe/expert_counts.hpp"

namespace shardwright::detail::moe {

using CountsIn = View<const Index, 1>;
using CountsOut = View<Index, 1>;

/// What each of these calls does: check its arrays, and move small ones to and from the host.
template <class Device>
class GateCall : public Worker<typename Device::Backend> {
 public:
  const Device& mesh;

  GateCall(const Device& on, const char* name, const ResourcesOf<Device>& with)
      : Worker<typename Device::Backend>(on.backend(), name, with, on.options().timeout), mesh(on) {}

  template <class T, int DimCount>
  void check(const char* name, const View<T, DimCount>& view, const Dims& shape) const {
    if (dims_of(view) != shape)
      this->template refuse<ShapeError>(
          {"the ", name, " have shape ", dims_of(view), ", but must have ", shape, "."});
    this->check_flat({name, view});
  }

  template <class Id, int DimCount>
  void check_gate(const View<Id, DimCount>& gate) const {
    is_id<std::remove_const_t<Id>>();
    this->check_flat({"ids", gate});
  }
  /// The new gate may be the very same as the old.
  template <class Id, int DimCount>
  void check_gate(const View<const Id, DimCount>& gate, const View<Id, DimCount>& new_gate) const {
    check_gate(gate);
    check("new ids", new_gate, dims_of(gate));
    if (gate.data() != new_gate.data()) this->check_memory({{"ids", gate}}, {{"new ids", new_gate}});
  }

  void check_experts(Index experts, int ranks) const {
    if (experts < 1 || experts > most_experts || experts % ranks != 0)
      this->template refuse<ShapeError>({"there are counts for ", experts,
                                         " experts. There must be 1 to 2^20, and a multiple of ", ranks,
                                         "."});
  }

  std::vector<Index> read_counts(const char* name, CountsIn counts) const {
    this->check_flat({name, counts});
    std::vector<Index> values(static_cast<std::size_t>(counts.size()));
    this->download(values.data(), counts.data(), counts.size());
    for (const Index value : values)
      if (value < 0)
        this->template refuse<UsageError>(
            {"one of the ", name, " is ", value, ", but none may be negative."});
    return values;
  }

  /// Runs a step that needs `values` in the back end's memory, and waits for it.
  template <class Make>
  void each_with(Index count, const std::vector<Index>& values, const Make& make) const {
    const auto memory = this->backend.allocate((std::ssize(values) + 1) * Index{sizeof(Index)}, 16, true);
    auto* const table = reinterpret_cast<Index*>(memory.data());
    upload_all(this->backend, table, values);
    this->each(count, make(table));
    Index first = 0;
    this->download(&first, table, 1);
  }
};

template <class Id>
struct WritePositions {
  const Id* ids;
  const Count* turns;
  const Index* starts;
  Index* pos;

  SHARDWRIGHT_HOST_DEVICE void operator()(Index slot, Fault*) const {
    if (turns[slot] >= 0) pos[starts[ids[slot]] + turns[slot]] = slot;
  }
};

template <class Id>
struct PruneSlots {
  const Id* ids;
  const Count* turns;
  const Index* quota;
  Id* kept;

  SHARDWRIGHT_HOST_DEVICE void operator()(Index slot, Fault*) const {
    kept[slot] = turns[slot] >= 0 && turns[slot] < quota[ids[slot]] ? ids[slot] : -1;
  }
};

template <class Id, class Real>
struct DropSecondChoices {
  const Id* ids;
  const Real* values;
  const Real* prob;
  Id* kept;

  SHARDWRIGHT_HOST_DEVICE void operator()(Index slot, Fault*) const {
    using Wide = Accumulator<Real>;
    const bool dropped =
        slot % 2 == 1 && 2 * static_cast<Wide>(values[slot]) < static_cast<Wide>(prob[slot / 2]);
    kept[slot] = dropped ? -1 : ids[slot];
  }
};

/// A gate that has been counted, on this rank alone or on all.
template <class Device, class Id>
class CountedGate {
 public:
  /// The ranks share their counts if there is a `name` to compare. This one has `room` for so many positions.
  template <class T, int DimCount>
  CountedGate(const GateCall<Device>& call, View<T, DimCount> gate, Index experts,
              const Signature* name = nullptr, Index room = INT32_MAX)
      : call_(call),
        ids_(gate.data()),
        slots_(gate.size()),
        first_(name != nullptr ? 0 : me_),
        end_(name != nullptr ? call.mesh.size() : me_ + 1),
        counts_(call.mesh, name != nullptr ? *name : Signature(""), static_cast<Count>(experts), slots_) {
    const Index bytes = call.backend.scratch_bytes(CountSlots<Count>{nullptr, slots_, counts_.table.experts});
    const auto scratch = call.backend.allocate(bytes, 256, false);
    counts_.count(call, name != nullptr, ids_, slots_, scratch.data(), 0, room);
    call.download(table_.line(first_), counts_.table.line(first_), table_.line_words() * (end_ - first_));
  }

  /// Raises the same on all the ranks that were counted.
  void check_ids_and_room() const {
    for (int rank = first_; rank < end_; ++rank) {
      Fault fault;
      table_.report_bad_id(rank, &fault, CountTable::bad_id_message);
      if (fault.message != nullptr) raise_fault(fault, me_);
      const Index kept = std::accumulate(table_.line(rank), table_.line(rank) + table_.experts, Index{0});
      if (kept > table_.word(rank, CountTable::room))
        call_.template refuse<ShapeError>({"rank ", rank, " has ", kept,
                                           " slots that are not dropped, but room for ",
                                           table_.word(rank, CountTable::room), " positions."});
    }
  }

  std::vector<Index> own_counts() const { return {table_.line(me_), table_.line(me_) + table_.experts}; }
  /// Sender by sender, as `limit_in_turn` takes them.
  std::vector<Index> all_counts() const {
    std::vector<Index> all;
    for (int rank = first_; rank < end_; ++rank)
      all.insert(all.end(), table_.line(rank), table_.line(rank) + table_.experts);
    return all;
  }

  /// Returns how many there are.
  Index write_positions(Index* pos) const {
    std::vector<Index> starts = own_counts();
    const Index total = std::accumulate(starts.begin(), starts.end(), Index{0});
    std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), Index{0});
    call_.each_with(slots_, starts,
                    [&](const Index* table) { return WritePositions<Id>{ids_, counts_.turns, table, pos}; });
    return total;
  }

  void prune(const std::vector<Index>& quota, Id* kept) const {
    call_.each_with(slots_, quota,
                    [&](const Index* table) { return PruneSlots<Id>{ids_, counts_.turns, table, kept}; });
  }

 private:
  const GateCall<Device>& call_;
  const Id* ids_;
  Index slots_;
  int me_ = call_.mesh.rank();
  int first_, end_;  // of the ranks that were counted
  ExpertCounts<Device> counts_;
  std::vector<Count> words_ = std::vector<Count>(static_cast<std::size_t>(counts_.table.line_words() * end_));
  CountTable table_{words_.data(), counts_.table.experts};
};

template <class Device, class Id, int DimCount, class... More>
CountedGate(const GateCall<Device>&, View<Id, DimCount>, More...)
    -> CountedGate<Device, std::remove_const_t<Id>>;

/// `counts` has a line for each sender; they draw on the capacities in turn.
inline std::vector<Index> limit_in_turn(std::vector<Index> counts, std::vector<Index> capacity) {
  for (std::size_t i = 0; i < counts.size(); ++i) {
    Index& left = capacity[i % capacity.size()];
    left -= counts[i] = lesser(counts[i], left);
  }
  return counts;
}

/// From every rank's counts for all experts: what this rank sends, and what its experts get from each rank.
template <class Device>
std::vector<Index> write_counts(const GateCall<Device>& call, const std::vector<Index>& all,
                                CountsOut local_count, CountsOut global_count) {
  const Index experts = local_count.size();
  const Index own = experts / call.mesh.size();
  const Index me = call.mesh.rank();
  std::vector<Index> local(all.begin() + me * experts, all.begin() + (me + 1) * experts);
  std::vector<Index> global;
  for (auto from = all.begin(); from != all.end(); from += experts)
    global.insert(global.end(), from + me * own, from + (me + 1) * own);
  upload_all(call.backend, local_count.data(), local);
  upload_all(call.backend, global_count.data(), global);
  return local;
}

/// The checks that the two collective pieces share.
template <class Device, class Id, int DimCount>
void check_counted(const GateCall<Device>& call, View<Id, DimCount> gate, CountsOut local_count,
                   CountsOut global_count) {
  call.check_gate(gate);
  call.check_flat({"local counts", local_count});
  call.check("global counts", global_count, dims_of(local_count));
  call.check_experts(local_count.size(), call.mesh.size());
  call.check_memory({{"ids", gate}}, {{"local counts", local_count}, {"global counts", global_count}});
}

template <class Device, class Id, int DimCount>
Index count_by_gate(const Device& mesh, View<Id, DimCount> gate, CountsOut local_count,
                    CountsOut global_count, const CountsOut* pos, const ResourcesOf<Device>& with) {
  Refusal refusal(mesh.backend());
  const GateCall<Device> call(mesh, "count_by_gate", with);
  check_counted(call, gate, local_count, global_count);
  if (pos != nullptr) {
    call.check_flat({"positions", *pos});
    call.check_memory({{"ids", gate}}, {{"positions", *pos}});
  }
  refusal.dismiss();
  const Signature name("count_by_gate");
  const CountedGate counted(call, gate, local_count.size(), &name, pos == nullptr ? INT32_MAX : pos->size());
  counted.check_ids_and_room();
  const std::vector<Index> local = write_counts(call, counted.all_counts(), local_count, global_count);
  return pos == nullptr ? std::accumulate(local.begin(), local.end(), Index{0})
                        : counted.write_positions(pos->data());
}

}  // namespace shardwright::detail::moe

namespace shardwright::moe {

/// `count[e]` becomes the number of slots with id e. Every other id is ignored. Not collective.
template <class Device, class Id, int Dims>
void number_count(const Device& mesh, View<Id, Dims> gate, View<std::int64_t, 1> count,
                  const detail::ResourcesOf<Device>& with = {}) {
  const detail::moe::GateCall call(mesh, "number_count", with);
  call.check_gate(gate);
  call.check_flat({"counts", count});
  call.check_experts(count.size(), 1);
  const detail::moe::CountedGate counted(call, gate, count.size());
  upload_all(call.backend, count.data(), counted.own_counts());
}

/// The start of `pos` becomes the slots that are not dropped, by expert and then in ascending order.
/// `cum_count` is the inclusive running sum of `number_count`. Returns how many there are. Not collective.
template <class Device, class Id, int Dims>
std::int64_t assign_pos(const Device& mesh, View<Id, Dims> gate, View<const std::int64_t, 1> cum_count,
                        View<std::int64_t, 1> pos, const detail::ResourcesOf<Device>& with = {}) {
  const detail::moe::GateCall call(mesh, "assign_pos", with);
  call.check_gate(gate);
  call.check_flat({"positions", pos});
  call.check_memory({{"ids", gate}}, {{"positions", pos}});
  call.check_experts(cum_count.size(), 1);
  const std::vector<std::int64_t> stated = call.read_counts("running sums", cum_count);
  const detail::moe::CountedGate counted(call, gate, cum_count.size(), nullptr, pos.size());
  counted.check_ids_and_room();
  std::vector<std::int64_t> sums = counted.own_counts();
  std::inclusive_scan(sums.begin(), sums.end(), sums.begin());
  if (const auto [sum, given] = std::ranges::mismatch(sums, stated); sum != sums.end())
    call.template refuse<UsageError>({"cum_count[", sum - sums.begin(), "] is ", *given, ", but ", *sum,
                                      " slots have an id up to ", sum - sums.begin(), "."});
  return counted.write_positions(pos.data());
}

/// `local_count[w * E + e]` is what this rank sends to that expert, and `global_count[r * E + e]` what its
/// expert e gets from rank r; `pos` and the result are as from `assign_pos`. Collective.
/// @throws UsageError on every rank if any has a bad id.
template <class Device, class Id, int Dims>
std::int64_t count_by_gate(const Device& mesh, View<Id, Dims> gate, View<std::int64_t, 1> local_count,
                           View<std::int64_t, 1> global_count, View<std::int64_t, 1> pos,
                           const detail::ResourcesOf<Device>& with = {}) {
  return detail::moe::count_by_gate(mesh, gate, local_count, global_count, &pos, with);
}
template <class Device, class Id, int Dims>
std::int64_t count_by_gate(const Device& mesh, View<Id, Dims> gate, View<std::int64_t, 1> local_count,
                           View<std::int64_t, 1> global_count, const detail::ResourcesOf<Device>& with = {}) {
  return detail::moe::count_by_gate(mesh, gate, local_count, global_count, nullptr, with);
}
/// A last argument of `{}` is an empty view of positions, and not Resources.
template <class Device, class Id, int Dims>
std::int64_t count_by_gate(const Device& mesh, View<Id, Dims> gate, View<std::int64_t, 1> local_count,
                           View<std::int64_t, 1> global_count, std::nullptr_t) {
  return count_by_gate(mesh, gate, local_count, global_count, View<std::int64_t, 1>());
}

/// Senders draw on `capacity[E]` in ascending order, each for its line of `count[W * E]`. Not collective.
template <class Device>
void limit_by_capacity(const Device& mesh, View<const std::int64_t, 1> count,
                       View<const std::int64_t, 1> capacity, View<std::int64_t, 1> granted,
                       const detail::ResourcesOf<Device>& with = {}) {
  const detail::moe::GateCall call(mesh, "limit_by_capacity", with);
  call.check("granted counts", granted, detail::dims_of(count));
  if (capacity.size() == 0 || count.size() % capacity.size() != 0)
    call.template refuse<ShapeError>(
        {count.size(), " counts are not whole lines for ", capacity.size(), " experts."});
  upload_all(call.backend, granted.data(),
             detail::moe::limit_in_turn(call.read_counts("counts", count),
                                        call.read_counts("capacities", capacity)));
}

/// Each expert takes `capacity` slots over all ranks: the lowest ranks', and then the lowest slots. The
/// counts are those of `count_by_gate` on the new gate, which may be the old. Collective.
template <class Device, class Id, int Dims>
void limit_by_capacity(const Device& mesh, detail::Input<Id, Dims> gate, std::int64_t capacity,
                       View<std::int64_t, 1> local_count, View<std::int64_t, 1> global_count,
                       View<Id, Dims> new_gate, const detail::ResourcesOf<Device>& with = {}) {
  detail::Refusal refusal(mesh.backend());
  const detail::moe::GateCall call(mesh, "limit_by_capacity", with);
  detail::moe::check_counted(call, gate, local_count, global_count);
  call.check_gate(gate, new_gate);
  if (capacity < 0)
    call.template refuse<UsageError>({"the capacity is ", capacity, ", but must be 0 or more."});
  refusal.dismiss();
  detail::Signature name("limit_by_capacity to %", static_cast<int>(detail::lesser(capacity, INT32_MAX)));
  name.digest = static_cast<std::uint64_t>(capacity);
  const detail::moe::CountedGate counted(call, gate, local_count.size(), &name);
  counted.check_ids_and_room();
  const std::vector<std::int64_t> capacities(static_cast<std::size_t>(local_count.size()), capacity);
  const std::vector<std::int64_t> granted = detail::moe::limit_in_turn(counted.all_counts(), capacities);
  counted.prune(detail::moe::write_counts(call, granted, local_count, global_count), new_gate.data());
}

/// Keeps only the lowest `quota[G]` slots of each expert G. `new_gate` may be `gate`. Not collective.
template <class Device, class Id, int Dims>
void prune_gate_by_capacity(const Device& mesh, detail::Input<Id, Dims> gate,
                            View<const std::int64_t, 1> quota, View<Id, Dims> new_gate,
                            const detail::ResourcesOf<Device>& with = {}) {
  const detail::moe::GateCall call(mesh, "prune_gate_by_capacity", with);
  call.check_gate(gate, new_gate);
  call.check_experts(quota.size(), 1);
  const detail::moe::CountedGate counted(call, gate, quota.size());
  counted.check_ids_and_room();
  counted.prune(call.read_counts("quotas", quota), new_gate.data());
}

/// For `[T, 2]`: drops slot (t, 1) if `2 * value(t, 1) < prob(t)`. `new_gate` may be `gate`. Not collective.
template <class Device, class Id, class Real>
void random_routing(const Device& mesh, detail::Input<Id, 2> gate, View<Real, 2> value,
                    detail::Input<std::remove_const_t<Real>, 1> prob, View<Id, 2> new_gate,
                    const detail::ResourcesOf<Device>& with = {}) {
  const detail::moe::GateCall call(mesh, "random_routing", with);
  call.check("ids", gate, detail::make_dims(gate.extent(0), 2));
  call.check_gate(gate, new_gate);
  call.check("values", value, detail::dims_of(gate));
  call.check("probabilities", prob, detail::make_dims(gate.extent(0)));
  using Step = detail::moe::DropSecondChoices<Id, std::remove_const_t<Real>>;
  const Step step{gate.data(), value.data(), prob.data(), new_gate.data()};
  call.each_with(gate.size(), {}, [&](const std::int64_t*) { return step; });
}

}  // namespace shardwright::moe
