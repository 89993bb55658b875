// SPDX-License-Identifier: MIT
// One `add` of a list, as the moves that it takes.
#pragma once

#include "shardwright/layout/blocks.hpp"
#include "shardwright/plan/list.hpp"

namespace shardwright::detail::reshard {

/// The moves into one target.
using Parts = std::vector<GroupMove>;

inline std::string tensor_text(const std::string& name) { return text({"tensor \"", name, "\""}); }

/// Lays the parts end to end in their target, and checks their layouts against their shapes.
inline void join(Parts& parts) {
  const int dim = parts[0].joined_dim;
  Dims whole = parts[0].shape.with(dim, 0);
  for (GroupMove& part : parts) {
    if (part.shape.with(dim, whole[dim]) != whole)
      fail<ShapeError>({"a source of shape ", part.shape, " cannot be joined to shape ", whole,
                        " along dimension ", dim, "."});
    check_shape(part.shape, part.source_type.bytes);
    part.from = part.from.fitted_to(part.shape);
    part.offset = Dims{whole.count}.with(dim, whole[dim]);
    whole[dim] += lesser(part.shape[dim], INT64_MAX - whole[dim]);
    check_shape(whole, part.source_type.bytes);
  }
  const GroupLayout target = parts[0].to.fitted_to(whole);
  for (GroupMove& part : parts) {
    part.to = target;
    part.target_shape = whole;
  }
}

/// With block scales, a tensor travels as 8-bit values and their scales if both layouts have whole blocks and
/// nothing is computed, and otherwise as wider floats. A side that has the other form converts its own part.
struct Target {
  Parts values;
  ElementType source_type;  ///< as the caller has them
  ElementType target_type;
  Dims block = {};    ///< of no dimensions if there are no scales
  Parts scales = {};  ///< empty unless they travel

  bool has_scales() const { return block.count > 0; }

  void add_scales(const std::vector<Index>& sides) {
    const int dims = values[0].shape.count;
    if (std::ssize(sides) > lesser(dims, 2) || *std::ranges::min_element(sides) < 1)
      fail<ShapeError>({"a block has a side of 1 or more for the last dimension, or for the last two."});
    if (!is_fp8(source_type) && !is_fp8(target_type))
      fail<UsageError>({"only 8-bit floats have a scale for each block."});
    if (is_fp8(target_type) && values[0].conversion.accumulates)
      fail<UsageError>({"a sum cannot be added to 8-bit floats that have scales."});
    if (source_type.family == Family::e5m2 && target_type.family == Family::e4m3)
      fail<UsageError>(
          {"scaled values of float8_e5m2 are too large for float8_e4m3. Go through a wider float."});
    block = {dims};
    for (int dim = 0, side = static_cast<int>(std::ssize(sides)) - dims; dim < dims; ++dim, ++side)
      block[dim] = side < 0 ? 1 : lesser(sides[static_cast<std::size_t>(side)], max_elements);

    const auto to = blocks_of(values[0].to, values[0].target_shape, is_fp8(target_type), "target");
    bool computes = values[0].scales();
    for (const GroupMove& part : values) {
      computes = computes || part.makes_partial() || part.from.layout.axes_of(Kind::partial) != 0;
      const auto from = blocks_of(part.from, part.shape, is_fp8(source_type), "source");
      if (from && to && part.offset[part.joined_dim] % block[part.joined_dim] == 0)
        scales.push_back({*from,
                          *to,
                          count_blocks(part.shape, block),
                          {},
                          {},
                          element_type<float>,
                          element_type<float>,
                          part.name,
                          part.joined_dim,
                          part.is_fused});
    }
    if (computes || scales.size() < values.size()) scales.clear();
    if (!scales.empty()) join(scales);
    if (scales.empty() && is_fp8(source_type) && is_fp8(target_type))
      fail<UsageError>(
          {"8-bit floats with scales can arrive as 8-bit floats only in whole blocks, and with no "
           "Partial layout or factor."});
    const auto moved = [&](const ElementType& own, const ElementType& other) {
      return is_fp8(own) == !scales.empty() ? own : computes ? element_type<float> : other;
    };
    for (GroupMove& part : values) {
      part.source_type = moved(source_type, target_type);
      part.target_type = moved(target_type, source_type);
    }
  }

 private:
  std::optional<GroupLayout> blocks_of(const GroupLayout& layout, const Dims& shape, bool must_be_whole,
                                       const char* side) const {
    auto found = layout_of_blocks(layout, shape, block);
    if (!found && must_be_whole)
      fail<ShapeError>({"the ", side, " ", to_text(layout), " cuts shape ", shape, " within blocks of ",
                        block, ", which have one scale each. Cut it in Units of the block."});
    return found;
  }
};

}  // namespace shardwright::detail::reshard
