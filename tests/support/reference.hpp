// SPDX-License-Identifier: MIT
// A plain reference for who holds what. It works on lists of indices and shares no rule with the library.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <shardwright/plan/text.hpp>
#include <vector>

namespace testing::reference {

using namespace shardwright::detail;
using Indices = std::vector<Index>;

inline Index length(const Indices& all) { return static_cast<Index>(all.size()); }

inline Indices between(const Indices& all, Index first, Index end) {
  return {all.begin() + std::min(first, length(all)), all.begin() + std::min(end, length(all))};
}

inline Indices chunk_of(const Indices& all, Index n, Index c) {
  const Index step = (length(all) + n - 1) / n;
  return between(all, c * step, (c + 1) * step);
}

inline Indices share(const Indices& all, const SegmentRule& segment, int n, int c) {
  const Index unit = segment.unit;
  const Index units = (length(all) + unit - 1) / unit;
  Indices mine;
  switch (segment.rule) {
    case Rule::chunks: return chunk_of(all, n, c);
    case Rule::sizes: return between(all, segment.sums[c], segment.sums[c + 1]);
    case Rule::weights:
      return between(all, length(all) * segment.sums[c] / segment.sums[n],
                     length(all) * segment.sums[c + 1] / segment.sums[n]);
    case Rule::cyclic:
      for (Index i = 0; i < length(all); ++i)
        if (i / unit % n == c) mine.push_back(all[static_cast<std::size_t>(i)]);
      return mine;
    case Rule::strided:
      for (Index piece = 0; piece < unit; ++piece)
        for (const Index i : chunk_of(chunk_of(all, unit, piece), n, c)) mine.push_back(i);
      return mine;
    default: break;
  }
  if (segment.rule == Rule::repeated && units < n)
    return between(all, c * units / n * unit, (c * units / n + 1) * unit);
  Index first = 0;
  Index count = 0;
  for (Index dealt = 0; dealt < units; ++dealt) {
    first += dealt % n < c ? 1 : 0;
    count += dealt % n == c ? 1 : 0;
  }
  return between(all, first * unit, (first + count) * unit);
}

inline std::vector<int> coordinates(const Grid& grid, int rank) {
  std::vector<int> at(static_cast<std::size_t>(grid.axes));
  for (int axis = grid.axes - 1; axis >= 0; rank /= grid.extent[axis--])
    at[static_cast<std::size_t>(axis)] = rank % grid.extent[axis];
  return at;
}

/// The indices along `dim` that `rank` holds, in the order in which it stores them.
inline Indices held(const Layout& layout, int dim, Index extent, int rank) {
  Indices all(static_cast<std::size_t>(extent));
  std::iota(all.begin(), all.end(), 0);
  for (int turn = 0; turn < layout.grid.axes; ++turn) {
    const int axis = layout.order[turn];
    if (layout.on[axis].kind != Kind::shard || layout.on[axis].dim != dim) continue;
    Indices mine;
    Index base = 0;
    for (const SegmentRule& segment : layout.on[axis].cut) {
      const Index end = segment.extent < 0 ? length(all) : base + segment.extent;
      for (const Index i : share(between(all, base, end), segment, layout.grid.extent[axis],
                                 coordinates(layout.grid, rank)[static_cast<std::size_t>(axis)]))
        mine.push_back(i);
      base = end;
    }
    all = mine;
  }
  return all;
}

/// The row-major global number of each of `rank`'s elements.
inline Indices positions(const Layout& layout, const Dims& shape, int rank) {
  Indices all{0};
  for (int dim = 0; dim < shape.count; ++dim) {
    const Indices along = held(layout, dim, shape[dim], rank);
    Indices longer;
    for (const Index outer : all)
      for (const Index i : along) longer.push_back(outer * shape[dim] + i);
    all = longer;
  }
  return all;
}

/// The row-major number of `rank`'s coordinates on the axes for which `counts(axis)`.
inline int number_on(const Grid& grid, int rank, const auto& counts) {
  int number = 0;
  int axis = 0;
  for (const int c : coordinates(grid, rank)) {
    if (counts(axis)) number = number * grid.extent[axis] + c;
    ++axis;
  }
  return number;
}

inline int term_number(const Layout& layout, int rank) {
  return number_on(layout.grid, rank, [&](int axis) { return layout.on[axis].kind == Kind::partial; });
}

inline Op partial_op(const Layout& layout) {
  for (const Placement& placement : layout.on)
    if (placement.kind == Kind::partial) return placement.op;
  return Op::none;
}

using Values = std::vector<double>;

/// The whole tensors that the ranks' `parts` make up: one for each coordinate of the `unreduced` Partial
/// axes. Empty if replicas differ, or a part has the wrong size.
inline std::map<int, Values> assemble(const Layout& layout, const Dims& shape,
                                      const std::vector<Values>& parts, Axes unreduced = 0) {
  std::map<int, Values> terms;
  std::map<int, int> group_of;
  for (int rank = 0; rank < layout.grid.size; ++rank) {
    const int term = term_number(layout, rank);
    Values& whole = terms.try_emplace(term, static_cast<std::size_t>(shape.product()), NAN).first->second;
    group_of[term] = number_on(layout.grid, rank, [&](int axis) { return has_axis(unreduced, axis); });
    const Indices at = positions(layout, shape, rank);
    const Values& part = parts[static_cast<std::size_t>(rank)];
    if (at.size() != part.size()) return {};
    for (std::size_t i = 0; i < at.size(); ++i) {
      double& value = whole[static_cast<std::size_t>(at[i])];
      if (!std::isnan(value) && value != part[i]) return {};
      value = part[i];
    }
  }
  double divisor = 1;
  for (int axis = 0; axis < layout.grid.axes; ++axis)
    if (layout.on[axis].op == Op::avg && !has_axis(unreduced, axis)) divisor *= layout.grid.extent[axis];
  const Op op = partial_op(layout);
  std::map<int, Values> wholes;
  for (const auto& [term, values] : terms) {
    const auto [entry, first] = wholes.try_emplace(group_of[term], values);
    for (std::size_t i = 0; !first && i < values.size(); ++i) {
      double& total = entry->second[i];
      total = op == Op::max       ? std::max(total, values[i])
              : op == Op::min     ? std::min(total, values[i])
              : op == Op::product ? total * values[i]
                                  : total + values[i];
    }
  }
  for (auto& [group, values] : wholes)
    for (double& value : values) value /= divisor;
  return wholes;
}

/// Values that show their position and their term, and stay exact in float through any of the library's
/// arithmetic.
inline Values input(const Layout& layout, const Dims& shape, int rank) {
  const int term = term_number(layout, rank);
  const double scale = layout.grid.size * layout.grid.size;
  Values part;
  for (const Index g : positions(layout, shape, rank)) {
    if (partial_op(layout) == Op::product && term > 0) {
      part.push_back((g + term) % 3 == 0 ? -2 : (g + term) % 3 == 1 ? 1 : -1);
    } else {
      part.push_back(scale * static_cast<double>((g + 1) * 4 + (3 * g + Index{5} * term) % 4) *
                     (g % 2 == 0 ? 1 : -1));
    }
  }
  return part;
}

/// Whether `outputs` hold the tensor that `input` makes. Axes that stay Partial must keep their terms apart.
inline bool is_right(const Move& move, const Dims& shape, const std::vector<Values>& outputs) {
  Axes kept = 0;
  for (int axis = 0; axis < move.grid().axes; ++axis)
    if (move.from.on[axis].kind == Kind::partial && move.to.on[axis].op == move.from.on[axis].op)
      kept |= 1U << axis;
  std::vector<Values> inputs;
  inputs.reserve(outputs.size());
  for (int rank = 0; rank < move.grid().size; ++rank) inputs.push_back(input(move.from, shape, rank));
  const auto expected = assemble(move.from, shape, inputs, kept);
  return !expected.empty() && assemble(move.to, shape, outputs, kept) == expected;
}

}  // namespace testing::reference
