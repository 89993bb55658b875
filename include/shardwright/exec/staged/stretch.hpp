// SPDX-License-Identifier: MIT
// Jobs over a stretch of a region, counted in the order in which its elements travel.
#pragma once

#include "shardwright/comm/arguments.hpp"

namespace shardwright::detail {

/// A box within a job's loops, which is a stretch of its elements in row-major order.
struct Stretch {
  Job loops;
  Index start[max_loops] = {};
  Index first = 0;  ///< the number of its first element in the whole job

  /// The part of `whole` that it covers.
  Operand of(Operand whole) const {
    for (int loop = 0; loop < loops.depth; ++loop) whole.data += start[loop] * whole.stride[loop];
    return whole;
  }

  /// The same elements, packed from `data` on.
  Operand packed_at(std::byte* data, Index width) const { return packed_operand(loops, data, width); }
};

/// Visits the few boxes that make up elements [begin, end) of loops 0 to `loop` of `whole`.
template <class Visit>
void for_each_stretch(Stretch whole, int loop, Index begin, Index end, const Visit& visit) {
  Index inner = 1;
  for (int i = 0; i < loop; ++i) inner *= whole.loops.extent[i];
  const auto trips = [&](Index first, Index count) {
    Stretch part = whole;
    part.start[loop] = first;
    part.loops.extent[loop] = count;
    part.first += first * inner;
    return part;
  };
  const Index first_whole = ceil_div(begin, inner);
  const Index end_whole = end / inner;
  if (begin % inner != 0)
    for_each_stretch(trips(begin / inner, 1), loop - 1, begin % inner,
                     lesser(inner, end - begin / inner * inner), visit);
  if (first_whole < end_whole) visit(trips(first_whole, end_whole - first_whole));
  if (first_whole <= end_whole && end % inner != 0)
    for_each_stretch(trips(end_whole, 1), loop - 1, 0, end % inner, visit);
}

template <class Visit>
void for_each_stretch(const Job& loops, Index begin, Index end, const Visit& visit) {
  if (begin < end) for_each_stretch(Stretch{loops}, loops.depth - 1, begin, end, visit);
}

/// Whether `operand` already lies in memory as it would be packed.
inline bool is_packed(const Job& loops, const Operand& operand) {
  Index width = loops.width;
  for (int loop = 0; loop < loops.depth; ++loop) {
    if (loops.extent[loop] > 1 && operand.stride[loop] != width) return false;
    width *= loops.extent[loop];
  }
  return true;
}

}  // namespace shardwright::detail
