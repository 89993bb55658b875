// SPDX-License-Identifier: MIT
// Periodic runs of indices, and their intersections.
#pragma once

#include "shardwright/core/list.hpp"

namespace shardwright {

/// `count` blocks of `length` indices; block `b` begins at `start + b * stride`.
struct Run {
  std::int64_t start = 0;
  std::int64_t length = 0;
  std::int64_t stride = 0;
  std::int64_t count = 1;

  constexpr std::int64_t size() const { return length * count; }
  /// One past the last index.
  constexpr std::int64_t end() const { return start + (count - 1) * stride + length; }

  friend constexpr bool operator==(const Run&, const Run&) = default;
};

namespace detail {

using Runs = List<Run>;

constexpr Run interval(Index start, Index length) { return {start, length, length, 1}; }
constexpr Run periodic(Index start, Index length, Index stride, Index count) {
  return {start, length, count == 1 ? length : stride, count};
}

/// How many of a run's indices are less than `index`.
constexpr Index count_below(const Run& run, Index index) {
  if (index <= run.start) return 0;
  if (index >= run.end()) return run.size();
  const Index offset = index - run.start;
  return offset / run.stride * run.length + lesser(offset % run.stride, run.length);
}

/// Where `index` of `from` lies in `to`, a run with the same blocks.
constexpr Index translate(Index index, const Run& from, const Run& to) {
  const Index offset = index - from.start;
  return to.start + (from.count == 1 ? offset : offset / from.stride * to.stride + offset % from.stride);
}

/// The same for a whole run. @pre `part` comes from intersecting `from` with other runs.
constexpr Run translate(const Run& part, const Run& from, const Run& to) {
  const Index start = translate(part.start, from, to);
  if (part.count == 1) return interval(start, part.length);
  return {start, part.length, translate(part.start + part.stride, from, to) - start, part.count};
}

constexpr bool contains(const Run& run, Index index) {
  return index >= run.start && index < run.end() &&
         (run.count == 1 || (index - run.start) % run.stride < run.length);
}

/// Appends the part of `run` within [low, high): a cut block, whole blocks and a cut block, where they exist.
[[gnu::noinline]] constexpr void clip(const Run& run, Index low, Index high, Runs& out) {
  low = greater(low, run.start);
  high = lesser(high, run.end());
  if (low >= high) return;
  if (run.count == 1) {
    out.push_back(interval(low, high - low));
    return;
  }
  Index first = (low - run.start) / run.stride;
  const Index last = (high - 1 - run.start) / run.stride;
  const Index head = run.start + first * run.stride;
  if (head < low) {
    if (head + run.length > low) out.push_back(interval(low, lesser(head + run.length, high) - low));
    if (++first > last) return;
  }
  const Index tail = run.start + last * run.stride;
  const bool tail_is_cut = tail + run.length > high;
  const Index whole = last - first + (tail_is_cut ? 0 : 1);
  if (whole > 0) out.push_back(periodic(run.start + first * run.stride, run.length, run.stride, whole));
  if (tail_is_cut) out.push_back(interval(tail, high - tail));
}

[[gnu::noinline]] constexpr void clip_by_blocks(const Run& fine, const Run& coarse, Index low, Index high,
                                                Runs& out) {
  if (low >= high) return;
  for (Index block = (low - coarse.start) / coarse.stride; block <= (high - 1 - coarse.start) / coarse.stride;
       ++block) {
    const Index start = coarse.start + block * coarse.stride;
    clip(fine, greater(low, start), lesser(high, start + coarse.length), out);
  }
}

/// Appends the indices that `a` and `b` share. Each appended run lies within one block of an operand or steps
/// by whole periods of it, so it can be translated through either. Their number depends on the two periods,
/// not on how often they repeat.
[[gnu::noinline]] constexpr void intersect(const Run& a, const Run& b, Runs& out) {
  if (a.count == 1) return clip(b, a.start, a.end(), out);
  if (b.count == 1) return clip(a, b.start, b.end(), out);
  const Run& coarse = a.stride < b.stride ? b : a;
  const Run& fine = a.stride < b.stride ? a : b;
  const Index low = greater(a.start, b.start);
  const Index high = lesser(a.end(), b.end());
  const Index period = saturated_product(fine.stride / gcd(fine.stride, coarse.stride), coarse.stride);
  const Index repeats = (high - low) / period;
  if (repeats < 2 || (high - low) / coarse.stride <= period / fine.stride / 3)
    return clip_by_blocks(fine, coarse, low, high, out);

  Runs first_period(out.arena());
  clip_by_blocks(fine, coarse, low, low + period, first_period);
  for (const Run& run : first_period)
    for (Index block = 0; block < run.count; ++block)
      out.push_back({run.start + block * run.stride, run.length, period, repeats});
  clip_by_blocks(fine, coarse, low + repeats * period, high, out);
}

/// A block of a tensor: one run along each dimension.
struct Box {
  int dims = 0;
  Run at[max_dims] = {};

  static constexpr Box whole(const Dims& extents) {
    Box box{extents.count};
    for (int dim = 0; dim < box.dims; ++dim) box.at[dim] = interval(0, extents[dim]);
    return box;
  }

  constexpr Box with(int dim, const Run& run) const {
    Box changed = *this;
    changed.at[dim] = run;
    return changed;
  }

  constexpr Index size() const {
    Index total = 1;
    for (int dim = 0; dim < dims; ++dim) total *= at[dim].size();
    return total;
  }

  /// The same loops, in a buffer that holds nothing else.
  constexpr Box packed() const {
    Box dense = *this;
    for (int dim = 0; dim < dims; ++dim)
      dense.at[dim] = periodic(0, at[dim].length, at[dim].length, at[dim].count);
    return dense;
  }

  /// Slice `index` of `parts` nearly equal ones, perhaps empty. It cuts the outermost loop that splits evenly
  /// enough, so that slices stay contiguous, or else the longest.
  [[gnu::noinline]] constexpr Box slice(int index, int parts) const {
    int chosen = 0;
    Index longest = 0;
    for (int loop = 0; loop < 2 * dims; ++loop) {
      const Index trips = loop % 2 == 0 ? at[loop / 2].count : at[loop / 2].length;
      const bool even = trips % parts == 0 || trips >= Index{128} * parts;
      if (even || trips > longest) {
        chosen = loop;
        longest = trips;
      }
      if (even) break;
    }
    const Run& run = at[chosen / 2];
    const Index first = fraction(longest, index, parts);
    const Index trips = fraction(longest, index + 1, parts) - first;
    return with(chosen / 2, chosen % 2 == 0
                                ? periodic(run.start + first * run.stride, run.length, run.stride, trips)
                                : periodic(run.start + first, trips, run.stride, run.count));
  }
};

}  // namespace detail
}  // namespace shardwright
