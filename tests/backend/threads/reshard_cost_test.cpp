// SPDX-License-Identifier: MIT
// What a reshard costs on threads: the bytes that its kernels write, and the time that a rank plans for.
#include <doctest/doctest.h>

#include <atomic>
#include <ctime>
#include <shardwright/reshard.hpp>

namespace {

namespace sw = shardwright;
using sw::DynElement, sw::DynLayout, sw::Partial, sw::Replicate, sw::Shard;

std::atomic<std::int64_t> written;

template <class A>
struct WatchedKernels {
  static void run(const sw::detail::Batch& batch) {
    for (const sw::detail::Job& job : batch.jobs) written += job.elements() * job.width * job.targets;
    sw::detail::host::Kernels<A>::run(batch);
  }
};

std::int64_t elements_of(const DynLayout& layout, std::int64_t side, int rank) {
  const std::vector<std::int64_t> shape = layout.local_shape({side, side}, rank);
  return shape[0] * shape[1];
}

/// For three tensors, from tiny to large.
void check_writes_once(const DynLayout& from, const DynLayout& to, const DynElement& arrives_as,
                       const std::vector<int>& hosts) {
  constexpr std::int64_t sides[] = {1, 20, 300};
  sw::ReshardList list;
  std::int64_t output_bytes = 0;
  for (const std::int64_t side : sides) {
    list.add("x", {side, side}, DynElement::of<float>(), from, to, arrives_as);
    for (int rank = 0; rank < 4; ++rank) output_bytes += elements_of(to, side, rank) * arrives_as.size();
  }
  const auto body = [&](const auto& group) {
    auto call = sw::prepare_reshard<sw::Reduce<float>>(group, list, {.hosts = hosts});
    CHECK(call.workspace_bytes() == 0);
    std::vector<std::vector<std::byte>> memory;
    std::vector<sw::DynView> views[2];
    for (const std::int64_t side : sides) {
      views[0].emplace_back(memory.emplace_back(elements_of(from, side, group.rank()) * 4));
      views[1].emplace_back(memory.emplace_back(elements_of(to, side, group.rank()) * arrives_as.size()));
    }
    sw::barrier(group);
    if (group.rank() == 0) written = 0;
    call(views[0], views[1]);
  };
  sw::detail::threads::launch<sw::detail::threads::BasicBackend<WatchedKernels>>(sw::Mesh{4}, body, {});
  CHECK(written == output_bytes);
}

TEST_CASE("each output byte is written once, and nothing else is") {
  const DynLayout sources[] = {{{4}, {Shard<0>{}}},
                               {{1}, {Replicate{}}, {2}},
                               {{4}, {Partial{}}},
                               {{2}, {Partial{}}, {3, 0}},
                               {{2, 2}, {Partial{}, Shard<1>{}}}};
  const DynLayout targets[] = {{{4}, {Shard<1>{}}}, {{4}, {Replicate{}}}, {{3}, {Replicate{}}, {3, 1, 2}}};
  for (const DynLayout& from : sources)
    for (const DynLayout& to : targets)
      for (const DynElement& arrives_as : {DynElement::of<float>(), DynElement::of<sw::BFloat16>()})
        for (const std::vector<int>& hosts : {std::vector<int>{}, {0, 0, 1, 1}})
          check_writes_once(from, to, arrives_as, hosts);
}

/// The processor time of rank 0, at its best.
double planning_seconds(int ranks, int kind) {
  using namespace sw::detail;
  std::vector<int> reversed;
  std::vector<int> hosts;
  for (int rank = 0; rank < ranks; ++rank) {
    reversed.push_back(ranks - 1 - rank);
    hosts.push_back(rank / 8);
  }
  const DynLayout rows({ranks}, {Shard<0>{}});
  const DynLayout whole({ranks}, {Replicate{}}, reversed);
  const std::pair<DynLayout, DynLayout> moves[] = {
      {rows, {{ranks}, {Shard<1>{}}, reversed}}, {rows, whole},
      {{{ranks / 4}, {Shard<0>{}}}, whole},      {{{ranks / 2}, {Replicate{}}}, whole},
      {{{ranks}, {Partial{}}}, whole},           {{{2, ranks / 2}, {Partial{}, Shard<0>{}}}, whole}};
  const Dims shape = make_dims(1 << 14, 1 << 14);
  const GroupMove move{Inside::of(moves[kind / 2].first), Inside::of(moves[kind / 2].second), shape, shape,
                       Dims{2}};
  double best = 1e9;
  for (int turn = 0; turn < 5; ++turn) {
    const std::clock_t start = std::clock();
    Schedule schedule(0, shape, shape, nullptr);
    ListPlanner(schedule, {ranks, kind % 2 == 0 ? std::span<const int>() : hosts, false, true, 1 << 20})
        .plan({{&move, input_buffer, output_buffer}});
    best = std::min(best, static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC);
  }
  return best;
}

TEST_CASE("a rank plans in time proportional to its peers") {
  // For 16 times the ranks, a cost by the square would be 256 times as much.
  for (int kind = 0; kind < 12; ++kind) {
    CAPTURE(kind);
    CHECK(planning_seconds(1024, kind) < 80 * planning_seconds(64, kind));
  }
}

}  // namespace
