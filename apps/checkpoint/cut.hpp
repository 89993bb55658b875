// SPDX-License-Identifier: MIT
// How one tensor is divided among ranks, as a value that can be stored in a file.
#pragma once

#include <shardwright/reshard.hpp>

#include "model.hpp"

namespace checkpoint {

namespace sw = shardwright;

struct Segment {
  std::int64_t extent = 0;
  std::string rule;                   ///< "units", "repeated" or "sizes"
  std::vector<std::int64_t> numbers;  ///< the unit, or a size for each rank

  sw::DynCut cut() const {
    if (rule == "units" && numbers.size() == 1) return sw::Units{numbers[0]};
    if (rule == "repeated" && numbers.size() == 1) return sw::Repeated{numbers[0]};
    if (rule == "sizes") return sw::Sizes<sw::dyn>(numbers);
    throw std::runtime_error("there is no rule " + printable(rule) + " with these numbers");
  }
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Segment, extent, rule, numbers)

struct Cut {
  int dim = 0;
  std::vector<Segment> segments = {};  ///< none if the tensor is replicated

  bool is_replicated() const { return segments.empty(); }

  /// On the first `ranks` ranks of a group.
  sw::DynLayout layout(int ranks) const {
    if (is_replicated()) return {{ranks}, {sw::Replicate{}}};
    std::vector<std::pair<std::int64_t, sw::DynCut>> each;
    each.reserve(segments.size());
    for (const Segment& segment : segments) each.emplace_back(segment.extent, segment.cut());
    return {{ranks}, {sw::DynPlacement::shard(dim, sw::DynCut::segments(each))}};
  }

  std::vector<std::int64_t> local_shape(const std::vector<std::int64_t>& shape, int ranks, int rank) const {
    return is_replicated() ? shape : layout(ranks).local_shape(shape, rank);
  }

  /// The starts and ends of the indices along `dim` that a rank holds, in ascending order.
  std::vector<std::pair<std::int64_t, std::int64_t>> held(const std::vector<std::int64_t>& shape, int ranks,
                                                          int rank) const {
    std::vector<std::pair<std::int64_t, std::int64_t>> ranges;
    for (const auto& [run, local] : layout(ranks).local_runs(shape, rank, dim))
      for (std::int64_t i = 0; i < run.count && run.length > 0; ++i)
        ranges.emplace_back(run.start + i * run.stride, run.start + i * run.stride + run.length);
    std::ranges::sort(ranges);
    return ranges;
  }
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Cut, dim, segments)

/// Whether a cut may apply to it: a vector or a matrix of whole bytes.
inline bool can_be_cut(const TensorInfo& tensor) {
  return tensor.element_bytes > 0 && tensor.bytes > 0 && !tensor.shape.empty() && tensor.shape.size() <= 2;
}

}  // namespace checkpoint
