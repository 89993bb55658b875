// SPDX-License-Identifier: MIT
// How one mesh axis cuts one extent: the rules, over plain values.
#pragma once

#include "shardwright/core/run.hpp"

namespace shardwright::detail {

enum class Rule { chunks, units, repeated, sizes, weights, cyclic, strided, held_by };

/// A stretch of a dimension, and the rule that cuts it.
struct SegmentRule {
  using MovesAsBytes = void;
  static constexpr Index whole = -1;

  Rule rule = Rule::chunks;
  Index unit = 1;         ///< the unit, the block, or the number of strided pieces
  List<Index> sums = {};  ///< running sums from 0: of the n sizes or weights, or of ascending holders
  Index extent = whole;

  constexpr Index extent_within(Index all) const { return extent == whole ? all : extent; }
  constexpr bool is_periodic() const { return rule == Rule::cyclic || rule == Rule::strided; }
  friend constexpr bool operator==(const SegmentRule&, const SegmentRule&) = default;
};

/// One or more segments, end to end.
using Cut = List<SegmentRule>;

constexpr bool is_plain(const Cut& cut) {
  return cut.size() == 1 && cut[0].rule == Rule::chunks && cut[0].extent == SegmentRule::whole;
}

constexpr bool may_repeat(const Cut& cut) {
  for (const SegmentRule& segment : cut)
    if (segment.rule == Rule::repeated || (segment.rule == Rule::held_by && segment.sums.size() > 2))
      return true;
  return false;
}

/// What a coordinate gets of a segment: `main` and then `rest`, either perhaps empty. The same goes to
/// `holders` neighbouring coordinates, from `first_holder` on, or under `held_by` to some of those.
struct Share {
  int first_holder = 0;
  Run main = {};
  Run rest = {};
  int holders = 1;

