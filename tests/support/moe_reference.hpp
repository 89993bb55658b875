// SPDX-License-Identifier: MIT
// Routing as a plain sequential program that shares no rule with the library.
#pragma once

#include <algorithm>
#include <cmath>
#include <shardwright/moe.hpp>

namespace testing {

using Ids = std::vector<std::int64_t>;
using shardwright::moe::Keep, shardwright::moe::Place;

struct Slot {
  int rank;
  std::size_t number;
};

struct ReferenceRouting {
  std::vector<std::vector<Place>> places;  ///< by rank and slot
  std::vector<std::vector<Slot>> rows;     ///< by rank and row; rank -1 for padding
  std::vector<std::vector<std::int32_t>> offsets;
  std::vector<std::vector<std::int32_t>> counts;

  /// @pre `config.owners` is stated, or else its `holders`, in ascending order.
  ReferenceRouting(const shardwright::moe::Config& config, const std::vector<Ids>& ids,
                   const std::vector<std::vector<float>>& weights)
      : rows(ids.size()), offsets(ids.size(), {0}), counts(ids.size()) {
    for (const Ids& own : ids) places.emplace_back(own.size(), Place{-1, -1});
    for (int expert = 0; expert < config.experts; ++expert) {
      std::vector<Slot> kept;
      std::vector<Slot> wanting;
      for (std::size_t rank = 0; rank < ids.size(); ++rank) {
        for (std::size_t slot = 0; slot < ids[rank].size(); ++slot)
          if (ids[rank][slot] == expert) wanting.push_back({static_cast<int>(rank), slot});
        if (config.fixed || rank + 1 == ids.size()) {
          for (const Slot& slot : survivors(config, wanting, weights)) kept.push_back(slot);
          wanting.clear();
        }
      }
      const auto number = static_cast<std::size_t>(expert);
      const std::vector<int> holders =
          config.owners.empty() ? config.holders[number] : std::vector{config.owners[number]};
      for (std::size_t replica = 0; replica < holders.size(); ++replica) {
        const auto owner = static_cast<std::size_t>(holders[replica]);
        counts[owner].push_back(0);
        for (std::size_t i = replica; i < kept.size(); i += holders.size(), ++counts[owner].back()) {
          places[static_cast<std::size_t>(kept[i].rank)][kept[i].number] = {
              holders[replica], static_cast<int>(rows[owner].size())};
          rows[owner].push_back(kept[i]);
        }
        while (std::ssize(rows[owner]) % config.row_multiple != 0) rows[owner].push_back({-1, 0});
        offsets[owner].push_back(static_cast<int>(rows[owner].size()));
      }
    }
  }

 private:
  static std::vector<Slot> survivors(const shardwright::moe::Config& config, const std::vector<Slot>& wanting,
                                     const std::vector<std::vector<float>>& weights) {
    const auto weight = [&](std::size_t i) {
      return config.keep == Keep::heaviest
                 ? weights[static_cast<std::size_t>(wanting[i].rank)][wanting[i].number]
                 : 0.0F;
    };
    std::vector<Slot> kept;
    for (std::size_t i = 0; i < wanting.size(); ++i) {
      std::int64_t ahead = 0;
      for (std::size_t j = 0; j < wanting.size(); ++j)
        ahead += weight(j) > weight(i) || (weight(j) == weight(i) && j < i) ? 1 : 0;
      if (config.keep == Keep::all || ahead < config.capacity) kept.push_back(wanting[i]);
    }
    return kept;
  }
};

}  // namespace testing
