// SPDX-License-Identifier: MIT
// The one text form of layouts.
#pragma once

#include <string>

#include "shardwright/layout/layout.hpp"

namespace shardwright::detail {

inline const char* to_text(Op op) {
  const char* const names[] = {"", "Sum", "Avg", "Max", "Min", "Product"};
  return names[static_cast<int>(op)];
}

inline std::string to_text(const SegmentRule& segment) {
  const char* const names[] = {"Chunks", "Units", "Repeated", "Sizes", "Weights", "BlockCyclic", "Strided"};
  std::string out = names[static_cast<int>(segment.rule)];
  for (int i = 1; i < segment.sums.size(); ++i)
    out += text({i == 1 ? "<" : ", ", segment.sums[i] - segment.sums[i - 1]});
  if (segment.rule != Rule::chunks) out += segment.sums.empty() ? text({"<", segment.unit, ">"}) : ">";
  return segment.extent == SegmentRule::whole ? out : text({"Segment<", segment.extent, ", ", out, ">"});
}

inline std::string to_text(const Placement& placement) {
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

[[gnu::noinline]] inline std::string to_text(const Layout& layout) {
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

}  // namespace shardwright::detail