  constexpr Index size() const { return main.size() + rest.size(); }
};

/// PyTorch's rule: every part has the rounded-up size, as long as anything is left.
constexpr Run chunk(Index extent, Index parts, Index part) {
  const Index step = ceil_div(extent, parts);
  const Index start = lesser(extent, step * part);
  return interval(start, lesser(step, extent - start));
}

/// Units [first, end) of an extent whose last unit may be short.
constexpr Run units_between(Index extent, Index unit, Index first, Index end) {
  const Index start = lesser(extent, saturated_product(first, unit));
  return interval(start, lesser(extent, saturated_product(end, unit)) - start);
}

[[gnu::noinline]] constexpr Share share_of(const SegmentRule& segment, Index extent, int n, int coordinate) {
  const Index unit = segment.unit;
  const Index c = coordinate;
  const List<Index>& sums = segment.sums;
  if (n == 1 || extent == 0) return {coordinate, interval(0, extent)};
  switch (segment.rule) {
    case Rule::chunks: break;
    case Rule::held_by:
      for (int i = 1; i < sums.size(); ++i)
        if (sums[i] - sums[i - 1] == c)
          return {static_cast<int>(sums[1]),
                  interval(0, extent),
                  {},
                  static_cast<int>(sums.back() - sums[sums.size() - 2] - sums[1] + 1)};
      return {coordinate, interval(0, 0)};
    case Rule::units:
    case Rule::repeated: {
      const Index units = ceil_div(extent, unit);
      if (segment.rule == Rule::repeated && units < n) {
        const Index mine = c * units / n;
        const auto first_holder = static_cast<int>(ceil_div(mine * n, units));
        const auto holders = static_cast<int>(ceil_div((mine + 1) * n, units)) - first_holder;
        return {first_holder, units_between(extent, unit, mine, mine + 1), {}, holders};
      }
      const Index first = c * (units / n) + lesser(c, units % n);
      return {coordinate, units_between(extent, unit, first, first + units / n + (c < units % n ? 1 : 0))};
    }
    case Rule::sizes:
      return {coordinate, interval(sums[coordinate], sums[coordinate + 1] - sums[coordinate])};
    case Rule::weights: {
      const Index start = fraction(extent, sums[coordinate], sums.back());
      return {coordinate, interval(start, fraction(extent, sums[coordinate + 1], sums.back()) - start)};
    }
    case Rule::cyclic: {
      const Index blocks = extent / unit;
      const Index mine = blocks / n + (c < blocks % n ? 1 : 0);
      return {coordinate, mine > 0 ? periodic(c * unit, unit, saturated_product(unit, n), mine) : Run{},
              blocks % n == c ? interval(blocks * unit, extent % unit) : Run{}};
    }
    case Rule::strided: {
      const Index piece = ceil_div(extent, unit);
      const Index full = extent / piece;
      const Run in_full = chunk(piece, n, c);
      const Run in_last = chunk(extent % piece, n, c);
      return {coordinate, periodic(in_full.start, in_full.length, piece, full),
              interval(full * piece + in_last.start, in_last.length)};
    }
  }
  return {coordinate, chunk(extent, n, c)};
}

constexpr Index share_size(const Cut& cut, Index extent, int n, int coordinate) {
  Index total = 0;
  for (const SegmentRule& segment : cut)
    total += share_of(segment, segment.extent_within(extent), n, coordinate).size();
  return total;
}

/// No coordinate gets more than this of `extent`, or of any smaller one.
[[gnu::noinline]] constexpr Index share_bound(const Cut& cut, Index extent, int n) {
  Index total = 0;
  for (const SegmentRule& segment : cut) {
    const Index length = segment.extent_within(extent);
    Index most = 0;
    if (segment.rule == Rule::held_by) {
      most = length;
    } else if (segment.sums.empty()) {
      most = saturated_product(segment.unit, ceil_div(ceil_div(length, segment.unit), n));
    } else {
      for (int c = 0; c < n; ++c) most = greater(most, segment.sums[c + 1] - segment.sums[c]);
      if (segment.rule == Rule::weights) most = fraction(length, most, segment.sums.back()) + 1;
    }
    total += lesser(most, length);
  }
  return total;
}

/// Refuses a cut whose stated values do not fit `extent` on `n` ranks.
constexpr void check_cut(const Cut& cut, Index extent, int n, int dim, int axis) {
  Index covered = 0;
  for (const SegmentRule& segment : cut) {
    const Index length = segment.extent_within(extent);
    covered = lesser(covered, max_elements - 1) + lesser(length, max_elements);
    if (segment.rule == Rule::held_by && segment.sums.back() - segment.sums[segment.sums.size() - 2] >= n)
      fail<ShapeError>({"the cut of dimension ", dim, " names a holder that mesh axis ", axis,
                        " does not have: it has ", n, " ranks."});
    if (segment.rule != Rule::sizes && segment.rule != Rule::weights) continue;
    if (segment.sums.size() != n + 1)
      fail<ShapeError>({"the cut of dimension ", dim, " states ", segment.sums.size() - 1,
                        " sizes or weights, but mesh axis ", axis, " has ", n,
                        " ranks. State one for each."});
    if (segment.rule == Rule::sizes && segment.sums.back() != length)
      fail<ShapeError>({"the sizes stated for dimension ", dim, " add up to ", segment.sums.back(),
                        ", but mesh axis ", axis, " has ", length,
                        " indices to cut. Make them add up, or use Weights."});
  }
  if (cut[0].extent != SegmentRule::whole && covered != extent)
    fail<ShapeError>({"the segments of dimension ", dim, " add up to ", covered, ", but mesh axis ", axis,
                      " has ", extent, " indices to cut. Make them add up."});
}

constexpr SegmentRule unit_rule(Rule rule, Index unit) {
  if (unit < 1)
    fail<ShapeError>({"a cut's unit, block or number of pieces must be 1 or more, not ", unit, "."});
  return {rule, unit};
}

constexpr SegmentRule stated_rule(Rule rule, std::span<const Index> values) {
  SegmentRule segment{rule};
  const Index limit = rule == Rule::weights ? INT32_MAX : max_elements;
  segment.sums.push_back(0);
  for (const Index value : values) {
    if (value < 0) fail<ShapeError>({"a cut's sizes or weights must be 0 or more, not ", value, "."});
    if (value > limit - segment.sums.back())
      fail<LimitError>({"a cut's sizes or weights add up to more than ", limit, "."});
    segment.sums.push_back(segment.sums.back() + value);
  }
  if (rule == Rule::weights && segment.sums.back() == 0)
    fail<ShapeError>({"a cut needs at least one weight above 0."});
  return segment;
}

[[gnu::noinline]] constexpr Cut single(SegmentRule segment) {
  Cut cut;
  cut.push_back(std::move(segment));
  return cut;
}

}  // namespace shardwright::detail
