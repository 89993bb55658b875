// SPDX-License-Identifier: MIT
// How one tensor is divided among ranks, as a value that can be stored in a file.
#pragma once

#include <shardwright/reshard.hpp>

#include "model.hpp"

namespace checkpoint {

namespace sw = shardwright;

using Extents = std::vector<std::int64_t>;
/// Starts and ends of indices, in ascending order.
using Ranges = std::vector<std::pair<std::int64_t, std::int64_t>>;

/// How many of `count` things a part gets, with the larger shares first.
inline std::int64_t even_share(std::int64_t count, int parts, int part) {
  return count / parts + (part < count % parts ? 1 : 0);
}

struct Segment {
  std::int64_t extent = 0;
  std::string rule;                   ///< "units", "repeated", "sizes", or "chunks" of whatever is left
  std::vector<std::int64_t> numbers;  ///< the unit, or a size for each rank

  auto operator<=>(const Segment&) const = default;

  sw::DynCut cut() const {
    if (rule == "units" && numbers.size() == 1) return sw::Units{numbers[0]};
    if (rule == "repeated" && numbers.size() == 1) return sw::Repeated{numbers[0]};
    if (rule == "sizes") return sw::Sizes<sw::dyn>(numbers);
    throw std::runtime_error("there is no rule " + printable(rule) + " with these numbers");
  }
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Segment, extent, rule, numbers)

/// A rank's coordinate in it is `rank / stride % parts`.
struct Cut {
  int dim = 0;
  std::vector<Segment> segments = {};  ///< none if no dimension is cut
  std::vector<int> only = {};          ///< if there are any, the other coordinates do not have the tensor
  int stride = 1;
  int parts = 0;  ///< 0 for as many as there are ranks

  auto operator<=>(const Cut&) const = default;

  int parts_among(int ranks) const { return parts > 0 ? parts : ranks; }
  bool is_chunks() const { return segments.size() == 1 && segments[0].rule == "chunks"; }

  /// On the first `ranks` ranks of a group.
  sw::DynLayout layout(int ranks) const {
    if (segments.empty()) return {{ranks}, {sw::Replicate{}}};
    if (is_chunks()) return {{ranks}, {sw::DynPlacement::shard(dim)}};
    std::vector<std::pair<std::int64_t, sw::DynCut>> each;
    each.reserve(segments.size());
    for (const Segment& segment : segments) each.emplace_back(segment.extent, segment.cut());
    return {{ranks}, {sw::DynPlacement::shard(dim, sw::DynCut::segments(each))}};
  }
};

/// What has its default value is left out, so that plain cuts are written as in version 1.
inline void to_json(Json& json, const Cut& cut) {
  json = cut.only.empty() ? Json{{"dim", cut.dim}, {"segments", cut.segments}} : Json{{"only", cut.only}};
  if (cut.parts > 0) json.update({{"stride", cut.stride}, {"parts", cut.parts}});
}
inline void from_json(const Json& json, Cut& cut) {
  cut = {json.value("dim", 0), json.value("segments", cut.segments), json.value("only", cut.only),
         json.value("stride", 1), json.value("parts", 0)};
}

/// Each cut divides what the ones before it have left.
using Placement = std::vector<Cut>;

/// The indices along `dim` that a rank of the layout holds.
inline Ranges ranges_of(const sw::DynLayout& layout, const Extents& shape, int rank, int dim) {
  Ranges ranges;
  for (const auto& [run, local] : layout.local_runs(shape, rank, dim))
    for (std::int64_t i = 0; i < run.count && run.length > 0; ++i)
      ranges.emplace_back(run.start + i * run.stride, run.start + i * run.stride + run.length);
  std::ranges::sort(ranges);
  return ranges;
}

/// Whether it has a dimension, and elements of whole bytes.
inline bool can_be_cut(const TensorInfo& tensor) {
  return tensor.element_bytes > 0 && tensor.bytes > 0 && !tensor.shape.empty();
}

}  // namespace checkpoint
