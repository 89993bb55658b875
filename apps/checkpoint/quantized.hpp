// SPDX-License-Identifier: MIT
// How the tensors of a layer follow its weight along the axis that is cut, though they may pack values or
// share a scale among them.
#pragma once

#include "layers.hpp"

namespace checkpoint {

/// Each `values` of the weight's indices have `stored` of the tensor's along `dim`.
struct Follower {
  const ModelTensor* tensor;
  int dim;
  std::int64_t values = 1;
  std::int64_t stored = 1;

  /// A last block may be short.
  std::int64_t stored_for(std::int64_t count) const { return (count + values - 1) / values * stored; }
};

struct LayerAxis {
  std::int64_t extent = 0;  ///< in values, however they are stored
  std::vector<Follower> followers;

  LayerAxis(const Layer& layer, const Config& config) {
    const char axis = layer.rule->axis();
    for (const Member& member : layer.members)
      if (const int dim = member.dim_of(axis); dim >= 0 && (member.ending->weight || extent == 0))
        extent =
            about("tensor " + printable(member.tensor->name), [&] { return values_in(member, dim, config); });
    for (const Member& member : layer.members)
      if (const int dim = member.dim_of(axis); dim >= 0)
        about("tensor " + printable(member.tensor->name), [&] { follow(member, dim, config); });
  }

  /// Cuts must fall on multiples of this.
  std::int64_t granule() const {
    std::int64_t all = 1;
    for (const Follower& follower : followers) all = std::lcm(all, follower.values);
    return all;
  }

 private:
  static constexpr std::int64_t usual_block = 128;

  static bool is_packed(const Member& member, int dim) {
    return member.ending->packs.find(member.axes[static_cast<std::size_t>(dim)]) != std::string::npos;
  }

  static std::int64_t values_in(const Member& member, int dim, const Config& config) {
    if (!is_packed(member, dim)) return member.extent(dim);
    if (member.ending->packed > 0) return member.extent(dim) * member.ending->packed;
    const std::int64_t bits = config.count({"quantization_config.bits"});
    detail::require(
        bits > 0,
        "it packs several values into an element, but the config has no \"quantization_config.bits\"");
    return member.extent(dim) * member.tensor->element_bytes * 8 / bits;
  }

  void follow(const Member& member, int dim, const Config& config) {
    const Ending& ending = *member.ending;
    const bool of_inputs = member.axes[static_cast<std::size_t>(dim)] == 'i';
    const std::int64_t own = member.extent(dim);
    const auto fits = [&](std::int64_t block) { return own == (extent + block - 1) / block; };
    const auto add = [&](std::int64_t values, std::int64_t stored) {
      followers.push_back({member.tensor, dim, values, stored});
    };
    const Json* const scattered = ending.scattered_if.empty() ? nullptr : config.find(ending.scattered_if);
    const std::vector<std::int64_t> blocks = config.sizes(of_inputs ? ending.block_i : ending.block_o);

    if (of_inputs && scattered != nullptr && *scattered == true) return;  // any input may be of any group
    if (values_in(member, dim, config) == extent)
      return add(extent / std::gcd(extent, own), own / std::gcd(extent, own));
    if (ending.scale && !is_packed(member, dim)) {
      if (!blocks.empty() && fits(blocks[0])) return add(blocks[0], 1);
      if (own == 1) return;  // one scale serves all
      if (blocks.empty() && fits(usual_block)) return add(usual_block, 1);
      if (blocks.empty() && extent % own == 0) return add(extent / own, 1);
    }
    throw std::runtime_error("its shape " + Json(member.tensor->shape).dump() + " does not fit the " +
                             std::to_string(extent) + (of_inputs ? " inputs" : " outputs") + " of its layer" +
                             (blocks.empty() ? "" : " in blocks of " + std::to_string(blocks[0])));
  }
};

}  // namespace checkpoint
