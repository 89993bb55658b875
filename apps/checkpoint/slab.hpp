// SPDX-License-Identifier: MIT
// A stretch of a tensor's elements in row-major order. Whatever a file holds of one lies end to end there.
#pragma once

#include <cstring>

#include "parts.hpp"

namespace checkpoint {

/// It has one index in each dimension before its `dim`, a range in that, and all of those after it.
class Slab {
 public:
  /// The first. @pre `shape` has a dimension or more, and none is empty.
  Slab(Extents shape, std::int64_t most_elements) : shape_(std::move(shape)), strides_(shape_.size(), 1) {
    for (std::size_t dim = shape_.size() - 1; dim > 0; --dim) strides_[dim - 1] = strides_[dim] * shape_[dim];
    while (strides_[dim_] > most_elements) ++dim_;
    step_ = most_elements / strides_[dim_];
    start_.resize(dim_ + 1);
  }

  /// False after the last.
  bool advance() {
    start_[dim_] = end();
    for (std::size_t dim = dim_; dim > 0 && start_[dim] == shape_[dim]; --dim) {
      start_[dim] = 0;
      ++start_[dim - 1];
    }
    return start_[0] < shape_[0];
  }

  std::int64_t elements() const { return (end() - start_[dim_]) * strides_[dim_]; }

  /// The elements of `part` that come before it, and those in it.
  std::pair<std::int64_t, std::int64_t> share_of(const Part& part) const {
    std::int64_t before = 0;
    for (std::size_t dim = 0; dim <= dim_; ++dim) {
      const std::int64_t place = part.count(dim, start_[dim]);
      if (dim < dim_ && part.count(dim, start_[dim] + 1) == place) return {0, 0};
      before = before * part.count(dim) + place;
    }
    const std::int64_t each = part.elements(dim_ + 1);
    return {before * each, (part.count(dim_, end()) - part.count(dim_, start_[dim_])) * each};
  }

  /// Calls `visit(first, count)` for each run of its elements that `part` holds, in order. @pre It holds
  /// some.
  void for_each_run(const Part& part, const auto& visit) const {
    std::size_t last = shape_.size() - 1;  // the dimensions after it are whole
    while (last > dim_ && part.count(last) == shape_[last]) --last;
    walk(part, dim_, last, -start_[dim_] * strides_[dim_], visit);
  }

  /// Where those begin, if they are one run; else -1.
  std::int64_t only_run(const Part& part, std::int64_t count) const {
    std::int64_t first = 0, last = 0;
    for (std::size_t dim = dim_; dim < shape_.size(); ++dim) {
      std::int64_t lowest = INT64_MAX, highest = 0;
      for_each_range(part, dim, [&](std::int64_t from, std::int64_t to) {
        lowest = std::min(lowest, from), highest = to - 1;
      });
      first += lowest * strides_[dim];
      last += highest * strides_[dim];
    }
    return last - first + 1 == count ? first - start_[dim_] * strides_[dim_] : -1;
  }

 private:
  std::int64_t end() const { return std::min(start_[dim_] + step_, shape_[dim_]); }

  void for_each_range(const Part& part, std::size_t dim, const auto& visit) const {
    for (const auto& [first, last] : part.held[dim]) {
      const std::int64_t from = dim == dim_ ? std::max(first, start_[dim]) : first;
      const std::int64_t to = dim == dim_ ? std::min(last, end()) : last;
      if (from < to) visit(from, to);
    }
  }

  void walk(const Part& part, std::size_t dim, std::size_t last, std::int64_t base, const auto& visit) const {
    for_each_range(part, dim, [&](std::int64_t from, std::int64_t to) {
      if (dim == last) return visit(base + from * strides_[dim], (to - from) * strides_[dim]);
      for (std::int64_t index = from; index < to; ++index)
        walk(part, dim + 1, last, base + index * strides_[dim], visit);
    });
  }

  Extents shape_;
  Extents strides_;
  std::size_t dim_ = 0;
  std::int64_t step_;
  Extents start_;
};

}  // namespace checkpoint
