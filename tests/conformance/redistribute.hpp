// SPDX-License-Identifier: MIT
// A line of redistribute.jsonl or torch_faults.jsonl, run under every planner.
#pragma once

#include "conformance/cases.hpp"
#include "support/reference.hpp"
#include "support/value_move.hpp"

namespace conformance {

namespace reference = testing::reference;

inline std::vector<float> stated_input(const Layout& layout, const Dims& shape, Index scale, int rank) {
  const Op op = reference::partial_op(layout);
  const Index k = reference::term_number(layout, rank);
  std::vector<float> values;
  for (const Index g : reference::positions(layout, shape, rank)) {
    Index value = scale * (g + 1);
    if (op == Op::product) {
      value = (1 + (g + k) % 3) * ((g + k) % 4 == 3 ? -1 : 1) * (k == 0 ? value : 1);
    } else if (op != Op::none) {
      value = scale * (8 * (g + 1) + (3 * g + 5 * k) % 8) * (g % 2 == 1 ? -1 : 1);
    }
    values.push_back(static_cast<float>(value));
  }
  return values;
}

inline Index checksum(const reference::Values& values) {
  Index total = 0;
  Index weight = 0;
  for (const double value : values) {
    expect(std::abs(value) < 0x1p53 && value == std::trunc(value), {"a result is not an integer"});
    total += ++weight * static_cast<Index>(value);
  }
  return total;
}

template <class Planner>
void check_planner(const Json& line, const Move& move, const Dims& shape) {
  const char* planner = planner_name<Planner>;
  const auto scale = line.at("scale").get<Index>();
  std::vector<reference::Values> outputs(static_cast<std::size_t>(move.grid().size));
  harness::launch(shardwright::Mesh{move.grid().size}, [&](const testing::Line& mesh) {
    const auto output = testing::run_move<float, Planner>(mesh, move, shape,
                                                          stated_input(move.from, shape, scale, mesh.rank()));
    outputs[static_cast<std::size_t>(mesh.rank())] = {output.begin(), output.end()};
  });

  harness::share(outputs);

  // Direct has a convention of its own for a new Partial sum, so there only the whole tensor is compared.
  const bool same_terms = is_stepwise<Planner> || !needs_between(move.from.on, move.to.on, true).any() ||
                          move.to.axes_of(Kind::partial) == 0 || line.at("kind") != "to_partial";
  for (std::size_t r = 0; r < outputs.size(); ++r) {
    const int rank = static_cast<int>(r);
    expect(move.from.local_dims(shape, rank) == read_dims(line.at("src_shapes").at(r)),
           {"rank ", rank, " has the wrong source shape"});
    expect(move.to.local_dims(shape, rank) == read_dims(line.at("shapes").at(r)),
           {"rank ", rank, " has the wrong target shape"});
    if (!same_terms) continue;
    expect(checksum(outputs[r]) == line.at("checksums").at(r).get<Index>(),
           {planner, ": rank ", rank, " has the wrong checksum"});
    if (line.contains("values"))
      expect(outputs[r] == line.at("values").at(r).get<reference::Values>(),
             {planner, ": rank ", rank, " has the wrong values"});
  }
  const auto whole = reference::assemble(move.to, shape, outputs);
  expect(!whole.empty(), {planner, ": replicas differ"});
  expect(checksum(whole.at(0)) == line.at("logical").get<Index>(), {planner, ": the whole tensor is wrong"});
}

inline void check_redistribute(const Json& line) {
  const Move move = read_move(line);
  const Dims shape = read_dims(line.at("shape"));
  check_planner<shardwright::Direct>(line, move, shape);
  check_planner<shardwright::Stepwise>(line, move, shape);
  check_planner<shardwright::GatherThenCut>(line, move, shape);
}

}  // namespace conformance
