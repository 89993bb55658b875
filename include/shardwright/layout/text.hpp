// SPDX-License-Identifier: MIT
// A layout written out, so that ranks can compare and quote layouts: as text, and as integers.
#pragma once

#include <string>

#include "shardwright/layout/layout.hpp"

namespace shardwright::detail {

inline const char* to_text(Op op) {
  const char* const names[] = {"", "Sum", "Avg", "Max", "Min", "Product"};
  return names[static_cast<int>(op)];
}

[[gnu::cold, gnu::noinline]] inline std::string to_text(const SegmentRule& segment) {
  const char* const names[] = {"Chunks",  "Units",       "Repeated", "Sizes",
                               "Weights", "BlockCyclic", "Strided",  "HeldBy"};
  std::string out = names[static_cast<int>(segment.rule)];
  for (int i = 1; i < segment.sums.size(); ++i)
    out += text({i == 1 ? "<" : ", ", segment.sums[i] - segment.sums[i - 1]});
  if (segment.rule != Rule::chunks) out += segment.sums.empty() ? text({"<", segment.unit, ">"}) : ">";
  return segment.extent == SegmentRule::whole ? out : text({"Segment<", segment.extent, ", ", out, ">"});
}

[[gnu::cold, gnu::noinline]] inline std::string to_text(const Placement& placement) {
  if (placement.kind == Kind::replicate) return "Replicate";
  if (placement.kind == Kind::root) return text({"only at ", placement.root});
  if (placement.kind == Kind::partial)
    return placement.op == Op::sum ? "Partial" : text({"PartialOf<", to_text(placement.op), ">"});
  if (is_plain(placement.cut)) return text({"Shard<", placement.dim, ">"});
  const bool segmented = placement.cut[0].extent != SegmentRule::whole;
  std::string out = text({"Shard<", placement.dim, ", ", segmented ? "Segments<" : ""});
  for (int s = 0; s < placement.cut.size(); ++s) out += text({s == 0 ? "" : ", ", to_text(placement.cut[s])});
  return text({out, segmented ? ">>" : ">"});
}

[[gnu::cold, gnu::noinline]] inline std::string to_text(const Layout& layout) {
  std::string out = "[";
  bool reordered = false;
  for (int axis = 0; axis < layout.grid.axes; ++axis) {
    out += text({axis == 0 ? "" : ", ", to_text(layout.on[axis])});
    reordered = reordered || layout.order[axis] != axis;
  }
  for (int turn = 0; reordered && turn < layout.grid.axes; ++turn)
    out += text({turn == 0 ? ", CutOrder<" : ", ", layout.order[turn]});
  return text({out, reordered ? ">]" : "]"});
}

/// Visits all that defines the layout on its mesh.
template <class Visit>
void for_each_value(const Layout& layout, const Visit& visit) {
  for (int axis = 0; axis < layout.grid.axes; ++axis) {
    const Placement& on = layout.on[axis];
    visit(static_cast<Index>(on.kind) | static_cast<Index>(on.op) << 4 | Index{on.dim} << 8 |
          Index{layout.order[axis]} << 12 | Index{on.root} << 16 | Index{on.cut.size()} << 40);
    for (const SegmentRule& segment : on.cut) {
      visit(static_cast<Index>(segment.rule) | Index{segment.sums.size()} << 4);
      visit(segment.unit);
      visit(segment.extent);
      for (const Index sum : segment.sums) visit(sum);
    }
  }
}

/// The reverse. It moves `next` past what it reads.
[[gnu::cold, gnu::noinline]] inline Layout layout_from_values(const Grid& grid, const Index*& next) {
  Layout layout(grid);
  for (int axis = 0; axis < grid.axes; ++axis) {
    const Index head = *next++;
    Placement& on = layout.on[axis];
    on.kind = static_cast<Kind>(head & 15);
    on.op = static_cast<Op>(head >> 4 & 15);
    on.dim = static_cast<int>(head >> 8 & 15);
    layout.order[axis] = static_cast<int>(head >> 12 & 15);
    on.root = static_cast<int>(head >> 16 & 0xffffff);
    for (Index segments = head >> 40; segments > 0; --segments) {
      SegmentRule& segment = on.cut.push_back({static_cast<Rule>(next[0] & 15), next[1], {}, next[2]});
      Index sums = next[0] >> 4;
      for (next += 3; sums > 0; --sums) segment.sums.push_back(*next++);
    }
  }
  return layout;
}

}  // namespace shardwright::detail
