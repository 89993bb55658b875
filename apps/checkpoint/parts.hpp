// SPDX-License-Identifier: MIT
// Which elements of a tensor one file holds.
#pragma once

#include "cut.hpp"

namespace checkpoint {

/// Its elements are stored in row-major order.
struct Part {
  std::vector<Ranges> held;  ///< for each dimension

  auto operator<=>(const Part&) const = default;

  static Part box(const Extents& starts, const Extents& shape) {
    Part part;
    for (std::size_t dim = 0; dim < shape.size(); ++dim)
      part.held.push_back(shape[dim] > 0 ? Ranges{{starts[dim], starts[dim] + shape[dim]}} : Ranges{});
    return part;
  }
  static Part whole(const Extents& shape) { return box(Extents(shape.size()), shape); }

  /// How many of its indices along `dim` are below `end`.
  std::int64_t count(std::size_t dim, std::int64_t end = INT64_MAX) const {
    std::int64_t total = 0;
    for (const auto& [first, last] : held[dim]) total += std::clamp(end, first, last) - first;
    return total;
  }
  Extents shape() const {
    Extents extents;
    for (std::size_t dim = 0; dim < held.size(); ++dim) extents.push_back(count(dim));
    return extents;
  }
  /// In the dimensions from `first` on.
  std::int64_t elements(std::size_t first = 0) const {
    std::int64_t product = 1;
    for (std::size_t dim = first; dim < held.size(); ++dim) product *= count(dim);
    return product;
  }
  bool is_box() const {
    return std::ranges::all_of(held, [](const Ranges& ranges) { return ranges.size() <= 1; });
  }

  /// Keeps, along `dim`, those that have the `chosen` places among its own.
  void narrow(std::size_t dim, const Ranges& chosen) {
    Ranges kept;
    std::int64_t place = 0;
    for (const auto& [first, last] : held[dim]) {
      for (const auto& [from, to] : chosen) {
        const std::int64_t start = std::max(first, first + from - place),
                           end = std::min(last, first + to - place);
        if (start >= end) continue;
        if (kept.empty() || kept.back().second != start) kept.emplace_back(start, end);
        kept.back().second = end;
      }
      place += last - first;
    }
    held[dim] = std::move(kept);
  }
};

/// A tensor whose elements are smaller than a byte is only ever whole.
inline std::int64_t bytes_of(const TensorInfo& tensor, const Part& part) {
  return tensor.element_bytes == 0 ? tensor.bytes : tensor.element_bytes * part.elements();
}

/// Keeps each different Part once, since a model repeats its layers.
class Parts {
 public:
  const Part* keep(Part part) { return &*kept_.insert(std::move(part)).first; }

  /// For each rank; null if it does not have the tensor.
  const std::vector<const Part*>& of(const Extents& shape, const Placement& placement, int ranks) {
    const auto key = std::tuple(shape, placement, ranks);
    if (const auto known = by_rank_.find(key); known != by_rank_.end()) return known->second;
    std::vector<const Part*> all(static_cast<std::size_t>(ranks), keep(Part::whole(shape)));
    for (const Cut& cut : placement) apply(cut, all);
    return by_rank_[key] = std::move(all);
  }

 private:
  void apply(const Cut& cut, std::vector<const Part*>& all) {
    const int parts = cut.parts_among(static_cast<int>(all.size()));
    const sw::DynLayout layout = Cut{0, cut.segments}.layout(parts);
    const auto dim = static_cast<std::size_t>(cut.dim);
    for (std::size_t rank = 0; rank < all.size(); ++rank) {
      const int coordinate = static_cast<int>(rank) / cut.stride % parts;
      if (!cut.only.empty() && std::ranges::count(cut.only, coordinate) == 0) all[rank] = nullptr;
      if (all[rank] == nullptr || cut.segments.empty()) continue;
      Part part = *all[rank];
      part.narrow(dim, ranges_of(layout, {part.count(dim)}, coordinate, 0));
      all[rank] = keep(std::move(part));
    }
  }

  std::set<Part> kept_;
  std::map<std::tuple<Extents, Placement, int>, std::vector<const Part*>> by_rank_;
};

}  // namespace checkpoint
