// SPDX-License-Identifier: MIT
// Reads the layouts of one line of the conformance data; tests/data/README.md has the formats.
#pragma once

#include <nlohmann/json.hpp>
#include <shardwright/shardwright.hpp>

namespace conformance {

using Json = nlohmann::json;
using namespace shardwright::detail;

/// A case's expectation was not met.
struct Miss : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void expect(bool holds, std::initializer_list<Word> otherwise) {
  if (!holds) throw Miss(text(otherwise));
}

inline Dims read_dims(const Json& list) {
  expect(list.is_array() && list.size() <= shardwright::max_dims,
         {"a shape or a mesh is a list of at most 8 numbers"});
  Dims dims;
  for (const Json& extent : list) dims[dims.count++] = extent.get<Index>();
  check_shape(dims);
  return dims;
}

inline Placement read_placement(const std::string& name, Index split) {
  const std::pair<const char*, Op> ops[] = {
      {"Psum", Op::sum}, {"Pavg", Op::avg}, {"Pmax", Op::max}, {"Pmin", Op::min}, {"Pproduct", Op::product}};
  for (const auto& [spelling, op] : ops)
    if (name == spelling) return Placement::partial(op);
  if (name == "R") return {};
  const std::size_t letters = name.starts_with("SS") ? 2 : 1;
  expect(name.starts_with("S") && name.size() == letters + 1 && name.back() >= '0' && name.back() <= '9',
         {"unknown placement ", name});
  return Placement::shard(name.back() - '0',
                          single(letters == 2 ? unit_rule(Rule::strided, split) : SegmentRule{}));
}

/// `side` is "src" or "dst".
inline Layout read_layout(const Json& line, const std::string& side) {
  Layout layout{Grid(read_dims(line.at("mesh")))};
  const int axes = layout.grid.axes;
  expect(std::ssize(line.at(side)) == axes, {side, " needs one placement for each axis"});
  for (int axis = 0; axis < axes; ++axis) {
    const auto at = static_cast<std::size_t>(axis);
    const Index split = line.contains(side + "_split") ? line.at(side + "_split").at(at).get<Index>() : 1;
    layout.on[axis] = read_placement(line.at(side).at(at).get<std::string>(), split);
  }
  if (!line.contains(side + "_order")) return layout;

  // The axes of each dimension take the turns that they would have had, in the stated order.
  int dim = 0;
  for (const Json& stated : line.at(side + "_order")) {
    const Chain cuts = layout.chain(dim++, true);
    const auto order = stated.get<std::vector<int>>();
    expect(std::is_permutation(order.begin(), order.end(), cuts.axis, cuts.axis + cuts.levels),
           {side, "_order does not list the axes that cut dimension ", dim - 1});
    for (int level = 0; level < cuts.levels; ++level)
      layout.order[cuts.axis[level]] = order[static_cast<std::size_t>(level)];
  }
  return layout;
}

inline Move read_move(const Json& line) {
  Move move{read_layout(line, "src"), read_layout(line, "dst")};
  move.check(read_dims(line.at("shape")));
  return move;
}

/// Over all ranks of a Direct plan, in elements.
struct PlanTraffic {
  Index sent = 0;
  Index received = 0;
  Index most_sent = 0;
  Index most_received = 0;
};

inline PlanTraffic traffic_of(const Move& move, const Dims& shape) {
  PlanTraffic traffic;
  for (int rank = 0; rank < move.grid().size; ++rank) {
    const Schedule schedule = schedule_of<shardwright::Direct>(move, shape, rank);
    traffic.sent += schedule.elements_sent();
    traffic.received += schedule.elements_received();
    traffic.most_sent = greater(traffic.most_sent, schedule.elements_sent());
    traffic.most_received = greater(traffic.most_received, schedule.elements_received());
  }
  return traffic;
}

}  // namespace conformance
