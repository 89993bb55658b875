// SPDX-License-Identifier: MIT
// A reshard shares its work out: no rank sends or receives much more than it would if equals took equal
// parts.
#include <doctest/doctest.h>

#include <numeric>
#include <shardwright/reshard.hpp>

#include "support/device_data.hpp"

namespace reshard_traffic {

using namespace testing;
using sw::DynLayout, sw::Mesh, sw::Shape;

/// A mesh of one axis, on `count` ranks from `first` on.
DynLayout line(int first, int count, const sw::DynPlacement& placement) {
  std::vector<int> ranks(static_cast<std::size_t>(count));
  std::iota(ranks.begin(), ranks.end(), first);
  return {{count}, {placement}, ranks};
}

/// `count` ranks on host 0, and then `others` on host `host`.
std::vector<int> two_hosts(int count, int others, int host) {
  std::vector<int> hosts(static_cast<std::size_t>(count));
  hosts.insert(hosts.end(), static_cast<std::size_t>(others), host);
  return hosts;
}

struct Load {
  DynLayout from;
  DynLayout to;
  std::vector<int> hosts;
  std::int64_t elements = 0;
  int tensors = 1;
  int terms = 1;

  /// The bounds are for each rank, as multiples of the bytes of all the whole tensors.
  void check_at_most(double sent, double received) const {
    const auto ranks = static_cast<int>(hosts.size());
    harness::launch(
        Mesh{ranks},
        [&](const Line& group) {
          sw::ReshardList list;
          std::vector<sw::LocalTensor<float, 1, Line>> sources;
          std::vector<sw::LocalTensor<float, 1, Line>> targets;
          std::vector<sw::DynView> inputs;
          std::vector<sw::DynView> outputs;
          for (int i = 0; i < tensors; ++i) {
            list.add(std::to_string(i), {elements}, sw::DynElement::of<float>(), from, to);
            const auto part = [&](const DynLayout& layout, float value) {
              return filled(group, Shape{layout.local_shape({elements}, group.rank())[0]}, value);
            };
            inputs.emplace_back(sources.emplace_back(part(from, 1)).local());
            outputs.emplace_back(targets.emplace_back(part(to, 0)).local());
          }
          auto call = sw::prepare_reshard<sw::Reduce<float>>(group, list, {.hosts = hosts});
          read(group, sources[0].local());  // finishes what preparing has put off
          const auto before = group.backend().bytes_moved();
          call(inputs, outputs);
          for (const auto& target : targets)
            CHECK(std::ranges::count(read(group, target.local()), terms) == target.local().size());
          const auto after = group.backend().bytes_moved();

          const auto bytes = static_cast<double>(4 * elements * tensors);
          const double barrier = 16.0 * ranks;
          const std::string setting =
              sw::detail::text({"rank ", group.rank(), " of ", ranks, ", ", tensors, " of ", elements,
                                " elements, last host ", hosts.back()});
          CAPTURE(setting);
          CHECK(static_cast<double>(after.sent - before.sent) <= sent * bytes + barrier);
          CHECK(static_cast<double>(after.received - before.received) <= received * bytes + barrier);
        },
        sw::Options{});
  }
};

const sw::Shard<0> rows;
const sw::Replicate whole;
const sw::Partial terms;
constexpr std::int64_t sizes[] = {6144, 49152};  // below and above 128 KiB

TEST_CASE("replicas take equal shares of the sending") {
  for (const std::int64_t elements : sizes) {
    for (const auto& [holders, receivers] : {std::pair{2, 2}, {2, 4}, {3, 3}, {4, 4}, {4, 2}, {2, 3}}) {
      const int turns = (receivers + holders - 1) / holders;
      const DynLayout replicas = line(0, holders, whole);
      for (const int host : {0, 1})
        Load{replicas, line(holders, receivers, rows), two_hosts(holders, receivers, host), elements}
            .check_at_most(1.0 * turns / receivers, 1.0 / receivers);
      Load{replicas, line(holders, receivers, whole), two_hosts(holders, receivers, 0), elements}
          .check_at_most(turns, 1);
    }
  }
}

TEST_CASE("replicas take turns over the tensors of a list") {
  for (const int holders : {2, 3, 4})
    for (const int host : {0, 1})
      Load{line(0, holders, whole), line(holders, 1, whole), two_hosts(holders, 1, host), 100, 24}
          .check_at_most(1.0 / holders, 1);
}

TEST_CASE("replicas take turns among the receivers that are not replicas too") {
  Load{{{2}, {whole}, {0, 2}}, line(0, 4, whole), two_hosts(4, 0, 0), 100}.check_at_most(1, 1);
}

TEST_CASE("replicas share the long box of a cell that has a short one too") {
  const DynLayout cyclic({2, 2}, {whole, sw::Shard<0, sw::BlockCyclic<4>>{}});
  Load{cyclic, line(4, 1, whole), two_hosts(4, 1, 0), 6146}.check_at_most(0.26, 1);
}

TEST_CASE("the ranks of a host share what they take in from another") {
  // The holder sends the tensor once, and each of r receivers passes an r-th of it to r - 1 others.
  for (const int receivers : {3, 4, 6}) {
    Load load{line(0, 1, whole), line(1, receivers, whole), two_hosts(1, receivers, 1)};
    for (const auto& [elements, tensors] : {std::pair{sizes[0], 1}, {sizes[1], 1}, {100, 24}}) {
      load.elements = elements;
      load.tensors = tensors;
      load.check_at_most(1, 1);
    }
  }
}

TEST_CASE("the ranks that want a sum share the work of it") {
  for (const auto& [elements, tensors] : {std::pair{sizes[0], 1}, {sizes[1], 1}, {100, 24}}) {
    for (const int host : {0, 1}) {
      // Equal shares move under twice the tensor through each of r ranks, and a single owner takes in r - 1
      // times it.
      for (const int ranks : {4, 6})
        Load{line(0, ranks, terms),
             line(0, ranks, whole),
             two_hosts(ranks / 2, ranks / 2, host),
             elements,
             tensors,
             ranks}
            .check_at_most(2.5, 2.5);
      // Each of 4 receivers takes a quarter of 4 terms, and then the other three quarters of the sum.
      Load{line(0, 4, terms), line(4, 4, whole), two_hosts(4, 4, host), elements, tensors, 4}.check_at_most(
          1, 1.75);
    }
  }
}

}  // namespace reshard_traffic
